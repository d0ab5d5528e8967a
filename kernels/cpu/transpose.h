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

// v[i] becomes column i of a square.
template <class From>
WB_INLINE void load_transposed(const From* from, int64_t stride, Floats* v) {
  constexpr bool kByHalves = kLanes == 8 && std::is_same_v<From, float>;
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if constexpr (kByHalves) {  // the loads swap the squares, which spares a third of the shuffles
      const float* half = from + i % 4 * stride + i / 4 * 4;
      v[i] = load_halves(half, half + 4 * stride);
    } else {
      v[i] = load_floats(from + i * stride);
    }
  }
  WB_UNROLL
  for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
  if constexpr (!kByHalves) swap_squares<4>(v);
}

template <class From, class To>
WB_INLINE void transpose_square(const From* from, int64_t from_stride, To* to, int64_t to_stride) {
  Floats v[kLanes];
  load_transposed(from, from_stride, v);
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) store_floats(to + i * to_stride, v[i]);
}

// Transposes kLineFloats rows of kLanes, and writes each line whole, past the caches.
WB_INLINE void stream_transposed(const float* from, int64_t from_stride, float* to,
                                 int64_t to_stride) {
  constexpr int kSquares = kLineFloats / kLanes;
  Floats v[kSquares][kLanes];
  WB_UNROLL
  for (int s = 0; s < kSquares; s++) {
    load_transposed(from + s * kLanes * from_stride, from_stride, v[s]);
  }
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) {
    WB_UNROLL
    for (int s = 0; s < kSquares; s++) stream(to + i * to_stride + s * kLanes, v[s][i]);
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
