// Sparse GEMMs in bf16. A convolution is unfolded here, on the host, with its channels last.
#include "cuda_gemm.h"
#include "products.h"

namespace parity {
namespace {

int64_t padded_inputs(const Problem& p) { return round_up(p.inputs, 4); }

// Calls visit(token, column, index into x) for each entry of one group's unfolded input.
template <class Visit>
void each_patch(const Problem& p, int64_t group, Visit visit) {
  const int64_t places = p.over_axes(&wb_axis::output), taps = p.over_axes(&wb_axis::kernel);
  for (int64_t token = 0; token < p.batch * places; token++) {
    for (int64_t tap = 0; tap < taps; tap++) {
      int64_t pixel = 0, plane = 1, place = token, k = tap;
      bool inside = true;
      for (int a = 3; a--;) {
        const wb_axis& axis = p.axes[a];
        const int64_t at =
            place % axis.output * axis.stride + k % axis.kernel * axis.dilation - axis.padding;
        inside &= at >= 0 && at < axis.input;
        pixel += at * plane, plane *= axis.input, place /= axis.output, k /= axis.kernel;
      }
      for (int64_t c = 0; inside && c < p.inputs; c++) {
        const int64_t channel = (place * p.groups + group) * p.inputs + c;
        visit(token, tap * padded_inputs(p) + c, channel * plane + pixel);
      }
    }
  }
}

// Calls visit(token, output, index into y) for each of one group's outputs.
template <class Visit>
void each_output(const Problem& p, int64_t group, Visit visit) {
  const int64_t places = p.over_axes(&wb_axis::output);
  for (int64_t token = 0; token < p.batch * places; token++) {
    for (int64_t o = 0; o < p.outputs; o++) {
      const int64_t channel = (token / places * p.groups + group) * p.outputs + o;
      visit(token, o, channel * places + token % places);
    }
  }
}

Matrix lowered_weight(const Problem& p, int64_t group, const Floats& weight) {
  const int64_t taps = p.over_axes(&wb_axis::kernel);
  Matrix matrix(p.outputs, taps * padded_inputs(p));
  const float* value = weight.data() + group * p.outputs * p.inputs * taps;
  for (int64_t o = 0; o < p.outputs; o++) {
    for (int64_t c = 0; c < p.inputs; c++) {
      for (int64_t tap = 0; tap < taps; tap++) matrix(o, tap * padded_inputs(p) + c) = *value++;
    }
  }
  return matrix;
}

}  // namespace

Floats masked(Floats weight, const Mask& mask) {
  for (size_t i = 0; i < weight.size(); i++) weight[i] = mask[i] ? weight[i] : 0;
  return weight;
}

Floats forward(const Problem& p, const Floats& x, const Floats& weight, const Floats& bias) {
  Floats y(p.output_count());
  for (int64_t group = 0; group < p.groups; group++) {
    const Matrix matrix = lowered_weight(p, group, weight);
    Matrix rows(p.batch * p.over_axes(&wb_axis::output), matrix.columns);
    each_patch(p, group, [&](int64_t t, int64_t c, int64_t at) { rows(t, c) = x[at]; });
    Matrix sums =
        sparse_gemm(rows, matrix, false, bias.empty() ? nullptr : &bias[group * p.outputs]);
    each_output(p, group, [&](int64_t t, int64_t o, int64_t at) { y[at] = sums(t, o); });
  }
  return y;
}

Floats back(const Problem& p, const Floats& dy, const Floats& weight, const Floats& bias) {
  Floats dx(p.input_count());
  for (size_t i = 0; i < dx.size() && !bias.empty(); i++) {
    dx[i] = bias[i / p.over_axes(&wb_axis::input) % bias.size()];
  }
  for (int64_t group = 0; group < p.groups; group++) {
    Matrix rows(p.batch * p.over_axes(&wb_axis::output), p.outputs);
    each_output(p, group, [&](int64_t t, int64_t o, int64_t at) { rows(t, o) = dy[at]; });
    Matrix sums = sparse_gemm(rows, lowered_weight(p, group, weight), true, nullptr);
    each_patch(p, group, [&](int64_t t, int64_t c, int64_t at) { dx[at] += sums(t, c); });
  }
  return dx;
}

// It is a dense product, and so torch's.
std::optional<Floats> weight_gradient(const Problem&, const Floats&, const Floats&, const Mask*) {
  return std::nullopt;
}

}  // namespace parity
