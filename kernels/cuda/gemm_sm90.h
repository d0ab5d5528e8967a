// Hopper: CUTLASS's persistent, warp-specialised sparse GEMM, with TMA loads and wgmma.sp.
#pragma once

#include "tensor_maps.h"
// The rest need that first.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm.h"

namespace wb {

template <class Number, int Index>
struct Config {
  static constexpr TileShape kShape = kShapes[Index];
  static constexpr bool kGradient = kShape.form == Form::kGradient;
  // K is 128 in every tile: the layout of the metadata depends on it.
  using Shape = cute::Shape<cute::Int<kShape.m>, cute::Int<kShape.n>, cute::Int<kRunColumns>>;
  using Cluster = cute::Shape<cute::Int<kShape.cluster_m>, cute::_1, cute::_1>;
  using Schedule =
      std::conditional_t<kShape.cooperative, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using EpilogueSchedule =
      std::conditional_t<kShape.cooperative, cutlass::epilogue::TmaWarpSpecializedCooperative,
                         cutlass::epilogue::TmaWarpSpecialized>;
  using RowMajor = cutlass::layout::RowMajor;
  using Dense = std::conditional_t<kGradient, RowMajor, cutlass::layout::ColumnMajor>;  // x, y
  using Sparse = cutlass::arch::OpClassSparseTensorOp;

  // With no C matrix: D = accumulator + bias[m].
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Shape, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Dense, kVectorSize,
      Number, Dense, kVectorSize, EpilogueSchedule,
      cutlass::epilogue::fusion::LinCombPerRowBias<Number, float, Number, void>>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, Sparse, Number, RowMajor, 2 * kVectorSize, Number, Dense, kVectorSize,
      float, Shape, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;

  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static typename Gemm::Arguments arguments(const Problem& p, const DeviceLimits& limits) {
    typename Gemm::Arguments a{};
    a.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    a.problem_shape = {p.rows, p.tokens, p.columns, 1};
    a.mainloop.ptr_A = reinterpret_cast<const Number*>(p.values);
    a.mainloop.layout_a = Mainloop::SparseConfig::fill_layoutA(a.problem_shape);
    a.mainloop.ptr_E = p.metadata;
    a.mainloop.layout_e = Mainloop::SparseConfig::fill_layoutE(a.problem_shape);
    a.mainloop.ptr_B = static_cast<const Number*>(p.x);
    a.mainloop.dB = strides<!kGradient, typename Mainloop::StrideB>(p.x_stride);
    a.epilogue.thread.bias_ptr = static_cast<const Number*>(p.bias);  // null reads as zeros
    a.epilogue.ptr_D = static_cast<Number*>(p.y);
    a.epilogue.dD = strides<kGradient, typename Epilogue::StrideD>(kGradient ? p.tokens : p.rows);
    a.scheduler.max_swizzle_size = p.swizzle;
    a.hw_info.device_id = p.queue.device;
    a.hw_info.sm_count = limits.multiprocessors;
    return a;
  }

  // Only x takes its extent along K from the problem's shape; A and E have their padded layouts.
  // TMA reads zeros past that extent, so x needs no padded copy. can_implement wants one K for all
  // three, and so is asked first.
  static const char* launch(typename Gemm::Arguments a, const Problem& p) {
    cute::get<2>(a.problem_shape) = p.x_columns;
    try {
      return launch_gemm<Gemm>(a, p.queue);
    } catch (const TensorMapRefused&) {
      return "the driver refused a TMA descriptor";
    }
  }

 private:
  template <bool FirstIsMajor, class Strides>
  static Strides strides(int64_t major) {
    Strides result{};
    cute::get<FirstIsMajor ? 0 : 1>(result) = major;
    return result;
  }
};

}  // namespace wb
