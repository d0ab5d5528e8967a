#include "gradient.h"

#include <numeric>
#include <optional>

#include "tuning.h"

namespace wb {
namespace {

// The dense loop holds this many rows by two vectors of columns in registers.
constexpr int kDenseRows = kLanes == 8 || kPanelVectors == 2 ? 6 : 12;
constexpr int kDenseColumns = 2 * kLanes;
static_assert(kListColumns % kDenseColumns == 0);
static_assert(2 * kListColumns <= kWideColumns);  // its tile is transposed into the room beside it

constexpr int kBandCells = kListBandRows * kListTokens;
static_assert(kBandCells / kOffsetCells <= UINT16_MAX);  // a group's rows
constexpr int kColumnUnit = 16, kRowUnit = 16;           // where blocks and bands may start
constexpr double kLeastLongCost = 0.25;  // of a mask's lists, for a long panel. Measured on Skylake
constexpr int64_t kTimedTokens = 2048, kTimedWeights = 1 << 18;

// slopes: [row][cell]; inputs: [cell][column]. Adds `rows` by `columns` sums at `corner`.
template <bool Paired>
WB_INLINE void add_dense_tile(const float* slopes, const float* inputs, int cells, int rows,
                              int columns, float* corner, int64_t stride) {
  Floats sums[kDenseRows][2] = {};
  WB_UNROLL
  for (int r = 0; r < kDenseRows; r++) prefetch_to_l2<2>(corner + r * stride);
#pragma GCC unroll 4
  for (int t = 0; t < cells; t++) {
    const Floats left = load(inputs + t * kListColumns);
    const Floats right = load(inputs + t * kListColumns + kLanes);
    WB_UNROLL
    for (int r = 0; r < kDenseRows; r++) {
      const Floats slope = splat_cell(slopes + r * kListTokens + t);
      sums[r][0] = multiply_add<Paired>(sums[r][0], slope, left);
      sums[r][1] = multiply_add<Paired>(sums[r][1], slope, right);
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

template <bool Paired>
void add_dense(const Sweep& s, int columns, float* staged, float* corner, int64_t stride) {
  const int cells = Paired ? cells_for(s.tokens, true) : s.tokens;
  transpose(s.tile, kListTokens, staged, kListColumns, columns, cells);
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(ceil_div(s.rows.size, kDenseRows));
  for (int row = 0; row < s.rows.size; row += kDenseRows) {
    upcoming.prefetch(share);
    for (int column = 0; column < columns; column += kDenseColumns) {
      add_dense_tile<Paired>(
          s.sums + row * kListTokens, staged + column, cells, extent(row, kDenseRows, s.rows.size),
          extent(column, kDenseColumns, columns), corner + row * stride + column, stride);
    }
  }
}

template <bool Paired>
void add_rows(const float* slopes, int cells, std::vector<Floats>& totals) {
  Floats ones = (Floats)(Words{} + (Paired ? 0x3f803f80 : 0x3f800000));
  keep_in_register(ones);  // on ARM, g++ 12 would make a constant of bf16 ones in fp16
  for (Floats& total : totals) {
    Floats sum = {};
    for (int i = 0; i < cells; i += kLanes) sum = multiply_add<Paired>(sum, load(slopes + i), ones);
    total += sum, slopes += cells;
  }
}

}  // namespace

int WeightGradient::tuned(const GradientJob& job, bool paired, int threads,
                          const Compute& compute) {
  if (!job.mask) {
    const SampledTile whole{0, 0, kListColumns * kListTokens * sizeof(float)};
    return compute(WeightGradient(job, paired, kListVectors, whole, threads));
  }
  // The panel's length decides the order of the sums, so it is never left to a timing.
  const Costs cost = costs(job.mask, job.rows, job.columns);
  const int vectors = cost.lists >= kLeastLongCost ? kLongVectors : kListVectors;
  const auto run = [&](const GradientJob& own, int tile) {
    return compute(WeightGradient(own, paired, vectors, kSampledTiles[tile], threads));
  };
  GradientJob part = job;
  part.tokens = std::min(job.tokens, kTimedTokens);
  part.rows = std::min(job.rows, std::max<int64_t>(kTimedWeights / job.columns, 256));
  const Kind kind{paired ? kTunedSampledPairs : kTunedSampled, size_class(cost.lists * cost.lists),
                  cost.cheaper() == Format::kLists, size_class(part.tokens),
                  size_class(std::min<int64_t>(job.columns, 512))};
  const int usual = usual_sampled_tile(cost.cheaper());
  const bool timed = part.tokens * part.rows * part.columns >= kLeastTimed;
  return run(job, fastest_tile(kind, std::size(kSampledTiles), usual, timed,
                               [&](int tile) { run(part, tile); }));
}

WeightGradient::WeightGradient(const GradientJob& job, bool paired, int vectors, SampledTile tile,
                               int threads)
    : job_(job), paired_(paired), cells_(vectors * kLanes), tile_(tile) {
  // Each band fills the tiles again, and each part the rows of dy, so there are as few as can be.
  const int64_t blocks = ceil_div(job.columns, kListColumns);
  bands_ = std::max(ceil_div(job.rows, kBandCells / cells_ / kRowUnit * kRowUnit),
                    std::min(ceil_div(threads, blocks), ceil_div(job.rows, kChunkRows)));
  parts_ = std::min(blocks, threads / std::gcd(bands_, int64_t{threads}));
}

void WeightGradient::run(int64_t task, Reader& slopes, Reader& inputs, Scratch& scratch) const {
  const int64_t band = task / parts_, part = task % parts_, stride = job_.columns;
  const int64_t top = part_start(band, bands_, job_.rows, kRowUnit);
  const Span rows{top, int(part_start(band + 1, bands_, job_.rows, kRowUnit) - top)};
  const int block_columns = tile_.bytes / sizeof(float) / cells_ / kColumnUnit * kColumnUnit;
  const Region region{rows,
                      part_start(part, parts_, stride, kWordBits),
                      part_start(part + 1, parts_, stride, kWordBits),
                      stride,
                      std::min(block_columns, kWideColumns),
                      cells_,
                      job_.mask ? job_.mask + top * stride : nullptr,
                      job_.gradient + top * stride};
  const int width = panel_width();
  const auto panel = [&](int64_t first) { return Span{first, extent(first, width, job_.tokens)}; };
  std::vector<Floats> totals(job_.row_sums && part == 0 ? rows.size : 0);
  std::optional<Samples> samples;
  if (job_.mask) samples.emplace(region, tile_);
  for (int row = 0; !samples && row < rows.size; row++) region.clear(row);

  for (int64_t token = 0; token < job_.tokens; token += width) {
    Sweep sweep{0, rows, panel(token).size, scratch.tile, scratch.sums};
    if (sweep.tokens < width) {  // the lanes past the end must add nothing
      std::fill_n(scratch.tile, region.columns(0).size * cells_, 0.0f);
      std::fill_n(scratch.sums, rows.size * cells_, 0.0f);
    }
    slopes.move_to(panel(token), panel(token + width));
    inputs.move_to(panel(token), panel(token + width));
    slopes.fill(rows, scratch.sums);
    with_pairing(paired_, [&](auto paired) { add_rows<paired>(scratch.sums, cells_, totals); });
    for (; sweep.block < region.blocks(); sweep.block++) {
      const Span columns = region.columns(sweep.block);
      sweep.upcoming = inputs.fill(columns, scratch.tile);
      if (samples) {
        samples->add(sweep, paired_);
        continue;
      }
      with_pairing(paired_, [&](auto paired) {
        add_dense<paired>(sweep, columns.size, scratch.tile + kListColumns * kListTokens,
                          region.gradient + columns.first, stride);
      });
    }
  }
  for (size_t r = 0; r < totals.size(); r++) {
    job_.row_sums[top + r] = 0;
    for (int lane = 0; lane < kLanes; lane++) job_.row_sums[top + r] += totals[r][lane];
  }
  if (samples) samples->scatter();
}

}  // namespace wb
