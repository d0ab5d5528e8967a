// The rule that prunes a 4x4 tile, for every back end.
//
// Visit the entries from the highest key down, the lowest row-major index first in a tie. Keep one
// if its row holds fewer than two so far and, for a transposable mask, its column does too.
//
// Only entries that share a row or a column compete, so 48 comparisons settle a tile with no sort.
// `Bits` is any type with bitwise operators; each of its bits stands for a different tile.
#pragma once

#include <cstdint>

namespace wb {

constexpr int kTileSide = 4;
constexpr int kTileSize = kTileSide * kTileSide;
constexpr int kLinePairs = 6;                      // pairs of entries in one row or column
constexpr int kRowPairs = kTileSide * kLinePairs;  // comparisons for a plain 2:4 mask
constexpr int kTilePairs = 2 * kRowPairs;          // and for a transposable one
constexpr int32_t kPaddingKey = INT32_MIN;         // beyond a ragged edge: ranks below any value

// An integer that sorts as torch sorts the float with these bits, or its magnitude: the two zeros
// tie, and so do all NaNs, above infinity.
template <bool BySign, class Int>
inline Int rank_key(Int bits) {
  constexpr int32_t kInfinity = 0x7f800000;
  const Int magnitude = bits & INT32_MAX;
  const Int key = magnitude > kInfinity ? Int{} + (kInfinity + 1) : magnitude;
  if constexpr (BySign) return ((bits < 0) & (magnitude <= kInfinity)) ? -key : key;
  return key;
}

struct TilePair {
  int earlier, later;
};

// Lines 0 to 3 are the rows, and 4 to 7 the columns.
constexpr int line_entry(int line, int i) {
  return line < kTileSide ? line * kTileSide + i : i * kTileSide + line - kTileSide;
}

// Pairs run line by line, in the order 01 02 03 12 13 23.
constexpr TilePair tile_pair(int pair) {
  const int line = pair / kLinePairs, i = pair % kLinePairs;
  const int earlier = (i >= 3) + (i >= 5), later = i < 3 ? i + 1 : i == 3 ? 2 : 3;
  return {line_entry(line, earlier), line_entry(line, later)};
}

template <class Bits>
inline Bits at_least_two(Bits a, Bits b, Bits c) {
  return (a & b) | (c & (a | b));
}

// Clears, in `next`, each entry of a line that two kept entries of that line outrank.
template <class Bits>
inline void settle_line(int line, const Bits* later_wins, const Bits* keep, Bits* next) {
  const Bits* w = later_wins + line * kLinePairs;
  const int a = line_entry(line, 0), b = line_entry(line, 1);
  const int c = line_entry(line, 2), d = line_entry(line, 3);
  next[a] &= ~at_least_two<Bits>(keep[b] & w[0], keep[c] & w[1], keep[d] & w[2]);
  next[b] &= ~at_least_two<Bits>(keep[a] & ~w[0], keep[c] & w[3], keep[d] & w[4]);
  next[c] &= ~at_least_two<Bits>(keep[a] & ~w[1], keep[b] & ~w[3], keep[d] & w[5]);
  next[d] &= ~at_least_two<Bits>(keep[a] & ~w[2], keep[b] & ~w[4], keep[c] & ~w[5]);
}

// later_wins[p]: the later entry of tile_pair(p) has the strictly higher key.
//
// An entry's fate depends only on entries that outrank it, so each round settles at least one more
// entry for good, and the one state that a round leaves unchanged is the greedy mask.
template <bool Transposable, class Bits, class Any>
inline void choose_tile(const Bits* later_wins, Bits* keep, Any any) {
  for (int i = 0; i < kTileSize; i++) keep[i] = ~Bits{};
  Bits changed;
  do {
    Bits next[kTileSize];
    for (int i = 0; i < kTileSize; i++) next[i] = ~Bits{};
    for (int line = 0; line < (Transposable ? 2 : 1) * kTileSide; line++) {
      settle_line(line, later_wins, keep, next);
    }
    changed = Bits{};
    for (int i = 0; i < kTileSize; i++) changed |= keep[i] ^ next[i], keep[i] = next[i];
  } while (Transposable && any(changed));
}

}  // namespace wb
