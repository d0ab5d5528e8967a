// Transposes rectangles of numbers, converting them on the way.
#pragma once

#include "numbers.h"

namespace wb {

// Swaps the two off-diagonal Size x Size squares in each square of twice that size.
template <int Size>
WB_INLINE void swap_squares(Floats* v) {
  if constexpr (Size < kLanes) {
    WB_UNROLL
    for (int i = 0; i < kLanes; i++) {
      if (!(i & Size)) interleave<Size, 2 * Size>(v[i], v[i + Size]);
    }
    swap_squares<2 * Size>(v);
  }
}

template <bool Stream = false, class From, class To>
WB_INLINE void transpose_square(const From* from, int64_t from_stride, To* to, int64_t to_stride) {
  Floats v[kLanes];
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) v[i] = load_floats(from + i * from_stride);
  WB_UNROLL
  for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
  swap_squares<4>(v);
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if constexpr (Stream) {
      stream(to + i * to_stride, v[i]);
    } else {
      store_floats(to + i * to_stride, v[i]);
    }
  }
}

// to[c][r] = from[r][c], for any size. Touches nothing outside the two rectangles.
template <class From, class To>
void transpose(const From* from, int64_t from_stride, To* to, int64_t to_stride, int rows,
               int columns) {
  const int whole_rows = rows / kLanes * kLanes, whole_columns = columns / kLanes * kLanes;
  for (int r = 0; r < whole_rows; r += kLanes) {
    for (int c = 0; c < whole_columns; c += kLanes) {
      transpose_square(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
    }
  }
  for (int r = whole_columns == columns ? whole_rows : 0; r < rows; r++) {
    for (int c = r < whole_rows ? whole_columns : 0; c < columns; c++) {
      convert(from[r * from_stride + c], to[c * to_stride + r]);
    }
  }
}

}  // namespace wb
