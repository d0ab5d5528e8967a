// Ampere and Ada: the kernel of CUTLASS's device::SparseGemm, for a product with another epilogue.
//
// The stock epilogue writes only row-major, which would be y^T, and transposing that costs about
// what sparsity saves. Ours passes the sums through shared memory, as the stock one does, but lays
// them down column-major.
#pragma once

#include <cutlass/gemm/device/gemm_sparse.h>
#include <cutlass/gemm/kernel/sparse_gemm_with_visitor.h>

#include "gemm.h"

namespace wb {

template <class Number>
struct Output {
  const Number* bias;
  Number* y;
};

// `Stock` lends the types that the kernel's can_implement reads.
template <class Mma, class Stock, class Number>
struct TransposingEpilogue {
  using OutputOp = typename Stock::OutputOp;
  using OutputTileIterator = typename Stock::OutputTileIterator;
  using Warp = typename Mma::Operator;
  static constexpr int kRows = Mma::Shape::kM, kTokens = Mma::Shape::kN;
  static constexpr int kThreads = 32 * Mma::WarpCount::kCount;
  static constexpr int kStride = kRows + 4;  // puts the 32 lanes of a store in 32 banks
  static_assert(Mma::WarpCount::kK == 1, "a warp must hold whole sums");

  struct FusionCallbacks {
    using Arguments = Output<Number>;
    using Params = Output<Number>;
    static WB_ANYWHERE Params to_underlying_arguments(cutlass::gemm::GemmCoord, Arguments a,
                                                      void*) {
      return a;
    }
  };

  struct SharedStorage {
    alignas(16) float sums[kTokens * kStride];  // [token][row]
  };

  Output<Number> output;
  SharedStorage& shared;
  int warp, lane;

  WB_ANYWHERE TransposingEpilogue(Output<Number> output, SharedStorage& shared, int, int warp,
                                  int lane)
      : output(output), shared(shared), warp(warp), lane(lane) {}

  // The main loop, whose shared memory this reuses, ends with a barrier.
  template <class Size>
  __device__ void operator()(const typename Mma::FragmentC& sums, cutlass::gemm::GemmCoord tile,
                             Size size, int thread) {
    stage(sums);
    __syncthreads();
    write(tile, cute::get<0>(size), cute::get<1>(size), thread);
  }

  // CUTLASS's own iterator knows which sums a lane holds. Warps lie as in the main loop.
  WB_ANYWHERE void stage(const typename Mma::FragmentC& sums) const {
    using Iterator = cutlass::gemm::warp::MmaTensorOpAccumulatorTileIterator<
        typename Warp::IteratorC::Shape, float, cutlass::layout::ColumnMajor,
        typename Warp::IteratorC::InstructionShape, typename Warp::IteratorC::OpDelta>;
    Iterator iterator({shared.sums, cutlass::layout::ColumnMajor(kStride)}, lane);
    iterator.add_tile_offset({warp % Mma::WarpCount::kM, warp / Mma::WarpCount::kM});
    iterator.store(sums);
  }

  // A thread takes 8 rows, and neighbouring threads the next rows of the same token.
  WB_ANYWHERE void write(cutlass::gemm::GemmCoord tile, int rows, int tokens, int thread) const {
    using Format = std::conditional_t<std::is_same_v<Number, cutlass::half_t>, Fp16, Bf16>;
    constexpr int kAcross = kRows / kVectorSize;
    const int inner_row = thread % kAcross * kVectorSize, row = tile.m() * kRows + inner_row;
    if (row >= rows) return;
    Vector<Format> bias{};
    if (output.bias) bias = *reinterpret_cast<const Vector<Format>*>(output.bias + row);
    WB_GPU_UNROLL
    for (int step = 0; step < kTokens; step += kThreads / kAcross) {
      const int inner_token = step + thread / kAcross;
      const int64_t token = int64_t{tile.n()} * kTokens + inner_token;
      if (token >= tokens) break;
      const auto sums =
          *reinterpret_cast<const Vector<Fp32>*>(shared.sums + inner_token * kStride + inner_row);
      float values[kVectorSize];
      WB_GPU_UNROLL
      for (int i = 0; i < kVectorSize; i++) values[i] = sums.value(i) + bias.value(i);
      *reinterpret_cast<Vector<Format>*>(output.y + token * rows + row) =
          Vector<Format>::round(values);
    }
  }
};

template <class Number, int Index>
struct Config {
  static constexpr TileShape kShape = kShapes[Index];
  static constexpr bool kGradient = kShape.form == Form::kGradient;
  using Shape = cutlass::gemm::GemmShape<kShape.m, kShape.n, 64>;
  using WarpShape = cutlass::gemm::GemmShape<64, kShape.warp_n, 64>;
  using RowMajor = cutlass::layout::RowMajor;
  using LayoutX = std::conditional_t<kGradient, RowMajor, cutlass::layout::ColumnMajor>;
  using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<kSwizzle>;

