#include "cuda_gemm.h"

#include <cstring>
#include <stdexcept>

#include "../cuda/api.h"
#include "device.h"

namespace parity {
namespace {

constexpr int64_t kBlock = 128, kVector = 8;  // see cuda/packed.h and cuda/api.h

void succeed(const char* error) {
  if (error) throw std::runtime_error(error);
}

// Exactly as large as asked, so that compute-sanitizer sees any access outside it.
struct Buffer {
  void* memory = nullptr;

  explicit Buffer(size_t bytes) { succeed(allocate(&memory, bytes)); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { release(memory); }
};

// A matrix in bf16, padded with zeros. The files' values are bf16 already, so none is rounded.
struct Halves : Buffer {
  Halves(const Matrix& matrix, int64_t rows, int64_t stride) : Buffer(2 * rows * stride) {
    std::vector<uint16_t> halves(rows * stride);
    for (size_t i = 0; i < matrix.values.size(); i++) {
      uint32_t bits;
      std::memcpy(&bits, &matrix.values[i], sizeof(bits));
      halves[i / matrix.columns * stride + i % matrix.columns] = bits >> 16;
    }
    succeed(copy(memory, halves.data(), 2 * halves.size()));
  }
};

Matrix widened(const Buffer& y, int64_t tokens, int64_t rows, int64_t stride) {
  std::vector<uint16_t> halves(tokens * stride);
  succeed(copy(halves.data(), y.memory, 2 * halves.size()));
  Matrix result(tokens, rows);
  for (size_t i = 0; i < result.values.size(); i++) {
    const uint32_t bits = uint32_t{halves[i / rows * stride + i % rows]} << 16;
    std::memcpy(&result.values[i], &bits, sizeof(bits));
  }
  return result;
}

}  // namespace

Matrix sparse_gemm(const Matrix& x, const Matrix& weight, bool transposed, const float* bias) {
  const int64_t rows = transposed ? weight.columns : weight.rows, columns = x.columns;
  const int64_t all_rows = round_up(rows, kBlock), all_columns = round_up(columns, kBlock);
  const int64_t tokens = round_up(x.rows, kVector), stride = round_up(weight.columns, kVector);
  const size_t packed_bytes =
      all_rows * all_columns / 8 * 9 + all_rows * all_columns / kBlock / kBlock;

  Matrix shifts(1, rows);
  if (bias) shifts.values.assign(bias, bias + rows);
  const Halves dense(weight, weight.rows, stride), input(x, tokens, all_columns);
  const Halves shift(shifts, 1, all_rows);
  const Buffer straight(packed_bytes), across(packed_bytes), y(2 * tokens * all_rows);
  const void* packed = transposed ? across.memory : straight.memory;
  const void* added = bias ? shift.memory : nullptr;

  int tiles = 0;
  succeed(wb_tiles(&tiles, kDevice, nullptr));
  if (!tiles) throw std::runtime_error("no tile shape fits this GPU");
  succeed(wb_pack(dense.memory, WB_BF16, weight.rows, weight.columns, stride, WB_NON_ZEROS, WB_BF16,
                  straight.memory, across.memory, kDevice, nullptr));
  succeed(wb_gemm(__builtin_ctz(tiles), WB_BF16, packed, all_rows, all_columns, input.memory,
                  tokens, all_columns, added, y.memory, kDevice, nullptr));
  succeed(wb_repair(WB_BF16, packed, dense.memory, WB_BF16, rows, columns, transposed ? 1 : stride,
                    transposed ? stride : 1, input.memory, tokens, all_columns, added, y.memory,
                    kDevice, nullptr));
  return widened(y, x.rows, rows, all_rows);
}

}  // namespace parity
