// The part of a weight that one thread holds, and the choice of its mask.
//
// A thread block covers 128 x 128 entries, and a thread 16 rows by 8 columns: eight 4x4 tiles.
//
//   tiles of a patch     patches of a warp      A warp reads 128 consecutive bytes or more from
//        0 1              0  1 ...  7           each row, and writes 64 to each row of W and of
//        2 3              8  9 ... 15           W^T, so all its accesses fill whole sectors.
//        4 5             16 17 ... 23
//        6 7             24 25 ... 31
//
// The tiles are settled side by side: in a word of bits, tile t has the top bit of nibble t.
#pragma once

#include "packed.h"

namespace wb {

constexpr int kPatchRows = 16, kPatchColumns = kVectorSize;
constexpr int kPatchTiles = kPatchRows * kPatchColumns / kTileSize;
constexpr int kPatchThreads = kBlockSide * kBlockSide / (kPatchRows * kPatchColumns);
constexpr uint32_t kTileBits = 0x88888888;

template <class Format>
struct Weight {
  const Vector<Format>* data;
  int64_t rows, columns, stride;

  WB_ANYWHERE int64_t vector_index(int64_t row, int64_t column) const {
    return row * (stride / kVectorSize) + column / kVectorSize;
  }
  int64_t blocks() const { return ceil_div(rows, kBlockSide) * ceil_div(columns, kBlockSide); }
};

// Where a thread works.
struct Place {
  int64_t block_row, block_column;
  unsigned inner_row, inner_column;

  WB_ANYWHERE Place(int64_t columns, unsigned block, unsigned thread)
      : inner_row((thread / 8 % 4 + thread / 64 * 4) * kPatchRows),
        inner_column((thread % 8 + thread / 32 % 2 * 8) * kPatchColumns) {
    const unsigned across = ceil_div(columns, kBlockSide);
    block_row = int64_t{block / across} * kBlockSide;
    block_column = int64_t{block % across} * kBlockSide;
  }

  WB_ANYWHERE int64_t row() const { return block_row + inner_row; }
  WB_ANYWHERE int64_t column() const { return block_column + inner_column; }
  WB_ANYWHERE Place transposed() const {
    Place other = *this;
    other.block_row = block_column, other.block_column = block_row;
    other.inner_row = inner_column, other.inner_column = inner_row;
    return other;
  }
};

// at[e]: a word of bits for entry e of every tile, in row-major order.
struct Keep {
  uint32_t at[kTileSize];

  // All ones if entry (r, c) of the patch stays.
  WB_ANYWHERE uint32_t one(int r, int c) const {
    return static_cast<int32_t>(at[entry(r, c)] << (28 - 4 * tile(r, c))) >> 31;
  }

  // The same for entries c and c + 1, in 16 bits each.
  WB_ANYWHERE uint32_t two(int r, int c) const {
    const int to_top_of_byte = tile(r, c) % 2 ? 0 : 4, byte = tile(r, c) / 2;
    return permute(at[entry(r, c)] << to_top_of_byte, at[entry(r, c + 1)] << to_top_of_byte,
                   0xcc88 + 0x1111 * byte);
  }

  template <class Format>
  WB_ANYWHERE Vector<Format> prune(int r, Vector<Format> row) const {
    WB_GPU_UNROLL
    for (int i = 0; i < static_cast<int>(sizeof(row)) / 4; i++) {
      row.at[i] &= row.kWide ? one(r, i) : two(r, 2 * i);
    }
    return row;
  }

  static WB_ANYWHERE constexpr int tile(int r, int c) { return r / kTileSide * 2 + c / kTileSide; }
  static WB_ANYWHERE constexpr int entry(int r, int c) {
    return r % kTileSide * kTileSide + c % kTileSide;
  }
};

template <class Format>
struct Patch {
  Vector<Format> row[kPatchRows];  // zeros beyond the weight's edges
  int rows, columns;               // how many lie inside them

  WB_ANYWHERE Patch(const Weight<Format>& weight, const Place& place)
      : weight_(weight), first_(weight.vector_index(place.row(), place.column())) {
    columns = inside(weight.columns - place.column(), kPatchColumns);
    rows = columns ? inside(weight.rows - place.row(), kPatchRows) : 0;
    read();
  }

  // Where row r lies in the weight, or in anything of its strides, in vectors.
  WB_ANYWHERE int64_t index(int r) const { return first_ + weight_.vector_index(r, 0); }

  WB_ANYWHERE Keep non_zeros() const {
    Keep keep{};
    WB_GPU_UNROLL
    for (int t = kPatchTiles - 1; t >= 0; t--) {
      WB_GPU_UNROLL
      for (int e = 0; e < kTileSize; e++) push_sign(keep.at[e], -(bits(t, e) & INT32_MAX));
    }
    return keep;
  }

  template <bool Transposable, bool BySign>
  WB_ANYWHERE Keep choose() {
    uint32_t later_wins[kTilePairs] = {};
    WB_GPU_UNROLL
    for (int t = kPatchTiles - 1; t >= 0; t--) {
      int32_t keys[kTileSize];
      WB_GPU_UNROLL
      for (int e = 0; e < kTileSize; e++) {
        keys[e] = rank_key<BySign, Format::kInfinity>(bits(t, e));
        // By magnitude, a zero beyond the edge already loses to every entry before it.
        if (BySign && (row_of(t, e) >= rows || column_of(t, e) >= columns)) keys[e] = kPaddingKey;
      }
      WB_GPU_UNROLL
      for (int p = 0; p < (Transposable ? kTilePairs : kRowPairs); p++) {
        const int32_t earlier = keys[tile_pair(p).earlier], later = keys[tile_pair(p).later];
        push_sign(later_wins[p], BySign ? -(earlier < later) : earlier - later);
      }
    }
    Keep keep;
    choose_tile<Transposable>(later_wins, keep.at, AnyTile{});
    if constexpr (BySign && Vector<Format>::kWide) {  // too many registers: read it again, from L1
      asm volatile("" ::: "memory");
      read();
    }
    return keep;
  }

 private:
  const Weight<Format>& weight_;
  int64_t first_;

  WB_ANYWHERE void read() {
    WB_GPU_UNROLL
    for (int r = 0; r < kPatchRows; r++) {
      row[r] = {};
      if (r < rows) row[r] = weight_.data[index(r)];
    }
  }

  struct AnyTile {
    WB_ANYWHERE bool operator()(uint32_t word) const { return word & kTileBits; }
  };

  // One funnel shift. The three bits that come along with the sign are never read.
  static WB_ANYWHERE void push_sign(uint32_t& word, int32_t number) {
    word = word << 4 | static_cast<uint32_t>(number) >> 28;
  }

  static WB_ANYWHERE int inside(int64_t left, int most) {
    return left < 0 ? 0 : left < most ? left : most;
  }
  static WB_ANYWHERE constexpr int row_of(int t, int e) {
    return t / 2 * kTileSide + e / kTileSide;
  }
  static WB_ANYWHERE constexpr int column_of(int t, int e) {
    return t % 2 * kTileSide + e % kTileSide;
  }
  WB_ANYWHERE int32_t bits(int t, int e) const { return row[row_of(t, e)].bits(column_of(t, e)); }
};

}  // namespace wb
