// The packed operand, which operand.h writes and CUTLASS reads. It is never stored.
//
// Both sides are padded with zeros to whole blocks of 128 x 128. The buffer is
//
//   | values: rows x columns / 2, row-major | metadata: 1 bit an entry | a flag for each block |
//
// Four entries of a row leave two values and a nibble, `first | second << 2`, with first < second:
//
//   . b . d   ->   values b d, nibble 1 | 3 << 2
//   a . . .   ->   values a 0, nibble 0 | 2 << 2
//
// A flag is 1 if its block had more non-zeros than fit.
#pragma once

#include "numbers.h"

#ifndef WB_ARCH
#error "define WB_ARCH as the compute capability, such as 80 or 90"
#endif

namespace wb {

constexpr int kBlockSide = 128;
constexpr int kBlockMetaBytes = kBlockSide * kBlockSide / 8;

struct PackedLayout {
  int64_t rows, columns;

  WB_ANYWHERE PackedLayout(int64_t unpadded_rows, int64_t unpadded_columns)
      : rows(ceil_div(unpadded_rows, kBlockSide) * kBlockSide),
        columns(ceil_div(unpadded_columns, kBlockSide) * kBlockSide) {}

  // All in bytes from the start of the buffer.
  WB_ANYWHERE int64_t value(int64_t row, int64_t column) const { return row * columns + column; }
  WB_ANYWHERE int64_t metadata() const { return rows * columns; }
  WB_ANYWHERE int64_t flag(int64_t row, int64_t column) const {
    return metadata() / 8 * 9 + row / kBlockSide * (columns / kBlockSide) + column / kBlockSide;
  }
};

// The metadata is ordered so that each thread of the GEMM finds its share in one piece. It lies in
// runs: all rows for the first kRunColumns columns, then all rows for the next. meta_byte is the
// place of the byte that covers entry (m, k), in a matrix of `rows` rows.
#if WB_ARCH >= 90
constexpr int kRunColumns = 128;  // CUTLASS's Sm90GemmSparseConfig, for tiles with K = 128

template <class Int>
WB_ANYWHERE constexpr Int meta_byte(Int rows, Int m, Int k) {
  return k / 128 * rows * 16 + m / 16 * 256 + k / 16 % 2 * 128 + m % 8 * 16 + k / 32 % 4 * 4 +
         m / 8 % 2 * 2 + k / 8 % 2;
}
#else
constexpr int kRunColumns = 32;  // CUTLASS's reorder_meta, in ColumnMajorInterleaved<2>

template <class Int>
WB_ANYWHERE constexpr Int meta_byte(Int rows, Int m, Int k) {
  return k / 32 * rows * 4 + m / 32 * 128 + m % 8 * 16 + m / 16 % 2 * 8 + k / 16 % 2 * 4 +
         m / 8 % 2 * 2 + k / 8 % 2;
}
#endif

}  // namespace wb
