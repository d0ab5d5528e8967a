// The stand-in for the tensor cores. kernels/cuda/gemm_part.cu builds its arguments and asks
// can_implement as it always does; then this reads the operands through those arguments alone, by
// CUTLASS's layouts and never by packed.h.
#if WB_ARCH < 90
// So that CUTLASS's accumulator iterator, which our epilogue uses, runs on the host too.
#include <cutlass/arch/memory_sm75.h>
#include <cutlass/array.h>
#include <cutlass/fast_math.h>
#include <cutlass/gemm/gemm.h>
#include <cutlass/layout/tensor.h>
#include <cutlass/layout/tensor_op_multiplicand_sm75.h>
#include <cutlass/tensor_ref.h>
#pragma push_macro("CUTLASS_DEVICE")
#undef CUTLASS_DEVICE
#define CUTLASS_DEVICE __host__ __device__ inline
#include <cutlass/gemm/warp/mma_tensor_op_tile_iterator.h>
#pragma pop_macro("CUTLASS_DEVICE")
#include <cutlass/util/host_reorder.h>
#else
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL  // and so to the stand-in below
#endif

#include <numeric>
#include <vector>

#define WB_PART 0
#define WB_PARTS 1
#include "../../kernels/cuda/gemm_part.cu"

namespace {

bool arguments_only = false;

// (m, n) of the product, row-major, or nothing if a nibble is one that the hardware leaves
// undefined. value(m, k) is the first of the two values that the group at k leaves.
template <class Value, class Nibble, class Dense>
std::vector<float> sparse_product(int M, int N, int K, Value value, Nibble nibble, Dense b) {
  std::vector<float> columns(size_t(K) * N), sums(size_t(M) * N);
  for (int n = 0; n < N; n++) {
    for (int k = 0; k < K; k++) columns[size_t(k) * N + n] = b(k, n);
  }
  for (int m = 0; m < M; m++) {
    for (int k = 0; k < K; k += 4) {
      const int code = nibble(m, k), places[] = {code & 3, code >> 2 & 3};
      if (places[0] >= places[1]) return {};
      for (int i = 0; i < 2; i++) {
        const float a = value(m, k)[i];
        const float* column = &columns[size_t(k + places[i]) * N];
        for (int n = 0; n < N; n++) sums[size_t(m) * N + n] += a * column[n];
      }
    }
  }
  return sums;
}

}  // namespace

#if WB_ARCH >= 90

// The swizzle that CUTLASS's scheduler took for the latest GEMM.
__attribute__((visibility("default"))) int last_swizzle = 0;

