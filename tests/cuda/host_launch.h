// Takes the place of kernels/cuda/launch.h: each kernel's own code runs over its grid on the host.
#pragma once
#define WB_LAUNCH_H

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace wb {

struct Queue {
  int device;
  void* stream;
};

struct DeviceLimits {
  int multiprocessors, shared_bytes;
};

// The device's number stands for its shared memory, in KB.
inline const char* read_limits(Queue queue, DeviceLimits& limits) {
  limits = {132, queue.device << 10};
  return nullptr;
}

template <class Kernel>
const char* launch(const Kernel& kernel, int64_t blocks, Queue) {
  if (blocks < 1) return "invalid configuration argument";
  for (int64_t block = blocks; block--;) {
    for (int thread = Kernel::kThreads; thread--;) kernel.run(block, thread);
  }
  return nullptr;
}

template <class Kernel>
const char* launch_with_barrier(const Kernel& kernel, int64_t blocks, Queue) {
  if (blocks < 1) return "invalid configuration argument";
  for (int64_t block = blocks; block--;) {
    const auto shared = std::make_unique<typename Kernel::Shared>();
    std::memset(shared.get(), 0xff, sizeof(*shared));  // never valid metadata
    bool any = false;
    for (int thread = Kernel::kThreads; thread--;) any |= kernel.before(block, thread, *shared);
    for (int thread = 0; thread < Kernel::kThreads; thread++) {
      kernel.after(block, thread, *shared, any);
    }
  }
  return nullptr;
}

template <class... Arguments>
bool launch_with_shared(Arguments...);

template <class Gemm>
const char* launch_gemm(const typename Gemm::Arguments& arguments, Queue);  // in host_gemm.cu

}  // namespace wb
