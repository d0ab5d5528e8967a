// Keeps a product right when someone has written outside the mask, with no wait for the host.
// Nearly always each thread reads a few flags and ends, so the product itself is kept plain.
#include "launch.h"
#include "packed.h"

namespace wb {
namespace {

template <class Source, class Element>
struct Repair {
  using Number = typename Element::Scalar;
  static constexpr int kThreads = kBlockSide;  // one for each row
  static constexpr int kSlices = 16;           // thread blocks that share the tokens of those rows
  static constexpr int kTokens = 8;            // that a thread sums at a time

  const uint8_t* packed;
  const typename Source::Scalar* weight;
  int64_t rows, columns, row_stride, column_stride;
  const Number* x;
  int64_t tokens, x_stride;
  const Number* bias;
  Number* y;

  WB_ANYWHERE void run(unsigned block, unsigned thread) const {
    const PackedLayout layout(rows, columns);
    const int64_t row = int64_t{block / kSlices} * kThreads + thread;
    if (row >= rows) return;
    uint8_t overfull = 0;
    for (int64_t k = 0; k < columns; k += kBlockSide) overfull |= packed[layout.flag(row, k)];
    if (!overfull) return;
    for (int64_t token = block % kSlices * kTokens; token < tokens; token += kSlices * kTokens) {
      multiply(row, token, layout.rows);
    }
  }

  WB_ANYWHERE void multiply(int64_t row, int64_t token, int64_t y_stride) const {
    float sums[kTokens] = {};
    for (int64_t k = 0; k < columns; k++) {
      const float w = Number(weight[row * row_stride + k * column_stride]);
      WB_GPU_UNROLL
      for (int t = 0; t < kTokens; t++) {
        if (token + t < tokens) sums[t] += w * float(x[(token + t) * x_stride + k]);
      }
    }
    const float shift = bias ? float(bias[row]) : 0.0f;
    WB_GPU_UNROLL
    for (int t = 0; t < kTokens; t++) {
      if (token + t < tokens) y[(token + t) * y_stride + row] = Number(sums[t] + shift);
    }
  }
};

}  // namespace
}  // namespace wb

const char* wb_repair(int element, const void* packed, const void* weight, int source, int64_t rows,
                      int64_t columns, int64_t row_stride, int64_t column_stride, const void* x,
                      int64_t tokens, int64_t x_stride, const void* bias, void* y, int device,
                      void* stream) {
  using namespace wb;
  return with_source_and_element(source, element, [&](auto from, auto to) {
    using Kernel = Repair<decltype(from), decltype(to)>;
    using Number = typename Kernel::Number;
    const Kernel kernel{static_cast<const uint8_t*>(packed),
                        static_cast<const typename decltype(from)::Scalar*>(weight),
                        rows,
                        columns,
                        row_stride,
                        column_stride,
                        static_cast<const Number*>(x),
                        tokens,
                        x_stride,
                        static_cast<const Number*>(bias),
                        static_cast<Number*>(y)};
    return launch(kernel, ceil_div(rows, kBlockSide) * Kernel::kSlices, {device, stream});
  });
}
