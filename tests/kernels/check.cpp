// Checks the C ABI against plain loops, with no Python, so that it can run under sanitizers and on
// an emulated processor. Small integers make every result exact.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "../../kernels/cpu/api.h"

namespace {

using Floats = std::vector<float>;
using Mask = std::vector<uint8_t>;
constexpr int kThreads = 2, kMostTiles = 6;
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

Floats transposed(const Floats& matrix, size_t rows) {
  Floats result(matrix.size());
  const size_t columns = matrix.size() / rows;
  for (size_t i = 0; i < matrix.size(); i++) result[i % columns * rows + i / columns] = matrix[i];
  return result;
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

using Halves = std::vector<uint16_t>;

// To the nearest, and in a tie to the even one.
Halves in_bf16(const Floats& values) {
  Halves halves;
  for (const float value : values) {
    int exponent;
    const float fraction = std::frexp(value, &exponent);
    const float rounded = std::ldexp(std::nearbyint(256 * fraction), exponent - 8);
    uint32_t bits;
    std::memcpy(&bits, &rounded, sizeof(bits));
    halves.push_back(bits >> 16);
  }
  return halves;
}

// The weight is given in bf16, and in fp32 with digits that packing must round away.
void check_bf16_product(const Floats& weight, const Floats& x, const Floats& bias,
                        const Floats& expected, Size s, int row_stride, int column_stride) {
  const Halves narrow = in_bf16(weight), by_rows = in_bf16(x);
  const Halves by_columns = in_bf16(transposed(x, s.tokens));
  Floats finer = weight;
  for (float& value : finer) value *= 1 - 0x1p-10f;
  std::vector<char> packed(wb_packed_bytes(s.rows, s.columns));
  Halves y(expected.size());
  for (const bool wide : {false, true}) {
    const void* given = wide ? static_cast<const void*>(finer.data()) : narrow.data();
    int status = wb_pack(given, wide ? WB_FP32 : WB_BF16, s.rows, s.columns, row_stride,
                         column_stride, WB_BF16, packed.data(), kThreads);
    status |= wb_product(wide ? by_rows.data() : by_columns.data(), WB_BF16, s.tokens,
                         wide ? s.columns : WB_TRANSPOSED, packed.data(), bias.data(), y.data(),
                         false, kThreads);
    require(status == 0 && y == in_bf16(expected), "the bf16 product", s);
  }
}

void check_product(const Floats& weight, Size s, int row_stride, int column_stride) {
  const Floats x = integers(s.tokens * s.columns), bias = integers(s.rows);
  std::vector<char> packed(wb_packed_bytes(s.rows, s.columns));
  Floats y(s.tokens * s.rows), expected(y.size());
  wb_pack(weight.data(), WB_FP32, s.rows, s.columns, row_stride, column_stride, WB_FP32,
          packed.data(), kThreads);
  int status = wb_product(x.data(), WB_FP32, s.tokens, s.columns, packed.data(), bias.data(),
                          y.data(), false, kThreads);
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
  check_bf16_product(weight, x, bias, expected, s, row_stride, column_stride);

  const Floats turned = transposed(x, s.tokens);
  status = wb_product(turned.data(), WB_FP32, s.tokens, WB_TRANSPOSED, packed.data(), bias.data(),
                      y.data(), true, kThreads);
  require(status == 0 && y == transposed(expected, s.tokens), "the transposed product", s);

  std::vector<char> once(
      wb_vector_packed_bytes(weight.data(), WB_FP32, s.rows, s.columns, row_stride, column_stride));
  wb_pack_vector(weight.data(), WB_FP32, s.rows, s.columns, row_stride, column_stride, once.data(),
                 kThreads);
  Floats first(s.rows);
  status = wb_vector_product(x.data(), WB_FP32, once.data(), bias.data(), first.data(), kThreads);
  require(status == 0 && std::equal(first.begin(), first.end(), expected.begin()), "one token", s);
}

// Inside a mask that keeps one entry in `every`, or with 0 whole; on each tile, in both types.
void check_gradient(Size s, int every) {
  const Floats dy = integers(s.tokens * s.rows), x = integers(s.tokens * s.columns);
  const Halves narrow_dy = in_bf16(dy), narrow_x = in_bf16(x);
  Mask mask(s.rows * s.columns);
  Floats expected(mask.size()), sums(s.rows);
  for (size_t i = 0; i < mask.size(); i++) {
    mask[i] = !every || generator() % every == 0;
    for (int t = 0; mask[i] && t < s.tokens; t++) {
      expected[i] += dy[t * s.rows + i / s.columns] * x[t * s.columns + i % s.columns];
    }
  }
  for (size_t i = 0; i < dy.size(); i++) sums[i % s.rows] += dy[i];
  for (int tile = 0; tile < (every ? kMostTiles : 1); tile++) {
    wb_force_tile(tile);
    for (const bool wide : {false, true}) {
      Floats gradient(mask.size(), NAN), bias_gradient(s.rows, NAN);
      const int status = wb_weight_gradient(
          wide ? static_cast<const void*>(dy.data()) : narrow_dy.data(), s.rows,
          wide ? static_cast<const void*>(x.data()) : narrow_x.data(), s.columns,
          wide ? WB_FP32 : WB_BF16, s.tokens, s.rows, s.columns, every ? mask.data() : nullptr,
          gradient.data(), bias_gradient.data(), kThreads);
      require(!status && gradient == expected && bias_gradient == sums, "the weight gradient", s);
    }
  }
  wb_force_tile(-1);
}

// A convolution with one axis, in bf16 against the same in fp32, which the parity program checks.
void check_bf16_convolution(int every) {
  const wb_axis none{1, 1, 1, 1, 1, 0};
  wb_convolution wide{3, 2, 21, 10, {none, none, {150, 75, 3, 2, 1, 1}}, WB_FP32}, narrow = wide;
  narrow.type = WB_BF16;
  const Floats x = integers(3 * 42 * 150), dy = integers(3 * 20 * 75);
  Floats weight = integers(20 * 21 * 3), gradient(weight), expected(weight);
  Mask mask(weight.size());
  for (size_t i = 0; i < mask.size(); i++) weight[i] *= mask[i] = generator() % every == 0;
  for (const int back : {0, 1}) {
    const auto convolve = back ? wb_convolve_back : wb_convolve;
    std::vector<char> packed(wb_convolution_packed_bytes(&wide, back));
    Floats exact((back ? x : dy).size());
    Halves ours(exact.size());
    wb_pack_convolution(&wide, back, weight.data(), WB_FP32, packed.data(), kThreads);
    convolve(&wide, (back ? dy : x).data(), packed.data(), nullptr, exact.data(), kThreads);
    wb_pack_convolution(&narrow, back, weight.data(), WB_FP32, packed.data(), kThreads);
    convolve(&narrow, in_bf16(back ? dy : x).data(), packed.data(), nullptr, ours.data(), kThreads);
    require(ours == in_bf16(exact), "the bf16 convolution", {back, every, 0});
  }
  const uint8_t* kept = every > 1 ? mask.data() : nullptr;
  wb_convolution_weight_gradient(&wide, dy.data(), x.data(), kept, expected.data(), kThreads);
  wb_convolution_weight_gradient(&narrow, in_bf16(dy).data(), in_bf16(x).data(), kept,
                                 gradient.data(), kThreads);
  require(gradient == expected, "the bf16 convolution's weight gradient", {0, every, 0});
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
  wb_restore(weight.data(), latent.data(), mask.data(), nullptr, 0, true, mask.size(), kThreads);
  require(weight == pruned && latent == dense, "restoring in the latent weight", s);
  wb_restore_written(weight.data(), latent.data(), pruned.data(), false, mask.size(), kThreads);
  require(weight == dense, "restoring what was written", s);
  weight = pruned;
  wb_restore(weight.data(), latent.data(), mask.data(), grad.data(), 2, false, mask.size(),
             kThreads);
  require(weight == dense, "restoring", s);
  wb_apply_mask(weight.data(), mask.data(), weight.data(), nullptr, mask.size(), kThreads);
  for (size_t i = 0; i < mask.size(); i++) {
    require(pruned[i] == dense[i] * mask[i] && weight[i] == pruned[i], "masking", s);
    require(grad[i] == 2 * dense[i] * !mask[i], "the decay", s);
  }
}

// Against every mask of each 3x3 or 4x4 tile that has the most entries possible.
void check_best(Size s, int n, int m) {
  const Floats scores = integers(s.rows * s.columns);
  Mask mask(scores.size());
  require(!wb_best_mask(scores.data(), 1, s.rows, s.columns, n, m, mask.data(), kThreads), "memory",
          s);
  for (int top = 0; top < s.rows; top += m) {
    for (int left = 0; left < s.columns; left += m) {
      const int height = std::min(m, s.rows - top), width = std::min(m, s.columns - left);
      const auto at = [&](int i) { return (top + i / width) * s.columns + left + i % width; };
      const auto worth = [&](int bits) {
        int in_row[4] = {}, in_column[4] = {}, total = 0;
        for (int i = 0; i < height * width; i++) {
          if (!(bits >> i & 1)) continue;
          if (++in_row[i / width] > n || ++in_column[i % width] > n) return -1;
          total += 100 + static_cast<int>(scores[at(i)]);
        }
        return total;
      };
      int ours = 0, best = 0;
      for (int i = 0; i < height * width; i++) ours |= mask[at(i)] << i;
      for (int bits = 0; bits < 1 << height * width; bits++) best = std::max(best, worth(bits));
      require(worth(ours) == best, "the best mask", s);
    }
  }
}

void check_census(Size s, int width) {
  const Floats weight = integers(s.rows * s.columns), latent = integers(weight.size());
  Mask mask(weight.size()), previous(mask), history(mask);
  std::vector<double> totals(10), expected(10);
  std::vector<int64_t> groups(1 << width), expected_groups(groups);
  Mask rows(s.rows), columns(s.columns), expected_rows(rows), expected_columns(columns);
  for (int i = 0, code = 0; i < s.rows * s.columns; i++) {
    mask[i] = generator() % 2, previous[i] = generator() % 2, history[i] = generator() % 4;
    const int kept = mask[i], first = history[i] / 2, present = weight[i] != 0;
    const int size = std::fabs(kept || present ? weight[i] : latent[i]), column = i % s.columns;
    const int terms[] = {
        present,     kept, kept != previous[i], history[i] % 2, first, first * kept,
        size * kept, size, size * size * kept,  size * size};
    for (int t = 0; t < 10; t++) expected[t] += terms[t];
    code = (column % width ? 2 * code : 0) + kept;
    if (column % width == width - 1) expected_groups[code]++;
    expected_rows[i / s.columns] |= present, expected_columns[column] |= present;
  }
  wb_census(weight.data(), latent.data(), mask.data(), previous.data(), history.data(), s.rows,
            s.columns, width, totals.data(), groups.data(), rows.data(), columns.data());
  require(totals == expected && groups == expected_groups, "the census", s);
  require(rows == expected_rows && columns == expected_columns, "what lives", s);
}

void check_transpose(Size s) {
  const Floats from = integers(2 * s.rows * s.columns);
  Floats to(from.size()), expected(to);
  for (int i = 0, size = s.rows * s.columns; i < 2 * size; i++) {
    expected[i / size * size + i % s.columns * s.rows + i % size / s.columns] = from[i];
  }
  wb_transpose(from.data(), to.data(), 2, s.rows, s.columns, kThreads);
  require(to == expected, "the transposition", s);
}

// Every 16-bit number, times 1, 1.5 and a little over 1, against rounding done in doubles.
void check_rounding(int type) {
  const int digits = type == WB_FP16 ? 10 : 7, bias = type == WB_FP16 ? 15 : 127, count = 1 << 16;
  const auto value = [&](int bits) {
    const int exponent = (bits & 0x7fff) >> digits, fraction = bits & ((1 << digits) - 1);
    const double size = exponent > 2 * bias ? (fraction ? NAN : INFINITY)
                                            : std::ldexp(fraction + (exponent ? 1 << digits : 0),
                                                         std::max(exponent, 1) - bias - digits);
    return bits >> 15 ? -size : size;
  };
  std::vector<uint16_t> x(count), y(3 * count);
  std::iota(x.begin(), x.end(), 0);
  // bf16 dot products take a subnormal number for zero.
  const double least = type == WB_BF16 && wb_has_bf16_products() ? 0x1p-126 : 0;
  const Floats weight = {1, 1.5, 1 + 0x1p-7};
  std::vector<char> packed(wb_packed_bytes(3, 1));
  wb_pack(weight.data(), WB_FP32, 3, 1, 1, 1, type, packed.data(), kThreads);
  wb_product(x.data(), type, count, WB_TRANSPOSED, packed.data(), nullptr, y.data(), true,
             kThreads);
  for (int i = 0; i < 3 * count; i++) {
    const double given = value(i % count), found = value(y[i]);
    const double exact = std::fabs(given) < least ? 0 : given * weight[i / count];
    double rounded = exact;
    if (std::isfinite(exact) && exact != 0) {
      const double step = std::ldexp(1, std::max(std::ilogb(exact), 1 - bias) - digits);
      rounded = std::nearbyint(exact / step) * step;
      if (std::fabs(rounded) >= std::ldexp(1, bias + 1)) rounded *= INFINITY;
    }
    require(found == rounded || (std::isnan(found) && std::isnan(exact)), "rounding", {i, type, 0});
  }
}

// Over evenly spaced draws, the estimate's mean is the gradient.
void check_mvue(Size s) {
  constexpr int kDraws = 64;
  const Floats dy = integers(s.tokens * s.rows);
  Floats estimate(dy.size()), mean(dy.size());
  for (int draw = 0; draw < kDraws; draw++) {
    const Floats draws((s.tokens + 3) / 4 * s.rows, (draw + 0.5f) / kDraws);
    wb_mvue(dy.data(), draws.data(), estimate.data(), WB_FP32, s.tokens, s.rows, kThreads);
    std::vector<int> kept(draws.size());
    for (size_t i = 0; i < dy.size(); i++) {
      mean[i] += estimate[i] / kDraws;
      require((kept[i / s.rows / 4 * s.rows + i % s.rows] += estimate[i] != 0) <= 2, "2 of 4", s);
    }
  }
  for (size_t i = 0; i < dy.size(); i++)
    require(std::fabs(mean[i] - dy[i]) <= 8.0 / kDraws, "MVUE", s);
}

void check_top(int size) {
  Floats scores = integers(size);
  Mask among(size), mask(size), expected(size);
  std::vector<int> order;
  for (int i = 0; i < size; i++) {
    if (generator() % 2) scores[i] += 0x1p-20f * (generator() % 8);  // the low digit decides
    if ((among[i] = generator() % 3 > 0)) order.push_back(i);
  }
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  order.resize(generator() % (order.size() + 1));
  for (const int i : order) expected[i] = 1;
  const bool failed = wb_top(scores.data(), among.data(), size, order.size(), mask.data());
  require(!failed && mask == expected, "the rank", {0, 1, size});
}

void check_positions(int size) {
  Floats scores = integers(size);
  scores[generator() % size] = NAN;
  const bool by_magnitude = generator() % 2;
  std::vector<int64_t> without, above, expected;
  for (int i = 0; i < size; i++) {
    const bool excluded = i == size / 2 || generator() % 4 == 0;
    const bool high = !((by_magnitude ? std::abs(scores[i]) : scores[i]) <= 1);
    if (excluded) without.push_back(i);
    if (high) above.push_back(i);
    if (high && !excluded) expected.push_back(i);
  }
  std::vector<uint64_t> marks((size + 63) / 64);
  std::vector<int64_t> listed(wb_mark_above(scores.data(), size, 1, by_magnitude, without.data(),
                                            without.size(), marks.data(), kThreads));
  wb_list_marks(marks.data(), marks.size(), listed.data());
  require(listed == expected, "the scores above a bound", {0, 1, size});

  std::vector<int32_t> places(above.size());
  Mask found(above.size());
  wb_find(above.data(), above.size(), without.data(), without.size(), places.data(), found.data(),
          kThreads);
  for (size_t i = 0; i < above.size(); i++) {
    const bool there = std::binary_search(without.begin(), without.end(), above[i]);
    require(found[i] == there && (without.at(places[i]) == above[i]) == there,
            "the positions that two lists share", {0, 1, size});
  }
}

int up_to(int most) { return 1 + generator() % most; }

// One weight in `every` is stored, or with 0 two in every four.
void check_compressed(Size s, int every) {
  const bool narrow = s.columns <= 65536;
  std::vector<int32_t> offsets{0}, wide;
  Floats values;
  bool four[4] = {true, true};
  for (int i = 0; i < s.rows * s.columns; i++) {
    if (i % 4 == 0) std::shuffle(four, four + 4, generator);
    if (every ? generator() % every == 0 : four[i % 4]) {
      values.push_back(integers(1)[0]), wide.push_back(i % s.columns);
    }
    if ((i + 1) % s.columns == 0) offsets.push_back(values.size());
  }
  const Halves halves(wide.begin(), wide.end());
  const void* indices = narrow ? static_cast<const void*>(halves.data()) : wide.data();
  const Floats x = integers(s.tokens * s.columns), dy = integers(s.tokens * s.rows);
  const Floats bias = integers(s.rows);
  Floats y(dy.size()), dx(x.size()), gradient(values.size() + 3), dbias(s.rows);  // 3 are spare
  for (int t = 0; t < s.tokens; t++) {
    for (int r = 0; r < s.rows; r++) {
      y[t * s.rows + r] = bias[r];
      dbias[r] += dy[t * s.rows + r];
      for (int at = offsets[r]; at < offsets[r + 1]; at++) {
        y[t * s.rows + r] += values[at] * x[t * s.columns + wide[at]];
        dx[t * s.columns + wide[at]] += values[at] * dy[t * s.rows + r];
        gradient[at] += dy[t * s.rows + r] * x[t * s.columns + wide[at]];
      }
    }
  }
  Floats found(y.size()), first(s.rows);
  wb_compressed_product(x.data(), WB_FP32, s.tokens, s.rows, s.columns, offsets.data(), indices,
                        values.data(), bias.data(), found.data(), kThreads);
  std::vector<uint32_t> quarters(wb_compressed_quarters_words(s.rows, s.columns));
  const bool fits =
      wb_compressed_quarters(s.rows, s.columns, offsets.data(), indices, quarters.data());
  require(fits || every, "2:4 is recognised", s);
  wb_compressed_vector_product(x.data(), WB_FP32, s.rows, s.columns, offsets.data(), indices,
                               values.data(), fits ? quarters.data() : nullptr, bias.data(),
                               first.data(), kThreads);
  require(found == y && std::equal(first.begin(), first.end(), y.begin()), "compressed product", s);

  std::vector<int32_t> starts(s.columns + 1), places(values.size());
  std::vector<uint8_t> rows(values.size() * (s.rows <= 65536 ? 2 : 4));
  wb_compressed_transpose(s.rows, s.columns, offsets.data(), indices, starts.data(), rows.data(),
                          places.data());
  for (const int wanted : {1, 2, 3}) {
    const bool of_input = wanted & 1, of_values = wanted & 2;
    Floats own_dx(dx.size(), 9), own_gradient(gradient.size(), 9), own_dbias(s.rows, 9);
    wb_compressed_gradients(dy.data(), x.data(), WB_FP32, s.tokens, s.rows, s.columns,
                            of_input ? starts.data() : offsets.data(),
                            of_input ? rows.data() : indices, places.data(), values.data(),
                            gradient.size(), of_input ? own_dx.data() : nullptr,
                            of_values ? own_gradient.data() : nullptr, own_dbias.data(), kThreads);
    require(!of_input || own_dx == dx, "compressed input gradient", s);
    require(!of_values || own_gradient == gradient, "compressed gradient", s);
    require(own_dbias == dbias, "compressed bias gradient", s);
  }
}

}  // namespace

int main() {
  std::vector<Size> sizes = {{1, 1, 1}, {96, 64, 256}, {97, 1541, 3}, {5, 3, 1030}};
  for (int i = 0; i < 12; i++) sizes.push_back({up_to(110), up_to(150), up_to(300)});
  for (const Size s : sizes) {
    for (int rule = 0; rule < 4; rule++) check_rule(s, rule & 1, rule & 2);
    check_product(integers(s.rows * s.columns), s, s.columns, 1);
    Floats sparse = integers(s.rows * s.columns);
    for (float& value : sparse) value *= generator() % 8 == 0;
    for (const int tile : {0, 1, 2, -1}) {
      wb_force_tile(tile);
      check_product(sparse, s, s.columns, 1);
      check_product(sparse, {s.tokens, s.columns, s.rows}, 1, s.columns);
      if (tile == 1) check_compressed(s, 2);
    }
    for (const int every : {1, 2, 4, 30}) check_compressed(s, every);
    check_transpose(s);
    check_top(s.rows * s.columns);
    check_positions(s.rows * s.columns);
    check_census(s, s.tokens % 2 ? 4 : 7);
  }
  for (const Size s : {Size{1, 1, 1}, {401, 37, 70}, {33, 790, 19}, {130, 9, 850}}) {
    for (const int every : {0, 1, 2, 20}) check_gradient(s, every);
  }
  for (const int every : {1, 2, 10}) check_bf16_convolution(every);
  for (const Size s : {Size{2, 2, 66000}, {2, 66000, 2}, {140, 70, 70}}) check_compressed(s, 9);
  check_compressed({500, 70, 70}, 2);  // each thread takes several panels of its own
  for (const Size s : {Size{40, 9, 30000}, {40, 30000, 9}, {130, 530, 3300}}) {
    check_compressed(s, 40);  // in blocks for L2
  }
  for (const int columns : {4, 36, 512, 1100, 66000}) check_compressed({1, 3, columns}, 0);
  check_positions(200'000);
  check_rounding(WB_FP16);
  check_rounding(WB_BF16);
  check_mvue({23, 37, 1});
  check_census({1, 2, 4100}, 4);
  check_best({1, 7, 139}, 2, 4);
  check_best({1, 20, 22}, 2, 3);
  std::printf("%s%s agrees\n", wb_instruction_set(), wb_has_bf16_products() ? " with bf16" : "");
}
