// Every buffer has exactly its size, so that a sanitizer sees any access outside it.
#include "products.h"

namespace parity {
namespace {

constexpr int kThreads = 2;

Floats product(const Problem& p, bool back, const Floats& x, const Floats& weight,
               const Floats& bias) {
  Floats y(back ? p.input_count() : p.output_count());
  const float* shift = bias.empty() ? nullptr : bias.data();
  int failed;
  if (p.linear) {
    const int64_t rows = back ? p.inputs : p.outputs, columns = back ? p.outputs : p.inputs;
    std::vector<char> packed(wb_packed_bytes(rows, columns));
    wb_pack(weight.data(), WB_FP32, rows, columns, back ? 1 : columns, back ? rows : 1, WB_FP32,
            packed.data(), kThreads);
    failed = wb_product(x.data(), WB_FP32, p.batch, columns, packed.data(), shift, y.data(), false,
                        kThreads);
  } else {
    std::vector<char> packed(wb_convolution_packed_bytes(&p, back));
    const auto convolve = back ? wb_convolve_back : wb_convolve;
    failed = wb_pack_convolution(&p, back, weight.data(), WB_FP32, packed.data(), kThreads) ||
             convolve(&p, x.data(), packed.data(), shift, y.data(), kThreads);
  }
  require(!failed, "out of memory");
  return y;
}

}  // namespace

Floats masked(Floats weight, const Mask& mask) {
  wb_apply_mask(weight.data(), mask.data(), weight.data(), nullptr, weight.size(), kThreads);
  return weight;
}

Floats forward(const Problem& p, const Floats& x, const Floats& weight, const Floats& bias) {
  return product(p, false, x, weight, bias);
}

Floats back(const Problem& p, const Floats& dy, const Floats& weight, const Floats& bias) {
  return product(p, true, dy, weight, bias);
}

std::optional<Floats> weight_gradient(const Problem& p, const Floats& dy, const Floats& x,
                                      const Mask* mask) {
  Floats gradient(p.weight_count());
  const uint8_t* kept = mask ? mask->data() : nullptr;
  const int failed =
      p.linear ? wb_weight_gradient(dy.data(), p.outputs, x.data(), p.inputs, WB_FP32, p.batch,
                                    p.outputs, p.inputs, kept, gradient.data(), nullptr, kThreads)
               : wb_convolution_weight_gradient(&p, dy.data(), x.data(), kept, gradient.data(),
                                                kThreads);
  require(!failed, "out of memory");
  return gradient;
}

}  // namespace parity
