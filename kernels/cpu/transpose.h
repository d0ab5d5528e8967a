// Transposes rectangles of numbers, converting them on the way.
#pragma once

#include "pairs.h"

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

WB_INLINE void transpose_vectors(Floats* v) {
  WB_UNROLL
  for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
  swap_squares<4>(v);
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
  if constexpr (kByHalves) {
    transpose_quads(v), transpose_quads(v + 4);
  } else {
    transpose_vectors(v);
  }
}

template <class From, class To>
WB_INLINE void transpose_square(const From* from, int64_t from_stride, To* to, int64_t to_stride) {
  Floats v[kLanes];
  load_transposed(from, from_stride, v);
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) store_floats(to + i * to_stride, v[i]);
}

// v[i] becomes column i of 2 * kLanes rows, in bf16. Rounding first halves the shuffles.
WB_INLINE void load_transposed_pairs(const float* from, int64_t stride, Floats* v) {
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) {
    v[i] = rounded_pairs(load(from + 2 * i * stride), load(from + (2 * i + 1) * stride));
  }
  transpose_vectors(v);
}

// Transposes rows of kLanes into whole lines of fp32 or bf16, and writes them past the caches if so
// asked.
template <bool Stream, class To>
WB_INLINE void transpose_lines(const float* from, int64_t from_stride, To* to, int64_t to_stride) {
  constexpr int kSquares = kLineFloats / kLanes, kRows = sizeof(Floats) / sizeof(To);
  Floats v[kSquares][kLanes];
  WB_UNROLL
  for (int s = 0; s < kSquares; s++) {
    if constexpr (std::is_same_v<To, Bf16>) {
      load_transposed_pairs(from + s * kRows * from_stride, from_stride, v[s]);
    } else {
      load_transposed(from + s * kRows * from_stride, from_stride, v[s]);
    }
  }
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) {
    WB_UNROLL
    for (int s = 0; s < kSquares; s++) {
      auto* line = reinterpret_cast<float*>(to + i * to_stride + s * kRows);
      Stream ? stream(line, v[s][i]) : store(line, v[s][i]);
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

// A square of 2 * kLanes tokens and columns. Each cell that it moves holds two columns.
WB_INLINE void transpose_paired_square(const Bf16* from, int64_t stride, float* tile, int cells) {
  Floats v[2][kLanes];
  WB_UNROLL
  for (int half = 0; half < 2; half++) {
    WB_UNROLL
    for (int i = 0; i < kLanes; i++) v[half][i] = load(from + (half * kLanes + i) * stride);
    transpose_vectors(v[half]);
  }
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) {
    store(tile + 2 * i * cells, narrow<0>(v[0][i], v[1][i]));
    store(tile + (2 * i + 1) * cells, narrow<1>(v[0][i], v[1][i]));
  }
}

// From [token][column] into a paired tile, whose last vector is filled up with zeros.
inline void transpose_paired(const Bf16* from, int64_t stride, float* tile, int cells, int tokens,
                             int columns) {
  constexpr int kSide = 2 * kLanes;
  for (int t = 0; t < tokens; t += kSide) {
    for (int c = 0; c < columns; c += kSide) {
      const Bf16* corner = from + t * stride + c;
      float* to = tile + c * cells + t / 2;
      const int height = extent(t, kSide, tokens), width = extent(c, kSide, columns);
      if (height == kSide && width == kSide) {
        transpose_paired_square(corner, stride, to, cells);
        continue;
      }
      Bf16 ragged[kSide][kSide] = {};
      float turned[kSide][kLanes];
      for (int i = 0; i < height; i++) std::copy_n(corner + i * stride, width, ragged[i]);
      transpose_paired_square(ragged[0], kSide, turned[0], kLanes);
      for (int i = 0; i < width; i++) store(to + i * cells, load(turned[i]));
    }
  }
}

}  // namespace wb
