// dW = dy^T x, whole or only inside a mask, for any Readers of dy and x.
//
// A task is a band of rows by some blocks of columns, and goes through all the tokens in order. So
// no two threads add to one entry, and no sum depends on their number.
#pragma once

#include "product.h"

namespace wb {

class WeightGradient {
 public:
  // `mask` (which may be null) and `gradient` are contiguous (rows, columns). Unless it is null,
  // `row_sums` gets the sum of dy over the tokens.
  WeightGradient(int64_t tokens, int64_t rows, int64_t columns, const uint8_t* mask,
                 float* gradient, float* row_sums, int threads);

  // Returns 0, or 1 if memory ran out.
  template <class In>
  int compute(const In& dy, const In& x) {
    if (in_lists_ && !lists_) return 1;
    return run_tasks<Scratch>(bands_ * parts_, threads_, [&](int64_t task, Scratch& scratch) {
      typename In::Reader slopes(dy, kListTokens), inputs(x, kListTokens);
      run(task, slopes, inputs, scratch);
    });
  }

 private:
  void run(int64_t task, Reader& slopes, Reader& inputs, Scratch& scratch) const;

  const int64_t tokens_;
  const Packed shape_;
  const uint8_t* const mask_;
  float *const gradient_, *const row_sums_;
  const int threads_;
  int64_t bands_, parts_;
  bool in_lists_;
  std::unique_ptr<char[]> lists_;  // the mask, whose values collect the sums
};

}  // namespace wb
