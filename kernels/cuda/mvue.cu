// Draws the 2:4 estimate of an output gradient. A thread takes 4 tokens by 8 features.
#include "../common/mvue_rule.h"
#include "launch.h"
#include "numbers.h"

namespace wb {
namespace {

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
