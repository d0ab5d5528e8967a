// What the parity program asks of a back end. cpu.cpp and cuda.cpp each give it through their C
// ABI.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "../cpu/api.h"

namespace parity {

using Floats = std::vector<float>;
using Mask = std::vector<uint8_t>;

// Tensors lie as cpu/api.h says of a wb_convolution. A linear layer is one with no axes.
struct Problem : wb_convolution {
  bool linear;

  int64_t over_axes(int64_t wb_axis::* size) const {
    return axes[0].*size * axes[1].*size * axes[2].*size;
  }
  int64_t input_count() const { return batch * groups * inputs * over_axes(&wb_axis::input); }
  int64_t output_count() const { return batch * groups * outputs * over_axes(&wb_axis::output); }
  int64_t weight_count() const { return groups * outputs * inputs * over_axes(&wb_axis::kernel); }
};

inline void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

// An empty bias stands for none.
Floats masked(Floats weight, const Mask& mask);
Floats forward(const Problem& p, const Floats& x, const Floats& weight, const Floats& bias);
Floats back(const Problem& p, const Floats& dy, const Floats& weight, const Floats& bias);
// Inside the mask, or with null everywhere. Nothing if the ABI has no such product.
std::optional<Floats> weight_gradient(const Problem& p, const Floats& dy, const Floats& x,
                                      const Mask* mask);

}  // namespace parity
