// The sparse GEMMs, without CUTLASS's headers. In its terms A is the packed operand (M = rows,
// K = columns) and B is x (N = tokens). The two forms differ in how x and y lie:
//
//   kProduct    x: (N, K)   y: (N, M)   a layer's output or input gradient
//   kGradient   x: (K, N)   y: (M, N)   a weight gradient, whose K is the layer's tokens
#pragma once

#include <iterator>

#include "launch.h"
#include "packed.h"

namespace wb {

struct Problem {
  const uint8_t* values;
  const uint8_t* metadata;
  int rows, columns, tokens;
  int x_columns;  // how much of K lies in x. The rest reads as zeros.
  const void* x;
  int64_t x_stride;
  const void* bias;
  void* y;
  int swizzle;
  Queue queue;
};

enum class Form { kProduct, kGradient };

// A shape is compiled, for each element type. A tile is what wb_gemm's caller chooses: a shape, and
// the width of the bands in which thread blocks cross the output, which decides what L2 holds.
struct Tile {
  int shape, swizzle;
};

#if WB_ARCH >= 90
struct TileShape {
  Form form;
  int m, n, cluster_m;
  bool cooperative;  // two warpgroups share a tile. Otherwise they take tiles in turn.
};

constexpr TileShape kShapes[] = {
    {Form::kProduct, 128, 128, 2, false}, {Form::kProduct, 256, 128, 2, true},
    {Form::kProduct, 128, 64, 1, false},  {Form::kProduct, 128, 256, 2, true},
    {Form::kGradient, 256, 128, 2, true},  // a 4096 x 1024 gradient is one wave on an H100
};
constexpr Tile kTiles[] = {{0, 1}, {1, 1}, {2, 1}, {3, 1}, {0, 8}, {1, 8}, {3, 8}};
constexpr Tile kGradientTile = {4, 1};
#else
struct TileShape {
  Form form;
  int m, n, warp_n, stages;
};

constexpr TileShape kShapes[] = {
    {Form::kProduct, 128, 128, 64, 3},
    {Form::kProduct, 256, 128, 64, 3},  // needs more shared memory than sm_86 and sm_89 have
    {Form::kProduct, 128, 64, 32, 4},
    {Form::kGradient, 128, 128, 64, 3},
};
constexpr int kSwizzle = 8;  // here it is part of the kernel's type
constexpr Tile kTiles[] = {{0, kSwizzle}, {1, kSwizzle}, {2, kSwizzle}};
constexpr Tile kGradientTile = {3, kSwizzle};
#endif

constexpr int kShapeCount = std::size(kShapes), kTileCount = std::size(kTiles);

struct CompiledShape {
  size_t shared_bytes;
  const char* (*multiply)(int element, const Problem& problem);
};

// The parts of gemm_part.cu fill this in as the library loads.
inline CompiledShape compiled_shapes[kShapeCount];

}  // namespace wb
