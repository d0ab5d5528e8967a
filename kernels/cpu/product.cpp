// The constants here were tuned on Ice Lake, at 2,048 tokens and 0.25 to 2.4 million weights.
#include "product.h"

namespace wb {
namespace {

constexpr int kTasksPerThread = 4;  // so that a thread that falls behind is not waited for
constexpr int kLeastBandRows = 64;  // below this, filling the tile again costs more than that

}  // namespace

Plan::Plan(const Packed& packed, int64_t tokens, int threads)
    : tokens_(tokens), rows_(packed.rows) {
  const bool lists = packed.format == Format::kLists;
  panel_width_ = lists ? kListTokens : kPanelTokens;
  panels_ = ceil_div(tokens, panel_width_);
  const int64_t to_share = threads > 1 ? ceil_div(kTasksPerThread * threads, panels_) : 1;
  const int64_t bands = std::max(ceil_div(rows_, lists ? kListBandRows : kBandRows),
                                 std::min(to_share, rows_ / kLeastBandRows));
  const int unit = lists ? kChunkRows : kLineBytes / sizeof(Bf16);  // whole lines of y
  band_rows_ = ceil_div(ceil_div(rows_, bands), unit) * unit;
  bands_ = ceil_div(rows_, band_rows_);
}

Span Plan::tokens(int64_t task) const {
  if (task >= size()) return {};
  const int64_t panel = task / bands_, first = part_start(panel, panels_, tokens_, kLanes);
  return {first, static_cast<int>(part_start(panel + 1, panels_, tokens_, kLanes) - first)};
}

Span Plan::rows(int64_t task) const {
  const int64_t first = task % bands_ * band_rows_;
  return {first, extent(first, band_rows_, rows_)};
}

void multiply_task(const Packed& packed, Span rows, int tokens, const float* bias, Reader& reader,
                   Writer& writer, Scratch& scratch) {
  const bool lists = packed.format == Format::kLists;
  const int cells = cells_for(lists ? kListTokens : kPanelTokens, packed.paired);
  std::fill_n(scratch.tile + packed.block_columns * cells, cells, 0.0f);
  Sweep sweep{0, rows, tokens, scratch.tile, scratch.sums, bias ? bias + rows.first : nullptr};
  for (const int64_t blocks = packed.blocks(); sweep.block < blocks; sweep.block++) {
    sweep.upcoming = reader.fill(packed.columns_of(sweep.block), scratch.tile);
    sweep.writer = sweep.block + 1 == blocks ? &writer : nullptr;
    (lists ? multiply_lists : multiply_strips)(packed, sweep);
  }
  writer.finish();
}

}  // namespace wb
