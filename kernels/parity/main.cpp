// Runs layers forward and backward through the kernels' C ABI, with no Python: `parity FOLDER...`.
//
// workbench/parity_checks/program.py writes each folder, and compares the results. Tensors are raw,
// contiguous and little-endian: fp32, or for the mask one byte an entry.
//
//   layer.txt   the words "workbench-parity 1"; linear, convolution or transposed; the padding
//               mode; the numbers of a wb_convolution; and for each axis the padding after it
//   reads       weight, mask, input, output_gradient, and bias if there is one
//   writes      output, input_gradient, bias_gradient, and where the ABI has them
//               weight_gradient and masked_weight_gradient
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "products.h"

namespace parity {
namespace {

using Path = std::filesystem::path;
constexpr int kFormat = 1;

struct Layer {
  Problem problem;
  bool transposed;
  std::string padding_mode;
  int64_t after[3];
};

Layer read_layer(const Path& path) {
  std::ifstream file(path);
  std::string magic, kind;
  int format = 0;
  file >> magic >> format;
  require(magic == "workbench-parity" && format == kFormat, "layer.txt is not of format 1");
  Layer layer{};
  Problem& p = layer.problem;
  file >> kind >> layer.padding_mode >> p.batch >> p.groups >> p.inputs >> p.outputs;
  int64_t least = std::min({p.batch, p.groups, p.inputs, p.outputs});
  for (wb_axis& a : p.axes) {
    file >> a.input >> a.output >> a.kernel >> a.stride >> a.dilation >> a.padding;
    least = std::min({least, a.input, a.output, a.kernel, a.stride, a.dilation, a.padding + 1});
  }
  for (int64_t& after : layer.after) file >> after;
  require(file && least > 0, "layer.txt is damaged");
  p.linear = kind == "linear", layer.transposed = kind == "transposed";
  return layer;
}

template <class Value>
std::vector<Value> read(const Path& path, int64_t count) {
  const bool whole = std::filesystem::file_size(path) == count * sizeof(Value);
  require(whole, path.filename().string() + " is not of the size that layer.txt says");
  std::vector<Value> values(count);
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(values.data()), count * sizeof(Value));
  require(bool(file), "cannot read " + path.filename().string());
  return values;
}

void write(const Path& path, const std::optional<Floats>& values) {
  if (!values) return;
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(values->data()), values->size() * sizeof(float));
  require(bool(file.flush()), "cannot write " + path.filename().string());
}

int64_t repeated_pixel(const std::string& mode, int64_t at, int64_t size) {
  if (mode == "circular") return (at + size) % size;
  if (mode == "reflect") return size - 1 - std::abs(size - 1 - std::abs(at));
  return std::clamp<int64_t>(at, 0, size - 1);
}

// The kernels pad only with zeros. For another mode, this makes `p` the problem of the padded
// input. Returns the entry of the input that each entry of that is.
std::vector<int64_t> pad(const Layer& layer, Problem& p) {
  std::vector<int64_t> sources(p.batch * p.groups * p.inputs);
  for (size_t i = 0; i < sources.size(); i++) sources[i] = i;
  for (int a = 0; a < 3; a++) {
    const bool zeros = layer.padding_mode == "zeros";
    const int64_t size = p.axes[a].input, before = zeros ? 0 : p.axes[a].padding;
    p.axes[a].input += zeros ? 0 : before + layer.after[a], p.axes[a].padding -= before;
    std::vector<int64_t> longer;
    for (const int64_t outer : sources) {
      for (int64_t at = 0; at < p.axes[a].input; at++) {
        longer.push_back(outer * size + repeated_pixel(layer.padding_mode, at - before, size));
      }
    }
    sources = std::move(longer);
  }
  return sources;
}

Floats channel_sums(const Floats& dy, int64_t batch, int64_t channels) {
  Floats sums(channels);
  const int64_t plane = dy.size() / batch / channels;
  for (size_t i = 0; i < dy.size(); i++) sums[i / plane % channels] += dy[i];
  return sums;
}

void run(const Path& folder) {
  const Layer layer = read_layer(folder / "layer.txt");
  Problem p = layer.problem;
  const bool transposed = layer.transposed, has_bias = std::filesystem::exists(folder / "bias");
  const int64_t channels = p.groups * (transposed ? p.inputs : p.outputs);
  const Mask mask = read<uint8_t>(folder / "mask", p.weight_count());
  const Floats weight = masked(read<float>(folder / "weight", p.weight_count()), mask);
  const Floats bias = has_bias ? read<float>(folder / "bias", channels) : Floats();
  const Floats x = read<float>(folder / "input", transposed ? p.output_count() : p.input_count());
  const Floats dy =
      read<float>(folder / "output_gradient", transposed ? p.input_count() : p.output_count());
  if (has_bias) write(folder / "bias_gradient", channel_sums(dy, p.batch, channels));

  Floats padded;
  if (transposed) {
    write(folder / "output", back(p, x, weight, bias));
    write(folder / "input_gradient", forward(p, dy, weight, {}));
  } else {
    const std::vector<int64_t> sources = pad(layer, p);
    padded.reserve(sources.size());
    for (const int64_t source : sources) padded.push_back(x.at(source));
    write(folder / "output", forward(p, padded, weight, bias));
    const Floats slopes = back(p, dy, weight, {});
    Floats dx(x.size());
    for (size_t i = 0; i < sources.size(); i++) dx[sources[i]] += slopes[i];
    write(folder / "input_gradient", dx);
  }
  const Floats &outputs = transposed ? x : dy, &inputs = transposed ? dy : padded;
  write(folder / "weight_gradient", weight_gradient(p, outputs, inputs, nullptr));
  write(folder / "masked_weight_gradient", weight_gradient(p, outputs, inputs, &mask));
}

}  // namespace
}  // namespace parity

int main(int count, char** folders) {
  for (int i = 1; i < count; i++) {
    try {
      parity::run(folders[i]);
    } catch (const std::exception& error) {
      std::cerr << folders[i] << ": " << error.what() << '\n';
      return 1;
    }
  }
  if (count < 2) std::cerr << "usage: parity FOLDER...\n";
  return count < 2;
}