  using Stock = typename cutlass::gemm::device::SparseGemm<
      Number, RowMajor, Number, LayoutX, Number, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, Shape, WarpShape, cutlass::gemm::GemmShape<16, 8, 32>,
      cutlass::epilogue::thread::LinearCombination<Number, kVectorSize, float, float>, Swizzle,
      kShape.stages>::GemmKernel;
  using Mma = typename Stock::Mma;
  using Epilogue = TransposingEpilogue<Mma, typename Stock::Epilogue, Number>;
  using Kernel = std::conditional_t<
      kGradient, Stock,
      cutlass::gemm::kernel::SparseGemmWithEpilogueVisitor<Mma, Epilogue, Swizzle>>;

  // CUTLASS's device layer cannot be given a kernel, so this has the part of it that we call.
  struct Gemm {
    using GemmKernel = Kernel;
    using Arguments = typename Kernel::Params;

    static cutlass::Status can_implement(const Arguments& a) {
      return Kernel::can_implement(a.problem_size, a.ref_A, a.ref_B, {}, {}, a.ref_E);
    }

    static size_t get_workspace_size(const Arguments&) { return 0; }

    cutlass::Status run(const Arguments& a, void*, cudaStream_t stream) const {
      const dim3 grid = Swizzle::get_grid_shape(a.grid_tiled_shape);
      const bool started =
          launch_with_shared(cutlass::Kernel<Kernel>, a, grid, Kernel::kThreadCount,
                             sizeof(typename Kernel::SharedStorage), stream);
      return started ? cutlass::Status::kSuccess : cutlass::Status::kErrorInternal;
    }
  };

  static typename Gemm::Arguments arguments(const Problem& p, const DeviceLimits&) {
    using Meta = typename Kernel::ElementE;
    const cutlass::gemm::GemmCoord size(p.rows, p.tokens, p.columns);
    const int meta_columns = p.columns / Kernel::kSparse / Kernel::kElementsPerElementE;
    // The kernel's references are not const, but it only reads these three.
    auto* values = reinterpret_cast<Number*>(const_cast<uint8_t*>(p.values));
    auto* metadata = reinterpret_cast<Meta*>(const_cast<uint8_t*>(p.metadata));
    auto* x = static_cast<Number*>(const_cast<void*>(p.x));
    auto* y = static_cast<Number*>(p.y);
    const auto grid = Swizzle::get_tiled_shape(size, {Shape::kM, Shape::kN, Shape::kK}, 1);
    const typename Kernel::TensorRefA a(values, RowMajor(p.columns / Kernel::kSparse));
    const typename Kernel::TensorRefB b(x, LayoutX(p.x_stride));
    const typename Kernel::TensorRefE e(metadata, Kernel::LayoutE::packed({p.rows, meta_columns}));
    if constexpr (kGradient) {
      const cutlass::TensorRef<Number, RowMajor> d(y, RowMajor(p.tokens));
      return {size, grid, a, b, d, d, e, {1.0f, 0.0f}};  // with beta = 0, C is never read
    } else {
      return {size, grid, a, b, e, {static_cast<const Number*>(p.bias), y}};
    }
  }

  static const char* launch(const typename Gemm::Arguments& a, const Problem& p) {
    return launch_gemm<Gemm>(a, p.queue);
  }
};

}  // namespace wb
