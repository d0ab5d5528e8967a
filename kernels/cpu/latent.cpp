// The element-wise work around an optimizer step, each in one pass over memory.
#include <cmath>

#include "api.h"
#include "simd.h"

namespace wb {
namespace {

constexpr int kShare = 1 << 14;  // elements; a smaller tensor is not worth a second thread

// hidden(i): whether entry i of the dense weight is the latent one. A latent weight that is the
// dense one already, as it is unless someone has edited `weight`, is only read.
template <class Hidden>
void restore(float* weight, float* latent, bool in_latent, int size, Hidden hidden) {
  int32_t edits = !in_latent;
  if (in_latent) {
    for (int i = 0; i < size; i++) {
      edits |= (load<int32_t>(weight + i) ^ load<int32_t>(latent + i)) & ~all_bits(hidden(i));
    }
  }
  if (!edits) return;
  float* dense = in_latent ? latent : weight;
#pragma omp simd
  for (int i = 0; i < size; i++) dense[i] = choose(all_bits(hidden(i)), latent[i], weight[i]);
}

void add_decay(float* __restrict grad, const float* __restrict weight,
               const uint8_t* __restrict mask, float decay, int size) {
  for (int i = 0; i < size; i++) {
    grad[i] += choose(all_bits(mask[i] == 0), decay * weight[i], 0.0f);
  }
}

void apply_mask(const float* values, const uint8_t* mask, float* masked, int size) {
#pragma omp simd
  for (int i = 0; i < size; i++) masked[i] = choose(all_bits(mask[i] != 0), values[i], 0.0f);
}

// Magnitudes are compared as integers, which puts NaN highest.
void soft_threshold(const float* __restrict weight, const uint8_t* __restrict mask, float scale,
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
      soft[i] = choose(all_bits(mask[i] != 0), shrunk * scale, 0.0f);
    }
  }
}

// work(start, count), for each share.
template <class Work>
void in_shares(int64_t size, int threads, Work work) {
#pragma omp parallel for schedule(static) num_threads(threads) if (size > kShare)
  for (int64_t at = 0; at < size; at += kShare) work(at, extent(at, kShare, size));
}

}  // namespace
}  // namespace wb

void wb_soft_threshold(const float* weight, const uint8_t* mask, float scale, float* soft,
                       int64_t size, int threads) {
  wb::in_shares(size, threads, [=](int64_t at, int count) {
    wb::soft_threshold(weight + at, mask + at, scale, soft + at, count);
  });
}

void wb_restore(float* weight, float* latent, const uint8_t* mask, float* grad, float decay,
                int in_latent, int64_t size, int threads) {
  wb::in_shares(size, threads, [=](int64_t at, int count) {
    wb::restore(weight + at, latent + at, in_latent, count,
                [=](int i) { return (mask[at + i] == 0) & (weight[at + i] == 0); });
    const float* dense = in_latent ? latent : weight;
    if (grad) wb::add_decay(grad + at, dense + at, mask + at, decay, count);
  });
}

void wb_restore_written(float* weight, float* latent, const float* written, int in_latent,
                        int64_t size, int threads) {
  wb::in_shares(size, threads, [=](int64_t at, int count) {
    wb::restore(weight + at, latent + at, in_latent, count,
                [=](int i) { return weight[at + i] == written[at + i]; });
  });
}

void wb_apply_mask(const float* values, const uint8_t* mask, float* masked, float* copy,
                   int64_t size, int threads) {
  wb::in_shares(size, threads, [=](int64_t at, int count) {
    if (copy) std::copy_n(values + at, count, copy + at);
    wb::apply_mask(values + at, mask + at, masked + at, count);
  });
}
