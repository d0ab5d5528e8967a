// The rule that prunes a 4x4 tile, for every back end.
//
// Visit the entries from the highest key down, the lowest row-major index first in a tie. Keep one
// if its row holds fewer than two so far and, for a transposable mask, its column does too.
//
// Only entries that share a row or a column compete, so 48 comparisons settle a tile with no sort.
// `Bits` is any type with bitwise operators; each of its bits stands for a different tile.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define WB_ANYWHERE __host__ __device__ __forceinline__
#else
#define WB_ANYWHERE inline
#endif

namespace wb {

constexpr int kTileSide = 4;
constexpr int kTileSize = kTileSide * kTileSide;
constexpr int kLinePairs = 6;                      // pairs of entries in one row or column
constexpr int kRowPairs = kTileSide * kLinePairs;  // comparisons for a plain 2:4 mask
constexpr int kTilePairs = 2 * kRowPairs;          // and for a transposable one
constexpr int32_t kPaddingKey = INT32_MIN;         // beyond a ragged edge: ranks below any value

// An integer that sorts as torch sorts the float with these bits, or its magnitude: the two zeros
// tie, and so do all NaNs, above infinity.
template <bool BySign, int32_t kInfinity = 0x7f800000, class Int>
WB_ANYWHERE Int rank_key(Int bits) {
  const Int magnitude = bits & INT32_MAX;
  const Int key = magnitude > kInfinity ? Int{} + (kInfinity + 1) : magnitude;
  if constexpr (BySign) return ((bits < 0) & (magnitude <= kInfinity)) ? -key : key;
  return key;
}

struct TilePair {
  int earlier, later;
};

// Lines 0 to 3 are the rows, and 4 to 7 the columns.
WB_ANYWHERE constexpr int line_entry(int line, int i) {
  return line < kTileSide ? line * kTileSide + i : i * kTileSide + line - kTileSide;
}

// Pairs run line by line, in the order 01 02 03 12 13 23.
WB_ANYWHERE constexpr TilePair tile_pair(int pair) {
  const int line = pair / kLinePairs, i = pair % kLinePairs;
  const int earlier = (i >= 3) + (i >= 5), later = i < 3 ? i + 1 : i == 3 ? 2 : 3;
  return {line_entry(line, earlier), line_entry(line, later)};
}

template <class Bits>
WB_ANYWHERE Bits at_least_two(Bits a, Bits b, Bits c) {
  return (a & b) | (c & (a | b));
}

// Whether the entry at place Other of a line is kept, and outranks the one at place Own.
template <int Line, int Own, int Other, class Bits>
WB_ANYWHERE Bits outranks(const Bits* later_wins, const Bits* keep) {
  constexpr int earlier = Own < Other ? Own : Other, later = Own + Other - earlier;
  const Bits wins = later_wins[Line * kLinePairs + (earlier ? earlier + later : later - 1)];
  return keep[line_entry(Line, Other)] & (Other == later ? wins : ~wins);
}

template <int Line, int Own, class Bits>
WB_ANYWHERE Bits finds_no_room(const Bits* later_wins, const Bits* keep) {
  return at_least_two<Bits>(outranks<Line, Own, Own ^ 1>(later_wins, keep),
                            outranks<Line, Own, Own ^ 2>(later_wins, keep),
                            outranks<Line, Own, Own ^ 3>(later_wins, keep));
}

// Decides Entry and those after it, each from the others as they stand. Returns what changed.
template <bool Transposable, int Entry = 0, class Bits>
WB_ANYWHERE Bits settle(const Bits* later_wins, Bits* keep) {
  constexpr int row = Entry / kTileSide, column = Entry % kTileSide;
  Bits dropped = finds_no_room<row, column>(later_wins, keep);
  if constexpr (Transposable) dropped |= finds_no_room<kTileSide + column, row>(later_wins, keep);
  Bits changed = keep[Entry] ^ ~dropped;
  keep[Entry] = ~dropped;
  if constexpr (Entry + 1 < kTileSize) changed |= settle<Transposable, Entry + 1>(later_wins, keep);
  return changed;
}

// later_wins[p]: the later entry of tile_pair(p) has the strictly higher key.
//
// An entry's fate depends only on entries that outrank it, so each round settles at least one more
// entry for good, and the one state that a round leaves unchanged is the greedy mask. Rows alone
// need one round, since the top two of a row never leave. With columns, 256 tiles need about five.
template <bool Transposable, class Bits, class Any>
WB_ANYWHERE void choose_tile(const Bits* later_wins, Bits* keep, Any any) {
  for (int i = 0; i < kTileSize; i++) keep[i] = ~Bits{};
  Bits changed = settle<Transposable>(later_wins, keep);
  while (Transposable && any(changed)) changed = settle<Transposable>(later_wins, keep);
}

}  // namespace wb
