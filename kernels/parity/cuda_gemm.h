// One product through the CUDA ABI. It is compiled apart, since the two ABIs have names in common.
#pragma once

#include <cstdint>
#include <vector>

namespace parity {

constexpr int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

struct Matrix {
  int64_t rows, columns;
  std::vector<float> values;

  Matrix(int64_t rows, int64_t columns) : rows(rows), columns(columns), values(rows * columns) {}
  float& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
};

// x W^T + bias, or if `transposed`, x W. A weight that is not 2:4 that way is mended by wb_repair.
Matrix sparse_gemm(const Matrix& x, const Matrix& weight, bool transposed, const float* bias);

}  // namespace parity
