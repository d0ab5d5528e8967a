// The element-wise work around an optimizer step, each in one pass over memory.
#include <cmath>

#include "api.h"
#include "simd.h"

namespace wb {
namespace {

constexpr int kShare = 1 << 14;  // elements; a smaller tensor is not worth a second thread

void restore(float* __restrict weight, const float* __restrict latent,
             const uint8_t* __restrict mask, int size) {
  for (int i = 0; i < size; i++) {
    weight[i] = choose(all_bits((mask[i] == 0) & (weight[i] == 0)), latent[i], weight[i]);
  }
}

void add_decay(float* __restrict grad, const float* __restrict weight,
               const uint8_t* __restrict mask, float decay, int size) {
  for (int i = 0; i < size; i++) {
    grad[i] += choose(all_bits(mask[i] == 0), decay * weight[i], 0.0f);
  }
}

void apply_mask(float* __restrict values, const uint8_t* __restrict mask, int size) {
  for (int i = 0; i < size; i++) values[i] = choose(all_bits(mask[i] != 0), values[i], 0.0f);
}

// Magnitudes are compared as integers, which puts NaN highest.
void soft_threshold(const float* __restrict weight, const uint8_t* __restrict mask,
                    float* __restrict soft, int size) {
  for (int first = 0; first < size; first += 4) {
    int32_t largest = 0;
    WB_UNROLL
    for (int i = first; i < first + 4; i++) {
      largest = std::max(largest, load<int32_t>(weight + i) & INT32_MAX & all_bits(mask[i] == 0));
    }
    WB_UNROLL
    for (int i = first; i < first + 4; i++) {
      const float left = std::fabs(weight[i]) - load<float>(&largest);
      const float shrunk = std::copysign(choose(all_bits(left < 0), 0.0f, left), weight[i]);
      soft[i] = choose(all_bits(mask[i] != 0), shrunk, 0.0f);
    }
  }
}

}  // namespace
}  // namespace wb

void wb_soft_threshold(const float* weight, const uint8_t* mask, float* soft, int64_t size,
                       int threads) {
  using namespace wb;
#pragma omp parallel for schedule(static) num_threads(threads) if (size > kShare)
  for (int64_t at = 0; at < size; at += kShare) {
    soft_threshold(weight + at, mask + at, soft + at, extent(at, kShare, size));
  }
}

void wb_restore(float* weight, const float* latent, const uint8_t* mask, float* grad, float decay,
                int64_t size, int threads) {
  using namespace wb;
#pragma omp parallel for schedule(static) num_threads(threads) if (size > kShare)
  for (int64_t at = 0; at < size; at += kShare) {
    const int count = extent(at, kShare, size);
    restore(weight + at, latent + at, mask + at, count);
    if (grad) add_decay(grad + at, weight + at, mask + at, decay, count);
  }
}

void wb_apply_mask(float* values, const uint8_t* mask, float* copy, int64_t size, int threads) {
  using namespace wb;
#pragma omp parallel for schedule(static) num_threads(threads) if (size > kShare)
  for (int64_t at = 0; at < size; at += kShare) {
    const int count = extent(at, kShare, size);
    if (copy) std::copy_n(values + at, count, copy + at);
    apply_mask(values + at, mask + at, count);
  }
}
