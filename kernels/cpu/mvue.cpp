// Draws the 2:4 estimate of an output gradient, with features in the lanes.
#include "../common/mvue_rule.h"
#include "numbers.h"

namespace wb {
namespace {

template <class Number>
WB_INLINE void estimate_vector(const Number* dy, const float* draws, Number* estimate, int tokens,
                               int64_t stride) {
  Floats values[4] = {};
  for (int t = 0; t < tokens; t++) values[t] = load_floats(dy + t * stride);
  estimate_2_of_4(values, load(draws));
  for (int t = 0; t < tokens; t++) store_floats(estimate + t * stride, values[t]);
}

template <class Number>
void estimate_group(const Number* dy, const float* draws, Number* estimate, int tokens,
                    int64_t features) {
  int64_t first = 0;
  for (; tokens == 4 && first + kLanes <= features; first += kLanes) {
    estimate_vector(dy + first, draws + first, estimate + first, 4, features);
  }
  for (; first < features; first += kLanes) {
    const int count = extent(first, kLanes, features);
    Number ragged[4][kLanes] = {};
    float own[kLanes] = {};
    std::copy_n(draws + first, count, own);
    for (int t = 0; t < tokens; t++) std::copy_n(dy + t * features + first, count, ragged[t]);
    estimate_vector(&ragged[0][0], own, &ragged[0][0], 4, kLanes);
    for (int t = 0; t < tokens; t++) std::copy_n(ragged[t], count, estimate + t * features + first);
  }
}

}  // namespace
}  // namespace wb

void wb_mvue(const void* dy, const float* draws, void* estimate, int type, int64_t tokens,
             int64_t features, int threads) {
  using namespace wb;
#pragma omp parallel for schedule(static) num_threads(threads) if (tokens * features > 1 << 14)
  for (int64_t token = 0; token < tokens; token += 4) {
    with_type(type, [&](auto number) {
      using Number = decltype(number);
      estimate_group(
          static_cast<const Number*>(dy) + token * features, draws + token / 4 * features,
          static_cast<Number*>(estimate) + token * features, extent(token, 4, tokens), features);
    });
  }
}
