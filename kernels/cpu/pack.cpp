// Chooses a weight's format. The mask is read from the values on every call, so there is no cached
// structure that could go stale.
#include "api.h"
#include "lists.h"
#include "strips.h"

namespace wb {
namespace {

// What a non-zero costs in a list, in multiply-adds of a strip. Measured on Zen 3.
constexpr double kListCost = 1.4;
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
int strip_block_columns(int64_t taps) {
  const int whole = kBlockColumns / (4 * taps) * (4 * taps);
  return 4 * whole >= 3 * kBlockColumns ? whole : kBlockColumns;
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
  const StripLayout strips({rows, columns, Format::kStrips, strip_block_columns(taps)});
  const int64_t body = std::max(strips.bytes(), ListLayout(rows, columns).bytes());
  return kLineBytes + ceil_div(body, kLineBytes) * kLineBytes;
}

void pack(const Weight& weight, int64_t taps, void* buffer, int threads) {
  auto& packed = *static_cast<Packed*>(buffer);
  const Costs cost = costs(weight);
  if (cost.cheaper() == Format::kStrips) {
    packed = {weight.rows, weight.columns, Format::kStrips, strip_block_columns(taps), cost.strips};
    pack_strips(weight, packed, threads);
  } else {
    packed = {weight.rows, weight.columns, Format::kLists, kListColumns, cost.lists};
    pack_lists(weight, packed, threads);
  }
}

}  // namespace wb

int64_t wb_packed_bytes(int64_t rows, int64_t columns) {
  return wb::packed_bytes(rows, columns, 1);
}

void wb_pack(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
             int64_t column_stride, void* packed, int threads) {
  wb::pack({weight, type, rows, columns, row_stride, column_stride}, 1, packed, threads);
}

double wb_cost(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
               int64_t column_stride) {
  const wb::Costs costs = wb::costs({weight, type, rows, columns, row_stride, column_stride});
  return std::min(costs.strips, costs.lists);
}
