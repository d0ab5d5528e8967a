// Shares tasks among OpenMP's threads, which are torch's own when torch is loaded first.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "simd.h"

namespace wb {

template <class Scratch>
Scratch& own_scratch() {
  static thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch = std::make_unique<Scratch>();
  return *scratch;
}

// Calls work(index, scratch) for each index below `count`. Each thread keeps its Scratch, zeroed at
// first, for later calls. Returns 0, or 1 if memory ran out.
template <class Scratch, class Work>
int run_tasks(int64_t count, int threads, Work work) {
  std::atomic<int64_t> claimed{0};
  std::atomic<bool> failed{false};
#pragma omp parallel num_threads(threads) if (count > 1)
  {
    try {
      Scratch& scratch = own_scratch<Scratch>();
      for (int64_t index; (index = claimed++) < count;) work(index, scratch);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
    finish_streaming();
  }
  return failed;
}

template <class Work>
int unless_out_of_memory(Work work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// Where part `part` of `parts` starts, when `size` is cut evenly at multiples of `unit`.
constexpr int64_t part_start(int64_t part, int64_t parts, int64_t size, int unit) {
  return std::min(size, part * ceil_div(size, unit) / parts * unit);
}

}  // namespace wb
