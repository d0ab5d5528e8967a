// The packed weight, in either of two formats. It is never stored.
//
// Strips (strips.h) share each load between two rows, and suit 2:4 and blocks. Lists (lists.h) pay
// for nothing but the non-zeros, and suit sparser masks. Both hold any weight correctly. The buffer
// is this header, and then the format's own layout.
#pragma once

#include "panel.h"

namespace wb {

struct Weight {
  const void* values;
  int type;
  int64_t rows, columns, row_stride, column_stride;  // one of the strides is 1
  int product_type;                                  // of what it will multiply

  // Whether packing rounds it, as a cast to bf16 would.
  bool rounds() const { return product_type == WB_BF16 && type != WB_BF16; }

  // To be read only if the type is fp32. Any may be prefetched.
  const float* at(int64_t row, int64_t column) const {
    const int64_t index = row * row_stride + column * column_stride;
    return reinterpret_cast<const float*>(static_cast<const char*>(values) +
                                          index * bytes_of(type));
  }
  bool lies_in_rows() const { return type == WB_FP32 && column_stride == 1; }
  // Writes stage[row][column], in fp32.
  void copy(Span rows, Span columns, float* stage, int64_t stride) const;
};

enum class Format { kStrips, kLists };

struct Packed {
  int64_t rows, columns;
  Format format;
  int block_columns;  // the columns are multiplied this many at a time
  bool paired;        // for tiles of that kind: see pairs.h
  double cost;        // as in Costs

  int64_t blocks() const { return ceil_div(columns, block_columns); }
  Span columns_of(int64_t block) const {
    return {block * block_columns, extent(block * block_columns, block_columns, columns)};
  }
  char* body() { return reinterpret_cast<char*>(this) + kLineBytes; }
  const char* body() const { return reinterpret_cast<const char*>(this) + kLineBytes; }
};

// What each format would spend, as a share of a dense product. From a sample of the entries.
struct Costs {
  double strips, lists;

  Format cheaper() const { return strips < lists ? Format::kStrips : Format::kLists; }
};

Costs costs(const Weight& weight);
Costs costs(const uint8_t* mask, int64_t rows, int64_t columns);

// `taps` consecutive columns belong to one channel of a convolution; for a matrix it is 1.
int64_t packed_bytes(int64_t rows, int64_t columns, int64_t taps);
void pack(const Weight& weight, int64_t taps, void* packed, int threads);

}  // namespace wb
