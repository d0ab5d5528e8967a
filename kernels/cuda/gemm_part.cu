// Compiles part WB_PART of WB_PARTS of the tile shapes. Much of CUTLASS's compile time and memory
// is spent once for each part, so the build makes only as many as it can run side by side.
#if WB_ARCH >= 90
#include "gemm_sm90.h"
#else
#include "gemm_sm80.h"
#endif

namespace wb {
namespace {

template <class Element, int Shape>
using ConfigOf =
    Config<std::conditional_t<std::is_same_v<Element, Fp16>, cutlass::half_t, cutlass::bfloat16_t>,
           Shape>;

template <class Own>
const char* multiply_as(const Problem& problem) {
  using Gemm = typename Own::Gemm;
  DeviceLimits limits;
  if (const char* error = read_limits(problem.queue, limits)) return error;
  typename Gemm::Arguments arguments = Own::arguments(problem, limits);
  if (Gemm::can_implement(arguments) != cutlass::Status::kSuccess) {
    return "CUTLASS cannot implement these arguments";
  }
  if (Gemm::get_workspace_size(arguments)) return "CUTLASS asks for a workspace";
  return Own::launch(arguments, problem);
}

template <int Shape>
const char* multiply_in(int element, const Problem& problem) {
  return with_element(element, [&](auto format) {
    return multiply_as<ConfigOf<decltype(format), Shape>>(problem);
  });
}

template <int Shape>
bool enrol() {
  if constexpr (Shape < kShapeCount) {
    compiled_shapes[Shape] = {sizeof(typename ConfigOf<Bf16, Shape>::Kernel::SharedStorage),
                              multiply_in<Shape>};
    enrol<Shape + WB_PARTS>();
  }
  return true;
}

[[maybe_unused]] const bool enrolled = enrol<WB_PART>();

}  // namespace
}  // namespace wb
