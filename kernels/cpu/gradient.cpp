#include "gradient.h"

#include <numeric>
#include <optional>

#include "sampled.h"

namespace wb {
namespace {

// The dense loop holds this many rows by two vectors of columns in registers.
constexpr int kDenseRows = kLanes == 8 || kPanelVectors == 2 ? 6 : 12;
constexpr int kDenseColumns = 2 * kLanes;
static_assert(kListColumns % kDenseColumns == 0);
static_assert(kListBandRows * kListColumnUnits <= UINT16_MAX);  // a Quad's rows

// slopes: [row][token]; inputs: [token][column]. Adds `rows` by `columns` sums at `corner`.
WB_INLINE void add_dense_tile(const float* slopes, const float* inputs, int tokens, int rows,
                              int columns, float* corner, int64_t stride) {
  Floats sums[kDenseRows][2] = {};
  WB_UNROLL
  for (int r = 0; r < kDenseRows; r++) prefetch_to_l2<2>(corner + r * stride);
#pragma GCC unroll 4
  for (int t = 0; t < tokens; t++) {
    const Floats left = load(inputs + t * kListColumns);
    const Floats right = load(inputs + t * kListColumns + kLanes);
    WB_UNROLL
    for (int r = 0; r < kDenseRows; r++) {
      const Floats slope = splat(slopes[r * kListTokens + t]);
      sums[r][0] += slope * left, sums[r][1] += slope * right;
    }
  }
  WB_UNROLL
  for (int r = 0; r < kDenseRows; r++) {
    if (r >= rows) break;
    float* row = corner + r * stride;
    if (columns == kDenseColumns) {
      store(row, load(row) + sums[r][0]);
      store(row + kLanes, load(row + kLanes) + sums[r][1]);
    } else {
      float ragged[kDenseColumns];
      store(ragged, sums[r][0]), store(ragged + kLanes, sums[r][1]);
      for (int c = 0; c < columns; c++) row[c] += ragged[c];
    }
  }
}

void add_dense(const Sweep& s, int columns, float* staged, float* corner, int64_t stride) {
  transpose(s.tile, kListTokens, staged, kListColumns, columns, s.tokens);
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(ceil_div(s.rows.size, kDenseRows));
  for (int row = 0; row < s.rows.size; row += kDenseRows) {
    upcoming.prefetch(share);
    for (int column = 0; column < columns; column += kDenseColumns) {
      add_dense_tile(s.sums + row * kListTokens, staged + column, s.tokens,
                     extent(row, kDenseRows, s.rows.size), extent(column, kDenseColumns, columns),
                     corner + row * stride + column, stride);
    }
  }
}

void add_rows(const float* slopes, std::vector<Floats>& totals) {
  for (Floats& total : totals) {
    Floats sum = load(slopes);
    WB_UNROLL
    for (int v = 1; v < kListVectors; v++) sum += load(slopes + v * kLanes);
    total += sum, slopes += kListTokens;
  }
}

}  // namespace

WeightGradient::WeightGradient(int64_t tokens, int64_t rows, int64_t columns, const uint8_t* mask,
                               float* gradient, float* row_sums, int threads)
    : tokens_(tokens),
      shape_{rows, columns, Format::kLists, kListColumns},
      mask_(mask),
      gradient_(gradient),
      row_sums_(row_sums),
      threads_(threads) {
  // Each band fills the tiles again, and each part the rows of dy, so there are as few as can be.
  const int64_t blocks = shape_.blocks();
  bands_ = std::max(ceil_div(rows, kListBandRows),
                    std::min(ceil_div(threads, blocks), ceil_div(rows, kChunkRows)));
  parts_ = std::min(blocks, threads / std::gcd(bands_, int64_t{threads}));
  in_lists_ = mask && costs(mask, rows, columns).cheaper() == Format::kLists;
  if (in_lists_) lists_.reset(new (std::nothrow) char[packed_bytes(rows, columns, 1)]);
  if (lists_) pack_lists(mask, *new (lists_.get()) Packed(shape_), threads);
}

void WeightGradient::run(int64_t task, Reader& slopes, Reader& inputs, Scratch& scratch) const {
  const int64_t band = task / parts_, part = task % parts_, stride = shape_.columns;
  const int64_t top = part_start(band, bands_, shape_.rows, kChunkRows);
  const Span rows{top, int(part_start(band + 1, bands_, shape_.rows, kChunkRows) - top)};
  const Region region{rows,
                      part_start(part, parts_, stride, kListColumns),
                      part_start(part + 1, parts_, stride, kListColumns),
                      stride,
                      mask_ ? mask_ + top * stride : nullptr,
                      gradient_ + top * stride};
  const auto panel = [&](int64_t first) {
    return Span{first, extent(first, kListTokens, tokens_)};
  };
  std::vector<Floats> totals(row_sums_ && part == 0 ? rows.size : 0);
  std::optional<Lists> lists;
  std::optional<Quads> quads;
  if (in_lists_) {
    lists.emplace(*reinterpret_cast<const Packed*>(lists_.get()));
  } else if (mask_) {
    quads.emplace(region);
  } else {
    region.clear();
  }

  for (int64_t token = 0; token < tokens_; token += kListTokens) {
    Sweep sweep{region.first_block(), rows, panel(token).size, scratch.tile, scratch.sums};
    if (sweep.tokens < kListTokens) {  // the lanes past the end must add nothing
      std::fill_n(scratch.tile, kListColumns * kListTokens, 0.0f);
      std::fill_n(scratch.sums, rows.size * kListTokens, 0.0f);
    }
    slopes.move_to(panel(token), panel(token + kListTokens));
    inputs.move_to(panel(token), panel(token + kListTokens));
    slopes.fill(rows, scratch.sums);
    add_rows(scratch.sums, totals);
    for (; sweep.block < region.end_block(); sweep.block++) {
      const Span columns = region.columns(sweep.block);
      sweep.upcoming = inputs.fill(columns, scratch.tile);
      if (lists) {
        add_to_lists(*lists, sweep);
      } else if (quads) {
        quads->add(sweep);
      } else {
        add_dense(sweep, columns.size, scratch.staged, region.gradient + columns.first, stride);
      }
    }
  }
  for (size_t r = 0; r < totals.size(); r++) {
    row_sums_[top + r] = 0;
    for (int lane = 0; lane < kLanes; lane++) row_sums_[top + r] += totals[r][lane];
  }
  if (lists) scatter_lists(*lists, region);
  if (quads) quads->scatter();
}

}  // namespace wb