// The driver's part: the limits that cuda.h documents for a descriptor without interleaving.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* memory, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  const bool wide = type == CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const bool narrow = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ||
                      type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ||
                      type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const unsigned inner_bytes = box[0] * (wide ? 8 : 2);
  bool valid = (wide || narrow) && rank >= 1 && rank <= 5 && uintptr_t(map) % 64 == 0 &&
               uintptr_t(memory) % 16 == 0 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
               fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE && inner_bytes % 16 == 0 &&
               (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || inner_bytes <= 16u << swizzle);
  for (unsigned i = 0; valid && i < rank; i++) {
    valid = sizes[i] >= 1 && sizes[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256 &&
            steps[i] >= 1 && steps[i] <= 8 &&
            (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

template <class Gemm>
const char* wb::launch_gemm(const typename Gemm::Arguments& a, Queue queue) {
  if (Gemm::GemmKernel::SharedStorageSize > queue.device << 10) return "too much shared memory";
  last_swizzle =
      1 << Gemm::GemmKernel::to_underlying_arguments(a, nullptr).scheduler.log_swizzle_size_;
  if (arguments_only) return nullptr;
  const int M = cute::get<0>(a.problem_shape), N = cute::get<1>(a.problem_shape);
  const int K = cute::get<2>(a.problem_shape);
  const auto& in = a.mainloop;
  const auto sums = sparse_product(
      M, N, cute::size<1>(in.layout_a),
      [&](int m, int k) { return in.ptr_A + in.layout_a(m, k, 0) / 2; },
      [&](int m, int k) { return in.ptr_E[in.layout_e(m, k, 0) / 8] >> in.layout_e(m, k, 0) % 8; },
      [&](int k, int n) {  // TMA fills with zeros
        return k < K ? float(in.ptr_B[n * cute::get<0>(in.dB) + k * cute::get<1>(in.dB)]) : 0;
      });
  if (sums.empty()) return "undefined metadata";
  const auto& out = a.epilogue;
  for (int m = 0; m < M; m++) {
    const auto* bias = out.thread.bias_ptr;
    const float shift = bias ? float(bias[m * cute::get<0>(out.thread.dBias)]) : 0;
    for (int n = 0; n < N; n++) {
      auto& y = const_cast<typename Gemm::ElementD*>(
          out.ptr_D)[m * cute::get<0>(out.dD) + n * cute::get<1>(out.dD)];
      y = typename Gemm::ElementD(out.thread.alpha * sums[size_t(m) * N + n] + shift);
    }
  }
  return nullptr;
}

// For each entry of a (rows, columns) matrix, the bit of the metadata that CUTLASS gives it.
extern "C" __attribute__((visibility("default"))) void metadata_bits(int rows, int columns,
                                                                     int64_t* bits) {
  using Mainloop = wb::Config<cutlass::bfloat16_t, 0>::Mainloop;
  const auto layout = Mainloop::SparseConfig::fill_layoutE(cute::make_shape(rows, 1, columns, 1));
  for (int m = 0; m < rows; m++) {
    for (int k = 0; k < columns; k++) *bits++ = layout(m, k, 0);
  }
}

#else

// What a thread holds after the main loop: mma.sp's 16x8 fragments, as the PTX manual draws them,
// down the warp's tile first.
template <class Mma, class Sum>
typename Mma::FragmentC fragment_of(int thread, Sum sum) {
  using Warp = typename Mma::Operator::Shape;
  const int warp = thread / 32, lane = thread % 32, down = Warp::kM / 16;
  typename Mma::FragmentC fragment;
  for (int i = 0; i < int(fragment.size()); i++) {
    fragment[i] =
        sum(warp % Mma::WarpCount::kM * Warp::kM + i / 4 % down * 16 + i % 4 / 2 * 8 + lane / 4,
            warp / Mma::WarpCount::kM * Warp::kN + i / 4 / down * 8 + lane % 4 * 2 + i % 2);
  }
  return fragment;
}

// Our epilogue's own code writes the result.
template <class Kernel>
void run_epilogue(const typename Kernel::Params& a, const std::vector<float>& sums,
                  cutlass::gemm::GemmCoord tile) {
  using Epilogue = typename Kernel::Epilogue;
  const int M = a.problem_size.m(), N = a.problem_size.n();
  const auto sum = [&](int m, int n) {
    m += tile.m() * Kernel::Mma::Shape::kM, n += tile.n() * Kernel::Mma::Shape::kN;
    return m < M && n < N ? sums[size_t(m) * N + n] : NAN;
  };
  const auto shared = std::make_unique<typename Epilogue::SharedStorage>();
  const auto epilogue = [&](int t) { return Epilogue(a.output_op, *shared, t, t / 32, t % 32); };
  for (int t = 0; t < Kernel::kThreadCount; t++) {
    epilogue(t).stage(fragment_of<typename Kernel::Mma>(t, sum));
  }
  for (int t = 0; t < Kernel::kThreadCount; t++) epilogue(t).write(tile, M, N, t);
}

template <class Gemm>
const char* wb::launch_gemm(const typename Gemm::Arguments& a, Queue queue) {
  using Kernel = typename Gemm::GemmKernel;
  using RowMajor = cutlass::layout::RowMajor;
  if (sizeof(typename Kernel::SharedStorage) > size_t(queue.device) << 10) {
    return "too much shared memory";
  }
  if (arguments_only) return nullptr;
  const int M = a.problem_size.m(), K = a.problem_size.k(), words = K / 16;
  // CUTLASS's reordering says where each 16-bit word of a row goes.
  std::vector<uint16_t> metadata(size_t(M) * words), numbers(32 * 2), moved(32 * 2);
  std::iota(numbers.begin(), numbers.end(), 0);
  cutlass::reorder_meta<uint16_t, RowMajor, RowMajor>({moved.data(), 2}, {numbers.data(), 2},
                                                      {32, 1, 2});
  for (int m = 0; m < M; m++) {
    for (int w = 0; w < words; w++) {
      const int from = moved[m % 32 * 2 + w % 2];
      metadata[size_t(m / 32 * 32 + from / 2) * words + w / 2 * 2 + from % 2] = a.ref_E.at({m, w});
    }
  }
  const auto sums = sparse_product(
      M, a.problem_size.n(), K, [&](int m, int k) { return &a.ref_A.at({m, k / 2}); },
      [&](int m, int k) { return metadata[size_t(m) * words + k / 16] >> k % 16; },
      [&](int k, int n) { return a.ref_B.at({k, n}); });
  if (sums.empty()) return "undefined metadata";
  if constexpr (std::is_same_v<typename Kernel::TensorRefB::Layout, RowMajor>) {  // stock epilogue
    using Number = typename Kernel::TensorRefB::Element;
    const int N = a.problem_size.n();
    for (int m = 0; m < M; m++) {
      for (int n = 0; n < N; n++) {
        const float source = a.output_op.beta ? a.output_op.beta * float(a.ref_C.at({m, n})) : 0;
        a.ref_D.at({m, n}) = Number(a.output_op.alpha * sums[size_t(m) * N + n] + source);
      }
    }
  } else {
    for (int m = 0; m < a.grid_tiled_shape.m(); m++) {
      for (int n = 0; n < a.grid_tiled_shape.n(); n++) run_epilogue<Kernel>(a, sums, {m, n, 0});
    }
  }
  return nullptr;
}

#endif

// While this is on, a GEMM stops after its checks, so that large shapes cost nothing.
extern "C" __attribute__((visibility("default"))) void check_arguments_only(int on) {
  arguments_only = on;
}
