// The three products of a convolution. Those of a transposed one are the same, in other roles.
#include <numeric>

#include "api.h"
#include "gradient.h"
#include "image.h"

namespace wb {
namespace {

using Shape = wb_convolution;
// For each axis, the positions of the kernel that take part.
using Taps = std::array<std::vector<int64_t>, kAxes>;

int64_t count(const Taps& taps) { return taps[0].size() * taps[1].size() * taps[2].size(); }

int64_t kernel_size(const Shape& s) {
  return s.axes[0].kernel * s.axes[1].kernel * s.axes[2].kernel;
}

int64_t forward_bytes(const Shape& s) {
  return packed_bytes(s.outputs, s.inputs * kernel_size(s), kernel_size(s));
}

int64_t back_bytes(const Shape& s, const Taps& taps) {
  return packed_bytes(s.inputs, s.outputs * count(taps), count(taps));
}

ImageInput patches(const Shape& s, const void* x, int64_t group) {
  ImageInput input{x, int(s.type), {s.batch, s.groups * s.inputs, group * s.inputs}};
  for (int a = 0; a < kAxes; a++) {
    const wb_axis& axis = s.axes[a];
    input.grid.axes[a] = {axis.input, axis.output, -axis.padding, axis.stride};
    for (int64_t k = 1; k < axis.kernel; k++) input.shifts[a].push_back(k * axis.dilation);
  }
  return input;
}

Grid output_grid(const Shape& s, int64_t group) {
  Grid grid{s.batch, s.groups * s.outputs, group * s.outputs};
  for (int a = 0; a < kAxes; a++) grid.axes[a] = {s.axes[a].output, s.axes[a].output, 0, 1};
  return grid;
}

// Under a stride, an input pixel meets only some of the taps, and which ones depends on its place
// modulo the stride. So going back is one small convolution for each such phase, and multiplies by
// no inserted zeros.
std::vector<Taps> phases(const Shape& s) {
  std::vector<Taps> all(1);
  for (int a = 0; a < kAxes; a++) {
    const wb_axis& axis = s.axes[a];
    const int64_t period = axis.stride / std::gcd(axis.stride, axis.dilation);
    std::vector<Taps> longer;
    for (Taps taps : all) {
      for (int64_t first = 0; first < std::min(period, axis.kernel); first++) {
        taps[a].clear();
        for (int64_t k = first; k < axis.kernel; k += period) taps[a].push_back(k);
        longer.push_back(taps);
      }
    }
    all = std::move(longer);
  }
  return all;
}

// matrix[input][output][tap], from one group's weight[output][input][kernel].
template <class Number>
void gather_phase(const Shape& s, const Taps& taps, const Number* weight, float* matrix,
                  int threads) {
  std::vector<int64_t> places;
  for (const int64_t depth : taps[0]) {
    for (const int64_t down : taps[1]) {
      for (const int64_t across : taps[2]) {
        places.push_back((depth * s.axes[1].kernel + down) * s.axes[2].kernel + across);
      }
    }
  }
  const int64_t kernel = kernel_size(s), size = places.size();
#pragma omp parallel for schedule(static) num_threads(threads) if (s.inputs > kLineFloats)
  for (int64_t first = 0; first < s.inputs; first += kLineFloats) {
    for (int64_t output = 0; output < s.outputs; output++) {
      for (int64_t input = first; input < std::min(first + kLineFloats, s.inputs); input++) {
        const Number* from = weight + (output * s.inputs + input) * kernel;
        float* to = matrix + (input * s.outputs + output) * size;
        for (int64_t i = 0; i < size; i++) convert(from[places[i]], to[i]);
      }
    }
  }
}

int convolve_phase(const Shape& s, const Taps& taps, int64_t group, const void* dy,
                   const Packed& packed, const float* bias, void* dx, int threads) {
  ImageInput input{dy, int(s.type), output_grid(s, group)};
  ImageOutput output{dx, int(s.type), {s.batch, s.groups * s.inputs, group * s.inputs}};
  for (int a = 0; a < kAxes; a++) {
    const wb_axis& axis = s.axes[a];
    const int64_t met = (taps[a][0] * axis.dilation - axis.padding) % axis.stride;
    const int64_t first = met < 0 ? met + axis.stride : met;
    if (first >= axis.input) return 0;
    const int64_t points = ceil_div(axis.input - first, axis.stride);
    output.grid.axes[a] = {axis.input, points, first, axis.stride};
    input.grid.axes[a].count = points;
    input.shifts[a].clear();
    for (const int64_t k : taps[a]) {
      input.shifts[a].push_back((first + axis.padding - k * axis.dilation) / axis.stride);
    }
  }
  return multiply(input, output.grid.tokens(), packed, bias, output, threads);
}

void fill_with_bias(const Shape& s, const float* bias, void* dx) {
  const int64_t plane = s.axes[0].input * s.axes[1].input * s.axes[2].input;
  const int64_t channels = s.groups * s.inputs;
  for (int64_t i = 0; i < s.batch * channels; i++) {
    with_type(s.type, [&](auto number) {
      convert(bias ? bias[i % channels] : 0.0f, number);
      std::fill_n(static_cast<decltype(number)*>(dx) + i * plane, plane, number);
    });
  }
}

}  // namespace
}  // namespace wb

