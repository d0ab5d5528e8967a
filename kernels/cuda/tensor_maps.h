// Turns the driver's refusal of a TMA descriptor into an error. Include it before CuTe.
//
// CUTLASS only asserts on that: with NDEBUG it launches the kernel on a blank descriptor, and
// without, it aborts the process. It has no status to return there, hence an exception.
#pragma once

#include <cutlass/cuda_host_adapter.hpp>

namespace wb {

struct TensorMapRefused {};

template <class... Arguments>
CUresult checked_cuTensorMapEncodeTiled(Arguments... arguments) {
  if (cutlass::call_cuTensorMapEncodeTiled(arguments...) != CUDA_SUCCESS) throw TensorMapRefused{};
  return CUDA_SUCCESS;
}

template <class... Arguments>
CUresult checked_cuTensorMapEncodeIm2col(Arguments...);  // CuTe names it, and no GEMM calls it

}  // namespace wb

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) wb::checked_##function
