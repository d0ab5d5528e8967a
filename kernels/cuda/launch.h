// Our every call into the CUDA runtime. The tests put host loops in this file's place, hence its
// guard.
//
// A kernel is a struct of arguments with kThreads and `run(block, thread)`. One that has a barrier
// has `Shared`, `bool before(block, thread, shared)` and `after(block, thread, shared, any)`, where
// `any` says whether `before` returned true in any thread of the block.
#ifndef WB_LAUNCH_H
#define WB_LAUNCH_H

#include <cuda_runtime.h>

#include <cstdint>

namespace wb {

struct Queue {
  int device;
  void* stream;
};

struct DeviceLimits {
  int multiprocessors, shared_bytes;
};

inline const char* describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // or the next launch would report it again
  return cudaGetErrorString(error);
}

// This library has its own copy of the runtime, and autograd calls it from threads in which torch
// may not have made a context current yet.
inline const char* enter(Queue queue) { return describe(cudaSetDevice(queue.device)); }

inline const char* read_limits(Queue queue, DeviceLimits& limits) {
  const auto read = [&](int& value, cudaDeviceAttr attribute) {
    return describe(cudaDeviceGetAttribute(&value, attribute, queue.device));
  };
  const char* error = read(limits.multiprocessors, cudaDevAttrMultiProcessorCount);
  return error ? error : read(limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) plain_kernel(const Kernel kernel) {
  kernel.run(blockIdx.x, threadIdx.x);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) barrier_kernel(const Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  const bool any = __syncthreads_or(kernel.before(blockIdx.x, threadIdx.x, shared));
  kernel.after(blockIdx.x, threadIdx.x, shared, any);
}

template <class Kernel>
const char* start(void (*entry)(Kernel), const Kernel& kernel, int64_t blocks, Queue queue) {
  if (blocks > INT32_MAX) return "the tensor is too large for one grid";
  if (const char* error = enter(queue)) return error;
  entry<<<blocks, Kernel::kThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(kernel);
  return describe(cudaGetLastError());
}

template <class Kernel>
const char* launch(const Kernel& kernel, int64_t blocks, Queue queue) {
  return start(plain_kernel<Kernel>, kernel, blocks, queue);
}

template <class Kernel>
const char* launch_with_barrier(const Kernel& kernel, int64_t blocks, Queue queue) {
  return start(barrier_kernel<Kernel>, kernel, blocks, queue);
}

// More than 48 KB of shared memory has to be asked for, on each device.
template <class Arguments>
bool launch_with_shared(void (*entry)(Arguments), const Arguments& arguments, dim3 grid,
                        int threads, int bytes, cudaStream_t stream) {
  if (describe(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes))) {
    return false;
  }
  entry<<<grid, threads, bytes, stream>>>(arguments);
  return cudaGetLastError() == cudaSuccess;
}

template <class Gemm>
const char* launch_gemm(const typename Gemm::Arguments& arguments, Queue queue) {
  if (const char* error = enter(queue)) return error;
  const auto status = Gemm().run(arguments, nullptr, static_cast<cudaStream_t>(queue.stream));
  return status == decltype(status)::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace wb

#endif
