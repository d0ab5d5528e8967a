// Checks the C ABI against plain loops, with no Python, so that it can run under sanitizers and on
// an emulated processor. Small integers make every result exact.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "../../kernels/cpu/api.h"

namespace {

using Floats = std::vector<float>;
using Mask = std::vector<uint8_t>;
constexpr int kThreads = 2;
std::mt19937 generator;

struct Size {
  int tokens, rows, columns;
};

void require(bool holds, const char* what, Size size) {
  if (holds) return;
  std::printf("%s is wrong: %d tokens, weight %dx%d\n", what, size.tokens, size.rows, size.columns);
  std::exit(1);
}

Floats integers(int count) {
  Floats values(count);
  for (float& value : values) value = static_cast<int>(generator() % 9) - 4;
  return values;
}

Mask greedy(const Floats& weight, Size s, bool transposable, bool by_sign) {
  const auto score = [&](int i) { return by_sign ? weight[i] : std::fabs(weight[i]); };
  std::vector<int> order(weight.size()), in_row(weight.size()), in_column(weight.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return score(a) > score(b); });
  Mask mask(weight.size());
  for (const int i : order) {
    int& row = in_row[i - i % s.columns % 4];
    int& column = in_column[i - i / s.columns % 4 * s.columns];
    if (row < 2 && (!transposable || column < 2)) mask[i] = 1, row++, column++;
  }
  return mask;
}

void check_product(const Floats& weight, Size s, int row_stride, int column_stride) {
  const Floats x = integers(s.tokens * s.columns), bias = integers(s.rows);
  std::vector<char> packed(wb_packed_bytes(s.rows, s.columns));
  Floats y(s.tokens * s.rows), expected(y.size());
  wb_pack(weight.data(), s.rows, s.columns, row_stride, column_stride, packed.data(), kThreads);
  const int status = wb_product(x.data(), s.tokens, s.columns, packed.data(), s.rows, s.columns,
                                bias.data(), y.data(), kThreads);
  for (int t = 0; t < s.tokens; t++) {
    for (int r = 0; r < s.rows; r++) {
      float sum = bias[r];
      for (int c = 0; c < s.columns; c++) {
        sum += x[t * s.columns + c] * weight[r * row_stride + c * column_stride];
      }
      expected[t * s.rows + r] = sum;
    }
  }
  require(status == 0 && y == expected, "the product", s);
}

void check_rule(Size s, bool transposable, bool by_sign) {
  const Floats dense = integers(s.rows * s.columns);
  Floats weight = dense, latent(dense.size()), grad(dense.size());
  Mask mask(dense.size());
  wb_select(weight.data(), s.rows, s.columns, transposable, by_sign, mask.data(), weight.data(),
            latent.data(), kThreads);
  require(mask == greedy(dense, s, transposable, by_sign) && latent == dense, "the mask", s);
  check_product(weight, s, s.columns, 1);
  check_product(weight, {s.tokens, s.columns, s.rows}, 1, s.columns);

  const Floats pruned = weight;
  wb_restore(weight.data(), latent.data(), mask.data(), grad.data(), 2, mask.size(), kThreads);
  require(weight == dense, "restoring", s);
  wb_apply_mask(weight.data(), mask.data(), nullptr, mask.size(), kThreads);
  for (size_t i = 0; i < mask.size(); i++) {
    require(pruned[i] == dense[i] * mask[i] && weight[i] == pruned[i], "masking", s);
    require(grad[i] == 2 * dense[i] * !mask[i], "the decay", s);
  }
}

int up_to(int most) { return 1 + generator() % most; }

}  // namespace

int main() {
  std::vector<Size> sizes = {{1, 1, 1}, {96, 64, 256}, {97, 1541, 3}, {5, 3, 1030}};
  for (int i = 0; i < 12; i++) sizes.push_back({up_to(110), up_to(150), up_to(300)});
  for (const Size s : sizes) {
    for (int rule = 0; rule < 4; rule++) check_rule(s, rule & 1, rule & 2);
    check_product(integers(s.rows * s.columns), s, s.columns, 1);
  }
  std::printf("%s agrees\n", wb_instruction_set());
}
