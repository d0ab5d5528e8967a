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

// From a sample. A strip spends two multiply-adds on a column with one or two non-zeros.
Format faster_format(const Weight& weight) {
  const int64_t strips = ceil_div(weight.rows, kStripRows);
  const int64_t samples = std::min<int64_t>(kSampleStrips, strips);
  const int64_t width = std::min<int64_t>(kSampleColumns, weight.columns);
  int64_t non_zeros = 0, spent = 0;
  for (int64_t sample = 0; sample < samples; sample++) {
    const int64_t row = sample * strips / samples * kStripRows;
    const int64_t first = sample * (weight.columns - width) / samples;
    for (int64_t column = first; column < first + width; column++) {
      int count = 0;
      for (int r = 0; r < extent(row, kStripRows, weight.rows); r++) {
        count += *weight.at(row + r, column) != 0;
      }
      non_zeros += count, spent += count + count % 2;
    }
  }
  return spent < kListCost * non_zeros ? Format::kStrips : Format::kLists;
}

// Columns pair up best in a block of whole 4x4 tiles, and a tile spans four channels.
int strip_block_columns(int64_t taps) {
  const int whole = kBlockColumns / (4 * taps) * (4 * taps);
  return 4 * whole >= 3 * kBlockColumns ? whole : kBlockColumns;
}

}  // namespace

int64_t packed_bytes(int64_t rows, int64_t columns, int64_t taps) {
  const StripLayout strips({rows, columns, Format::kStrips, strip_block_columns(taps)});
  const int64_t body = std::max(strips.bytes(), ListLayout(rows, columns).bytes());
  return kLineBytes + ceil_div(body, kLineBytes) * kLineBytes;
}

void pack(const Weight& weight, int64_t taps, void* buffer, int threads) {
  auto& packed = *static_cast<Packed*>(buffer);
  if (faster_format(weight) == Format::kStrips) {
    packed = {weight.rows, weight.columns, Format::kStrips, strip_block_columns(taps)};
    pack_strips(weight, packed, threads);
  } else {
    packed = {weight.rows, weight.columns, Format::kLists, kListColumns};
    pack_lists(weight, packed, threads);
  }
}

}  // namespace wb

int64_t wb_packed_bytes(int64_t rows, int64_t columns) {
  return wb::packed_bytes(rows, columns, 1);
}

void wb_pack(const float* weight, int64_t rows, int64_t columns, int64_t row_stride,
             int64_t column_stride, void* packed, int threads) {
  wb::pack({weight, rows, columns, row_stride, column_stride}, 1, packed, threads);
}
