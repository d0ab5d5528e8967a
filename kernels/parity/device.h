// The parity program's calls into the CUDA runtime. A test puts the host's memory in their place.
#ifndef WB_PARITY_DEVICE_H
#define WB_PARITY_DEVICE_H

#include <cuda_runtime.h>

namespace parity {

constexpr int kDevice = 0;

inline const char* problem(cudaError_t error) {
  return error ? cudaGetErrorString(error) : nullptr;
}
inline const char* allocate(void** memory, size_t bytes) {
  return problem(cudaMalloc(memory, bytes));
}
inline void release(void* memory) { cudaFree(memory); }

// Waits for the kernels before it, and so reports their faults.
inline const char* copy(void* to, const void* from, size_t bytes) {
  return problem(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

}  // namespace parity

#endif