int64_t wb_convolution_packed_bytes(const wb_convolution* s, int back) {
  using namespace wb;
  if (!back) return s->groups * forward_bytes(*s);
  int64_t bytes = 0;
  for (const Taps& taps : phases(*s)) bytes += s->groups * back_bytes(*s, taps);
  return bytes;
}

int wb_pack_convolution(const wb_convolution* s, int back, const void* weight, int type,
                        void* packed, int threads) {
  using namespace wb;
  const int64_t kernel = kernel_size(*s), columns = s->inputs * kernel;
  auto* to = static_cast<char*>(packed);
  const int product_type = s->type;
  return unless_out_of_memory([&] {
    for (int64_t group = 0; !back && group < s->groups; group++, to += forward_bytes(*s)) {
      const void* own =
          static_cast<const char*>(weight) + group * s->outputs * columns * bytes_of(type);
      pack({own, type, s->outputs, columns, columns, 1, product_type}, kernel, to, threads);
    }
    if (!back) return 0;
    for (const Taps& taps : phases(*s)) {
      const int64_t width = s->outputs * count(taps);
      const std::unique_ptr<float[]> matrix(new float[s->inputs * width]);
      for (int64_t group = 0; group < s->groups; group++, to += back_bytes(*s, taps)) {
        with_type(type, [&](auto number) {
          const auto* own =
              static_cast<const decltype(number)*>(weight) + group * s->outputs * columns;
          gather_phase(*s, taps, own, matrix.get(), threads);
        });
        pack({matrix.get(), WB_FP32, s->inputs, width, width, 1, product_type}, count(taps), to,
             threads);
      }
    }
    return 0;
  });
}

int wb_convolve(const wb_convolution* s, const void* x, const void* packed, const float* bias,
                void* y, int threads) {
  using namespace wb;
  return unless_out_of_memory([&] {
    const auto* from = static_cast<const char*>(packed);
    int failed = 0;
    for (int64_t group = 0; group < s->groups; group++, from += forward_bytes(*s)) {
      const ImageOutput output{y, int(s->type), output_grid(*s, group)};
      failed |= multiply(patches(*s, x, group), output.grid.tokens(),
                         *reinterpret_cast<const Packed*>(from),
                         bias ? bias + group * s->outputs : nullptr, output, threads);
    }
    return failed;
  });
}

int wb_convolve_back(const wb_convolution* s, const void* dy, const void* packed, const float* bias,
                     void* dx, int threads) {
  using namespace wb;
  return unless_out_of_memory([&] {
    const std::vector<Taps> all = phases(*s);
    const double places = 1.0 * s->axes[0].stride * s->axes[1].stride * s->axes[2].stride;
    if (all.size() < places) fill_with_bias(*s, bias, dx);  // some pixels meet no tap
    const auto* from = static_cast<const char*>(packed);
    int failed = 0;
    for (const Taps& taps : all) {
      for (int64_t group = 0; group < s->groups; group++, from += back_bytes(*s, taps)) {
        failed |= convolve_phase(*s, taps, group, dy, *reinterpret_cast<const Packed*>(from),
                                 bias ? bias + group * s->inputs : nullptr, dx, threads);
      }
    }
    return failed;
  });
}

int wb_convolution_weight_gradient(const wb_convolution* s, const void* dy, const void* x,
                                   const uint8_t* mask, float* gradient, int threads) {
  using namespace wb;
  return unless_out_of_memory([&] {
    const int64_t columns = s->inputs * kernel_size(*s);
    int failed = 0;
    for (int64_t group = 0; group < s->groups; group++) {
      const ImageInput slopes{dy, int(s->type), output_grid(*s, group)};
      const int64_t first = group * s->outputs * columns;
      const GradientJob job{slopes.grid.tokens(), s->outputs, columns,
                            mask ? mask + first : nullptr, gradient + first};
      failed |= weight_gradient(slopes, patches(*s, x, group), job, threads);
    }
    return failed;
  });
}
