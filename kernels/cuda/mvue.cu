// Draws the 2:4 estimate of an output gradient: as a dense matrix, or transposed and packed.
#include "../common/mvue_rule.h"
#include "draws.h"
#include "launch.h"
#include "operand.h"

namespace wb {
namespace {

// A thread takes 4 tokens by 8 features.
template <class Format>
struct Estimate {
  static constexpr int kThreads = 256;

  const Vector<Format>* dy;
  const Vector<Fp32>* draws;
  Vector<Format>* estimate;
  int64_t groups;
  unsigned across;  // vectors in a row

  WB_ANYWHERE void run(unsigned block, unsigned thread) const {
    const unsigned index = block * kThreads + thread, group = index / across;
    if (group >= groups) return;
    const int64_t first = int64_t{group} * 4 * across + index % across;
    const Vector<Fp32> draw = draws[index];
    Vector<Format> rows[4];
    WB_GPU_UNROLL
    for (int t = 0; t < 4; t++) rows[t] = dy[first + int64_t{t} * across];
    float results[4][kVectorSize];
    WB_GPU_UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      float values[4] = {rows[0].value(i), rows[1].value(i), rows[2].value(i), rows[3].value(i)};
      estimate_2_of_4(values, draw.value(i));
      WB_GPU_UNROLL
      for (int t = 0; t < 4; t++) results[t][i] = values[t];
    }
    WB_GPU_UNROLL
    for (int t = 0; t < 4; t++) {
      estimate[first + int64_t{t} * across] = Vector<Format>::round(results[t]);
    }
  }
};

// A thread takes a patch of 16 tokens by 8 features, whose columns are the packed operand's rows.
template <class Format>
struct PackEstimate {
  static constexpr int kThreads = kPatchThreads;
  using Shared = BlockMetadata;

  Weight<Format> dy;
  const int64_t* seed;
  int64_t first_feature;
  Operand packed;

  WB_ANYWHERE bool before(unsigned block, unsigned thread, Shared& shared) const {
    const Place place(dy.columns, block, thread);
    Patch<Format> patch(dy, place);
    const Draws draws(*seed);
    uint32_t of_features[kPatchColumns];
    WB_GPU_UNROLL
    for (int c = 0; c < kPatchColumns; c++) {
      of_features[c] = draws.of_feature(first_feature + place.column() + c);
    }
    WB_GPU_UNROLL
    for (int r = 0; r < kPatchRows; r += 4) {
      estimate(patch.row + r, draws.of_group((place.row() + r) / 4), of_features);
    }
    return write_columns(patch.row, patch.non_zeros(), place.transposed(), packed, shared);
  }

  WB_ANYWHERE void after(unsigned block, unsigned thread, Shared& shared, bool overfull) const {
    packed.finish(Place(dy.columns, block, thread).transposed(), thread, shared, overfull);
  }

  static WB_ANYWHERE void estimate(Vector<Format>* rows, uint32_t of_group,
                                   const uint32_t (&of_features)[kPatchColumns]) {
    float results[4][kVectorSize];
    WB_GPU_UNROLL
    for (int c = 0; c < kPatchColumns; c++) {
      float values[4] = {rows[0].value(c), rows[1].value(c), rows[2].value(c), rows[3].value(c)};
      estimate_2_of_4(values, Draws::combine(of_group, of_features[c]));
      // An overflow may be a third non-zero, which packing would drop. So it makes all four NaN.
      const float nan_or_zero = values[0] * 0 + values[1] * 0 + values[2] * 0 + values[3] * 0;
      WB_GPU_UNROLL
      for (int t = 0; t < 4; t++) results[t][c] = values[t] + nan_or_zero;
    }
    WB_GPU_UNROLL
    for (int t = 0; t < 4; t++) rows[t] = Vector<Format>::round(results[t]);
  }
};

}  // namespace
}  // namespace wb

const char* wb_mvue(const void* dy, const float* draws, void* estimate, int element, int64_t groups,
                    int64_t features, int device, void* stream) {
  using namespace wb;
  const int64_t across = features / kVectorSize;
  if (groups * across > INT32_MAX) return "the tensor is too large for one grid";
  return with_element(element, [&](auto format) {
    using Numbers = Vector<decltype(format)>;
    const Estimate<decltype(format)> kernel{
        static_cast<const Numbers*>(dy), reinterpret_cast<const Vector<Fp32>*>(draws),
        static_cast<Numbers*>(estimate), groups, static_cast<unsigned>(across)};
    return launch(kernel, ceil_div(groups * across, kernel.kThreads), {device, stream});
  });
}

const char* wb_pack_estimate(const void* dy, int element, int64_t tokens, int64_t features,
                             int64_t stride, const int64_t* seed, int64_t first_feature,
                             void* packed, int device, void* stream) {
  using namespace wb;
  return with_element(element, [&](auto format) {
    using Format = decltype(format);
    const PackEstimate<Format> kernel{
        {static_cast<const Vector<Format>*>(dy), tokens, features, stride},
        seed,
        first_feature,
        {static_cast<uint8_t*>(packed), {features, tokens}}};
    return launch_with_barrier(kernel, kernel.dy.blocks(), {device, stream});
  });
}
