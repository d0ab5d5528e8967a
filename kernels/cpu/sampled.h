// The weight gradient inside a mask: a dot product over a panel's tokens for each kept entry.
#pragma once

#include <vector>

#include "lists.h"

namespace wb {

// A task's part of the gradient and of its mask: a band of rows, by some blocks of kListColumns.
struct Region {
  Span rows;
  int64_t left, right, stride;
  const uint8_t* mask;  // these two point at the band's first row
  float* gradient;

  int64_t first_block() const { return left / kListColumns; }
  int64_t end_block() const { return ceil_div(right, kListColumns); }
  Span columns(int64_t block) const {
    return {block * kListColumns, extent(block * kListColumns, kListColumns, right)};
  }
  void clear() const {
    for (int r = 0; r < rows.size; r++)
      std::fill_n(gradient + r * stride + left, right - left, 0.0f);
  }
};

// In a Sweep that these take, `sums` holds dy as [row][token].

// Entry by entry, from a mask packed as lists.
void add_to_lists(const Lists& lists, const Sweep& sweep);
void scatter_lists(const Lists& lists, const Region& region);

// Two rows by four columns at a time, so that each load feeds two or four sums:
//
//   row a   x . x x . . x      A column that only one of the rows keeps is computed for both,
//   row b   x . x x . . .      and the mask drops what was not wanted.
class Quads {
 public:
  explicit Quads(const Region& region);
  void add(const Sweep& sweep);
  void scatter() const;

 private:
  struct Quad {
    uint16_t rows[2], columns[4];
  };

  void pack_strip(int row, Span columns);
  template <int V>
  void add_block(const Sweep& sweep);

  const Region& region_;
  std::vector<Quad> quads_;
  std::vector<size_t> starts_;  // of each block's quads, and the end of the last
  std::vector<float> sums_;     // [quad][column][row]
};

}  // namespace wb
