// Hands a product to the GEMM of the wanted type and tile shape. All are in this one file because
// nearly all of CUTLASS's compile time and memory is shared among them.
#if WB_ARCH >= 90
#include "gemm_sm90.h"
#else
#include "gemm_sm80.h"
#endif

namespace wb {
namespace {

constexpr int kTiles = std::tuple_size_v<Tiles>;

template <class Element, int Tile>
using ConfigOf =
    Config<std::conditional_t<std::is_same_v<Element, Fp16>, cutlass::half_t, cutlass::bfloat16_t>,
           Tile>;

template <int Tile = 0>
int tiles_that_fit(size_t shared_bytes) {
  if constexpr (Tile == kTiles) {
    return 0;
  } else {
    const bool fits = sizeof(typename ConfigOf<Bf16, Tile>::Kernel::SharedStorage) <= shared_bytes;
    return fits << Tile | tiles_that_fit<Tile + 1>(shared_bytes);
  }
}

template <class Element, int Tile = 0>
const char* multiply(int tile, const Problem& problem) {
  if constexpr (Tile == kTiles) {
    return "unknown tile shape";
  } else {
    if (tile != Tile) return multiply<Element, Tile + 1>(tile, problem);
    using Gemm = typename ConfigOf<Element, Tile>::Gemm;
    DeviceLimits limits;
    if (const char* error = read_limits(problem.queue, limits)) return error;
    const typename Gemm::Arguments arguments = ConfigOf<Element, Tile>::arguments(problem, limits);
    if (Gemm::can_implement(arguments) != cutlass::Status::kSuccess) {
      return "CUTLASS cannot implement these arguments";
    }
    if (Gemm::get_workspace_size(arguments)) return "CUTLASS asks for a workspace";
    return launch_gemm<Gemm>(arguments, problem.queue);
  }
}

}  // namespace
}  // namespace wb

const char* wb_tiles(int* tiles, int device, void* stream) {
  using namespace wb;
  DeviceLimits limits;
  if (const char* error = read_limits({device, stream}, limits)) return error;
  *tiles = tiles_that_fit(limits.shared_bytes);
  return nullptr;
}

const char* wb_gemm(int tile, int element, const void* packed, int64_t rows, int64_t columns,
                    const void* x, int64_t tokens, int64_t x_stride, const void* bias, void* y,
                    int device, void* stream) {
  using namespace wb;
  if (rows % kBlockSide || columns % kBlockSide) return "the sizes are not padded";
  if (rows > INT32_MAX || columns > INT32_MAX || tokens > INT32_MAX) return "a size is too large";
  // On sm_90a, can_implement looks at the sizes alone.
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  if ((address(packed) | address(x) | address(bias) | address(y)) % 16 || x_stride % kVectorSize) {
    return "a tensor is not aligned to 16 bytes";
  }
  const auto* values = static_cast<const uint8_t*>(packed);
  const Problem problem{values,
                        values + PackedLayout(rows, columns).metadata(),
                        static_cast<int>(rows),
                        static_cast<int>(columns),
                        static_cast<int>(tokens),
                        x,
                        x_stride,
                        bias,
                        y,
                        {device, stream}};
  return with_element(element,
                      [&](auto format) { return multiply<decltype(format)>(tile, problem); });
}
