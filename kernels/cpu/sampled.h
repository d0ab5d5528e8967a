// The weight gradient inside a mask: a dot product over a panel's tokens for each kept entry.
//
// The entries are taken in groups of one shape, so the inner loop has no branch on the mask. It
// keeps a vector of partial sums for each entry, and then adds up the lanes of kLanes at once.
//
//   one row    x . x x . . x .      Each load of x feeds one sum. A short group repeats a column.
//
//   two rows   x . x x . . x .      Each load feeds two. A column that only one of the rows keeps
//              x . x x . . . .      is computed for both, and the mask drops what was not wanted.
#pragma once

#include <memory>
#include <vector>

#include "lists.h"

namespace wb {

// Adding up its lanes costs an entry three operations with 16 lanes, beside one for each vector of
// the panel. A longer panel pays for that, where there are entries enough for its shorter band.
constexpr int kLongVectors = kLanes == 16 ? 12 : kListVectors;
constexpr int kNarrowTileBytes = 24 << 10;

// The shape of a group, and the size of the tile of x that it reads.
struct SampledTile {
  int rows, columns, bytes;
};

constexpr SampledTile kSampledTiles[] = {
    {2, 4, kNarrowTileBytes},          // for 2:4 and blocks, where loads are scarce
    {2, 4, kNarrowTileBytes * 3 / 2},  // the same, with 48 KB of L1
    {1, 8, kNarrowTileBytes},          // for 2:4 and 1:4, where they are not
    {1, 4, kNarrowTileBytes},          // for short lists
    {1, 4, kNarrowTileBytes * 2},      // for shorter ones, partly from L2
    {1, 4, kNarrowTileBytes * 8},      // for the shortest, from L2
};

// The one to take unless a timing finds a better.
constexpr int usual_sampled_tile(Format format) {
  return format == Format::kLists ? 4 : kLanes == 16 && !kLoadsAreScarce ? 2 : 0;
}

// A task's part of the gradient and of its mask: a band of rows, by some blocks of columns.
struct Region {
  Span rows;
  int64_t left, right, stride;
  int block_columns;
  int cells;            // of a column of the tile, and of a row of dy
  const uint8_t* mask;  // these two point at the band's first row
  float* gradient;

  int64_t blocks() const { return ceil_div(right - left, block_columns); }
  Span columns(int64_t block) const {
    const int64_t first = left + block * block_columns;
    return {first, extent(first, block_columns, right)};
  }
  void clear(int row) const { std::fill_n(gradient + row * stride + left, right - left, 0.0f); }
};

class Samples {
 public:
  Samples(const Region& region, SampledTile tile);
  // The sweep's `sums` hold dy as [row][token].
  void add(const Sweep& sweep, bool paired);
  void scatter() const;

 private:
  template <int Rows, int Columns>
  void pack();
  template <int Rows, int Columns>
  void scatter_groups() const;

  const Region& region_;
  const SampledTile tile_;
  std::unique_ptr<uint16_t[]> groups_;  // each one's rows and then its columns, as offsets
  std::vector<size_t> starts_;          // of each block's groups, and the end of the last
  std::vector<float> sums_;             // [group][column][row]
};

}  // namespace wb
