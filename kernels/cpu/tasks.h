// Shares tasks among OpenMP's threads, which are torch's own when torch is loaded first.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "simd.h"

namespace wb {

// Calls work(index, scratch) for each index below `count`. Each thread keeps its Scratch, zeroed at
// first, for later calls. Returns 0, or 1 if no thread could allocate one.
template <class Scratch, class Work>
int run_tasks(int64_t count, int threads, Work work) {
  std::atomic<int64_t> claimed{0};
#pragma omp parallel num_threads(threads) if (count > 1)
  {
    static thread_local std::unique_ptr<Scratch> scratch;
    if (!scratch) scratch.reset(new (std::nothrow) Scratch());
    for (int64_t index; scratch && (index = claimed++) < count;) work(index, *scratch);
    finish_streaming();
  }
  return claimed < count;
}

// Where part `part` of `parts` starts, when `size` is cut evenly at multiples of `unit`.
constexpr int64_t part_start(int64_t part, int64_t parts, int64_t size, int unit) {
  return std::min(size, part * ceil_div(size, unit) / parts * unit);
}

}  // namespace wb
