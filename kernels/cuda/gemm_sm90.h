// Hopper: CUTLASS's persistent, warp-specialised sparse GEMM, with TMA loads and wgmma.sp.
#pragma once

#include <cutlass/cutlass.h>
// The rest need that first.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm.h"

namespace wb {

// K is 128 in every tile: the layout of the metadata depends on it.
template <int M, int N, int ClusterM, bool Cooperative>
struct TileOf {
  using Shape = cute::Shape<cute::Int<M>, cute::Int<N>, cute::Int<kRunColumns>>;
  using Cluster = cute::Shape<cute::Int<ClusterM>, cute::_1, cute::_1>;
  using Schedule =
      std::conditional_t<Cooperative, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using EpilogueSchedule =
      std::conditional_t<Cooperative, cutlass::epilogue::TmaWarpSpecializedCooperative,
                         cutlass::epilogue::TmaWarpSpecialized>;
};

using Tiles =
    std::tuple<TileOf<128, 128, 2, false>, TileOf<256, 128, 2, true>, TileOf<128, 64, 1, false>>;

template <class Number, int Index>
struct Config {
  using Tile = std::tuple_element_t<Index, Tiles>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using Sparse = cutlass::arch::OpClassSparseTensorOp;

  // With no C matrix: D = accumulator + bias[m].
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename Tile::Shape,
      typename Tile::Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      ColumnMajor, kVectorSize, Number, ColumnMajor, kVectorSize, typename Tile::EpilogueSchedule,
      cutlass::epilogue::fusion::LinCombPerRowBias<Number, float, Number, void>>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, Sparse, Number, RowMajor, 2 * kVectorSize, Number, ColumnMajor,
      kVectorSize, float, typename Tile::Shape, typename Tile::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tile::Schedule>::CollectiveOp;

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
    a.mainloop.dB = {p.x_stride, cute::_1{}, int64_t{0}};
    a.epilogue.thread.bias_ptr = static_cast<const Number*>(p.bias);  // null reads as zeros
    a.epilogue.ptr_D = static_cast<Number*>(p.y);
    a.epilogue.dD = {cute::_1{}, int64_t{p.rows}, int64_t{0}};
    a.hw_info.device_id = p.queue.device;
    a.hw_info.sm_count = limits.multiprocessors;
    return a;
  }
};

}  // namespace wb
