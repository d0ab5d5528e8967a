// dW = dy^T x, whole or only inside a mask, for any Readers of dy and x.
//
// A task is a band of rows by some blocks of columns, and goes through all the tokens in order. So
// no two threads add to one entry, and no sum depends on their number.
#pragma once

#include <functional>

#include "product.h"

namespace wb {

// `mask` (which may be null) and `gradient` are contiguous (rows, columns). Unless it is null,
// `row_sums` gets the sum of dy over the tokens.
struct GradientJob {
  int64_t tokens, rows, columns;
  const uint8_t* mask;
  float *gradient, *row_sums;
};

class WeightGradient {
 public:
  // Runs the tasks of a WeightGradient. Returns 0, or 1 if memory ran out.
  using Compute = std::function<int(const WeightGradient&)>;

  // With the tile that is fastest for such a job.
  static int tuned(const GradientJob& job, bool paired, int threads, const Compute& compute);

  int64_t size() const { return bands_ * parts_; }
  int panel_width() const { return paired_ ? 2 * cells_ : cells_; }
  void run(int64_t task, Reader& slopes, Reader& inputs, Scratch& scratch) const;

 private:
  WeightGradient(const GradientJob& job, bool paired, int vectors, SampledTile tile, int threads);

  const GradientJob job_;
  const bool paired_;
  const int cells_;
  const SampledTile tile_;
  int64_t bands_, parts_;
};

// Returns 0, or 1 if memory ran out.
template <class In>
int weight_gradient(const In& dy, const In& x, const GradientJob& job, int threads) {
  const bool paired = is_paired(x.type);
  return WeightGradient::tuned(job, paired, threads, [&](const WeightGradient& work) {
    return run_tasks<Scratch>(work.size(), threads, [&](int64_t task, Scratch& scratch) {
      const int width = work.panel_width();
      typename In::Reader slopes(dy, width, paired), inputs(x, width, paired);
      work.run(task, slopes, inputs, scratch);
    });
  });
}

}  // namespace wb
