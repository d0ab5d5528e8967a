// Chooses a weight's format. The mask is read from the values on every call, so there is no cached
// structure that could go stale.
#include "api.h"
#include "product.h"
#include "tuning.h"

namespace wb {
namespace {

// What a non-zero costs in a list, in multiply-adds of a strip. Measured on Zen 3.
constexpr double kListCost = 1.4;
// Untimed, a block is narrow if its lists would cost this much each. Measured on Skylake.
constexpr double kLeastNarrowCost = 8;
// Of the blocks of lists, from the narrowest.
constexpr int kWidths[] = {kListColumns, 2 * kListColumns, kWideColumns};
// Paired, the narrow width is for lists that cost at least this much. Measured on Zen 4.
constexpr int kPairedWidths[] = {96, kWideColumns};
constexpr double kLeastPairedNarrowCost = 0.22;
constexpr int kSampleStrips = 8, kSampleColumns = 256;

// read(rows, columns, stage) writes a piece of the sample. A strip spends two multiply-adds on a
// column with one or two non-zeros.
template <class Read>
Costs sample_costs(int64_t rows, int64_t columns, Read read) {
  const int64_t strips = ceil_div(rows, kStripRows),
                samples = std::min<int64_t>(kSampleStrips, strips);
  const int width = std::min<int64_t>(kSampleColumns, columns);
  int non_zeros = 0, spent = 0;
  for (int64_t sample = 0; sample < samples; sample++) {
    const int64_t row = sample * strips / samples * kStripRows;
    float stage[kStripRows * kSampleColumns] = {};
    read(Span{row, extent(row, kStripRows, rows)},
         Span{sample * (columns - width) / samples, width}, stage);
    for (int c = 0; c < kSampleColumns; c++) {
      int count = 0;
      for (int r = 0; r < kStripRows; r++) count += stage[r * kSampleColumns + c] != 0;
      non_zeros += count, spent += count + count % 2;
    }
  }
  const double size = samples * kStripRows * width;
  return {spent / size, kListCost * non_zeros / size};
}

// Columns pair up best in a block of whole 4x4 tiles, and a tile spans four channels.
Packed as_strips(int64_t rows, int64_t columns, int64_t taps, bool paired, double cost) {
  const int most = most_block_columns(paired), whole = most / (4 * taps) * (4 * taps);
  return {rows, columns, Format::kStrips, 4 * whole >= 3 * most ? whole : most, paired, cost};
}

// Stand-ins for x and y, since a weight is packed before either is known.
struct Blank : Reader, Writer {
  void move_to(Span, Span) override {}
  Upcoming fill(Span columns, float* tile) override {
    std::fill_n(tile, columns.size * kListTokens, 1.0f);
    return {};
  }
  void advance(int) override {}
  void finish() override {}
};

// The width of the blocks, by timing a corner of the weight, which is packed into `packed`.
int list_block_columns(const Weight& weight, double cost, Packed& packed) {
  constexpr int kPanels = 4;
  // A block's edges decide which non-zeros are paired, and that may change how a sum is rounded.
  if (is_paired(weight.product_type)) return kPairedWidths[cost < kLeastPairedNarrowCost];
  const int usual = cost * kListColumns < kLeastNarrowCost;
  Weight corner = weight;
  corner.rows = std::min<int64_t>(weight.rows, kListBandRows);
  corner.columns = std::min<int64_t>(weight.columns, 2 * kWideColumns);
  const auto run = [&](int tile) {
    packed = {corner.rows, corner.columns, Format::kLists, kWidths[tile], false, cost};
    pack_lists(corner, packed, 1);
    Blank blank;
    run_tasks<Scratch>(kPanels, 1, [&](int64_t, Scratch& scratch) {
      multiply_task(packed, {0, int(corner.rows)}, kListTokens, nullptr, blank, blank, scratch);
    });
  };
  const Kind kind{kTunedWidth, size_class(cost * cost), size_class(corner.rows),
                  size_class(corner.columns)};
  const bool timed = corner.rows * corner.columns * kPanels * kListTokens >= kLeastTimed;
  return kWidths[fastest_tile(kind, std::size(kWidths), usual, timed, run)];
}

}  // namespace

void Weight::copy(Span rows, Span columns, float* stage, int64_t stride) const {
  with_type(type, [&](auto number) {
    const auto* first = reinterpret_cast<const decltype(number)*>(at(rows.first, columns.first));
    if (column_stride != 1)
      return transpose(first, column_stride, stage, stride, columns.size, rows.size);
    for (int r = 0; r < rows.size; r++)
      convert(first + r * row_stride, columns.size, stage + r * stride);
  });
}

Costs costs(const Weight& weight) {
  return sample_costs(weight.rows, weight.columns, [&](Span rows, Span columns, float* stage) {
    weight.copy(rows, columns, stage, kSampleColumns);
  });
}

Costs costs(const uint8_t* mask, int64_t rows, int64_t stride) {
  return sample_costs(rows, stride, [&](Span own, Span columns, float* stage) {
    for (int r = 0; r < own.size; r++) {
      std::copy_n(mask + (own.first + r) * stride + columns.first, columns.size,
                  stage + r * kSampleColumns);
    }
  });
}

int64_t packed_bytes(int64_t rows, int64_t columns, int64_t taps) {
  const int narrowest = std::min(kWidths[0], kPairedWidths[0]);
  int64_t body = ListLayout({rows, columns, Format::kLists, narrowest}).bytes();
  for (const bool paired : {false, kHasPairs}) {
    body = std::max(body, StripLayout(as_strips(rows, columns, taps, paired, 0)).bytes());
  }
  return kLineBytes + ceil_div(body, kLineBytes) * kLineBytes;
}

void pack(const Weight& weight, int64_t taps, void* buffer, int threads) {
  auto& packed = *static_cast<Packed*>(buffer);
  const Costs cost = costs(weight);
  const bool paired = is_paired(weight.product_type);
  if (cost.cheaper() == Format::kStrips) {
    packed = as_strips(weight.rows, weight.columns, taps, paired, cost.strips);
    pack_strips(weight, packed, threads);
  } else {
    const int block_columns = list_block_columns(weight, cost.lists, packed);
    packed = {weight.rows, weight.columns, Format::kLists, block_columns, paired, cost.lists};
    pack_lists(weight, packed, threads);
  }
}

}  // namespace wb

int64_t wb_packed_bytes(int64_t rows, int64_t columns) {
  return wb::packed_bytes(rows, columns, 1);
}

int wb_pack(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
            int64_t column_stride, int product_type, void* packed, int threads) {
  return wb::unless_out_of_memory([&] {
    wb::pack({weight, type, rows, columns, row_stride, column_stride, product_type}, 1, packed,
             threads);
    return 0;
  });
}

double wb_cost(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
               int64_t column_stride) {
  const wb::Costs costs = wb::costs({weight, type, rows, columns, row_stride, column_stride});
  return std::min(costs.strips, costs.lists);
}
