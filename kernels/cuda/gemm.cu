// Checks a product's arguments, and hands it to the GEMM of the wanted tile.
#include "gemm.h"

namespace wb {
namespace {

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

const char* multiply(Tile tile, int element, const void* packed, int64_t rows, int64_t columns,
                     int64_t x_columns, const void* x, int64_t tokens, int64_t x_stride,
                     const void* bias, void* y, Queue queue) {
  if (rows % kBlockSide || columns % kBlockSide) return "the sizes are not padded";
  if (rows > INT32_MAX || columns > INT32_MAX || tokens > INT32_MAX) return "a size is too large";
  // On sm_90a, can_implement looks at the sizes alone.
  if ((address(packed) | address(x) | address(bias) | address(y)) % 16 || x_stride % kVectorSize) {
    return "a tensor is not aligned to 16 bytes";
  }
  const auto* values = static_cast<const uint8_t*>(packed);
  const Problem problem{values,
                        values + PackedLayout(rows, columns).metadata(),
                        static_cast<int>(rows),
                        static_cast<int>(columns),
                        static_cast<int>(tokens),
                        static_cast<int>(x_columns),
                        x,
                        x_stride,
                        bias,
                        y,
                        tile.swizzle,
                        queue};
  return compiled_shapes[tile.shape].multiply(element, problem);
}

}  // namespace
}  // namespace wb

const char* wb_tiles(int* tiles, int device, void* stream) {
  using namespace wb;
  DeviceLimits limits;
  if (const char* error = read_limits({device, stream}, limits)) return error;
  *tiles = 0;
  for (int tile = 0; tile < kTileCount; tile++) {
    const size_t wanted = compiled_shapes[kTiles[tile].shape].shared_bytes;
    *tiles |= (wanted <= static_cast<size_t>(limits.shared_bytes)) << tile;
  }
  return nullptr;
}

const char* wb_gemm(int tile, int element, const void* packed, int64_t rows, int64_t columns,
                    const void* x, int64_t tokens, int64_t x_stride, const void* bias, void* y,
                    int device, void* stream) {
  using namespace wb;
  if (tile < 0 || tile >= kTileCount) return "unknown tile shape";
  return multiply(kTiles[tile], element, packed, rows, columns, columns, x, tokens, x_stride, bias,
                  y, {device, stream});
}

const char* wb_gradient(int element, const void* packed, int64_t rows, const void* x,
                        int64_t tokens, int64_t features, int64_t x_stride, void* y, int device,
                        void* stream) {
  using namespace wb;
  const int64_t columns = PackedLayout(rows, tokens).columns;
  if (features % kVectorSize || (WB_ARCH < 90 && tokens != columns)) {
    return "the sizes are not padded";
  }
  return multiply(kGradientTile, element, packed, rows, columns, tokens, x, features, x_stride,
                  nullptr, y, {device, stream});
}
