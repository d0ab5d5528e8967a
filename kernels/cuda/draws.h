// MVUE's random numbers on a GPU. Each is a pure function of the seed and of its place, so a thread
// makes its own. workbench/backends/mvue.py makes the same ones in plain torch.
#pragma once

#include "numbers.h"

namespace wb {

class Draws {
 public:
  WB_ANYWHERE explicit Draws(int64_t seed) : start_(static_cast<uint64_t>(seed) * kSeedStep) {}

  WB_ANYWHERE uint32_t of_group(int64_t group) const { return number(2 * group); }
  WB_ANYWHERE uint32_t of_feature(int64_t feature) const { return number(2 * feature + 1); }

  // Their sum modulo 1, which is uniform in [0, 1).
  static WB_ANYWHERE float combine(uint32_t of_group, uint32_t of_feature) {
    return static_cast<float>((of_group + of_feature) % kRange) * (1.0f / kRange);
  }

 private:
  static constexpr int kBits = 24;  // that a float holds
  static constexpr uint32_t kRange = 1 << kBits;
  static constexpr uint64_t kSeedStep = 0xd1342543de82ef95, kStep = 0x9e3779b97f4a7c15;

  // The top bits of SplitMix64 (Steele et al. 2014), which its last shift would not change.
  WB_ANYWHERE uint32_t number(uint64_t index) const {
    uint64_t state = start_ + (index + 1) * kStep;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    return state >> (64 - kBits);
  }

  uint64_t start_;
};

}  // namespace wb
