#include "gradient.h"

#include <numeric>

namespace wb {
namespace {

// The dense loop holds this many rows by two vectors of columns in registers.
constexpr int kDenseRows = kLanes == 8 || kPanelVectors == 2 ? 6 : 12;
constexpr int kDenseColumns = 2 * kLanes;
static_assert(kListColumns % kDenseColumns == 0);

// Dot products leave their lanes here, to be summed kLanes at a time and not one by one.
class Dots {
 public:
  static constexpr int kRoom = 128;

  explicit Dots(float* values) : values_(values) {}

  // Makes room for `count` more, at most kListColumns.
  WB_INLINE Floats* take(int count) {
    if (size_ > kRoom - kLanes) add_whole_vectors();
    size_ += count;
    return lanes_ + size_ - count;
  }

  void finish() {
    add_whole_vectors();
    std::fill(lanes_ + size_, lanes_ + kLanes, Floats{});
    const Floats rest = lane_sums(lanes_);
    for (int i = 0; i < size_; i++) values_[i] += rest[i];
  }

 private:
  void add_whole_vectors() {
    int done = 0;
    for (; done + kLanes <= size_; done += kLanes, values_ += kLanes) {
      Floats v[kLanes];
      WB_UNROLL
      for (int i = 0; i < kLanes; i++) v[i] = lanes_[done + i];
      store(values_, load(values_) + lane_sums(v));
    }
    size_ -= done;
    for (int i = 0; i < size_; i++) lanes_[i] = lanes_[done + i];
  }

  float* values_;
  int size_ = 0;
  Floats lanes_[kRoom + kListColumns];
};

// One row of dy stays in registers, and meets each of its kept columns.
template <int V>
WB_INLINE void dot_run(const float* slopes, const float* tile, const uint16_t* offsets, int count,
                       Floats* dots) {
  constexpr int kChains = std::min(V, 3);
  Floats row[V];
  WB_UNROLL
  for (int v = 0; v < V; v++) row[v] = load(slopes + v * kLanes);
#pragma GCC unroll 1
  for (int i = 0; i < count; i++) {
    const float* column = column_at(tile, offsets[i]);
    Floats sums[kChains];
    WB_UNROLL
    for (int v = 0; v < V; v++) {
      const Floats x = load(column + v * kLanes);
      sums[v % kChains] = v < kChains ? row[v] * x : sums[v % kChains] + row[v] * x;
    }
    WB_UNROLL
    for (int c = 1; c < kChains; c++) sums[0] += sums[c];
    dots[i] = sums[0];
  }
}

template <int V>
void add_sampled(const Lists& lists, const Sweep& s) {
  for (int top = 0; top < s.rows.size; top += kChunkRows) {
    const Chunk& chunk = lists.chunks[lists.chunk_index(s.rows.first + top, s.block)];
    const uint16_t* offsets = lists.offsets + chunk.first;
    Dots dots(lists.values + chunk.first);
    for (int i = 0, rows = extent(top, kChunkRows, s.rows.size); i < rows; i++) {
      const Run run = chunk.runs[i];
      s.upcoming.prefetch(top + i);
      if (!run.count) continue;
      Floats* const to = dots.take(run.count);
      dot_run<V>(s.sums + (top + run.row) * kListTokens, s.tile, offsets, run.count, to);
      offsets += run.count;
    }
    dots.finish();
  }
}

void scatter(const Lists& lists, Span rows, int64_t block, float* corner, int64_t stride) {
  for (int top = 0; top < rows.size; top += kChunkRows) {
    const Chunk& chunk = lists.chunks[lists.chunk_index(rows.first + top, block)];
    int64_t entry = chunk.first;
    for (int i = 0; i < extent(top, kChunkRows, rows.size); i++) {
      float* row = corner + (top + chunk.runs[i].row) * stride;
      for (const int64_t end = entry + chunk.runs[i].count; entry < end; entry++) {
        row[lists.offsets[entry] / kListColumnBytes] = lists.values[entry];
      }
    }
  }
}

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
  for (int row = 0; row < s.rows.size; row += kDenseRows) {
    for (int r = 0; r < kDenseRows; r++) s.upcoming.prefetch(row + r);
    for (int column = 0; column < columns; column += kDenseColumns) {
      add_dense_tile(s.sums + row * kListTokens, staged + column, s.tokens,
                     extent(row, kDenseRows, s.rows.size), extent(column, kDenseColumns, columns),
                     corner + row * stride + column, stride);
    }
  }
}

}  // namespace

WeightGradient::WeightGradient(int64_t tokens, int64_t rows, int64_t columns, const uint8_t* mask,
                               float* gradient, int threads)
    : tokens_(tokens),
      shape_{rows, columns, Format::kLists, kListColumns},
      mask_(mask),
      gradient_(gradient),
      threads_(threads) {
  // Each band fills the tiles again, and each part the rows of dy, so there are as few as can be.
  const int64_t blocks = shape_.blocks();
  bands_ = std::max(ceil_div(rows, kListBandRows),
                    std::min(ceil_div(threads, blocks), ceil_div(rows, kChunkRows)));
  parts_ = std::min(blocks, threads / std::gcd(bands_, int64_t{threads}));
  if (mask) lists_.reset(new (std::nothrow) char[packed_bytes(rows, columns, 1)]);
  if (lists_) pack_lists(mask, *new (lists_.get()) Packed(shape_), threads);
}

void WeightGradient::run(int64_t task, Reader& slopes, Reader& inputs, Scratch& scratch) const {
  const int64_t band = task / parts_, part = task % parts_, stride = shape_.columns;
  const int64_t top = part_start(band, bands_, shape_.rows, kChunkRows);
  const Span rows{top, int(part_start(band + 1, bands_, shape_.rows, kChunkRows) - top)};
  const int64_t left = part_start(part, parts_, stride, kListColumns);
  const int64_t right = part_start(part + 1, parts_, stride, kListColumns);
  const int64_t first_block = left / kListColumns, end_block = ceil_div(right, kListColumns);
  float* const corner = gradient_ + top * stride;
  const auto clear = [&] {
    for (int r = 0; r < rows.size; r++) std::fill_n(corner + r * stride + left, right - left, 0.0f);
  };
  const auto lists = [&] { return Lists(*reinterpret_cast<const Packed*>(lists_.get())); };
  const auto panel = [&](int64_t first) {
    return Span{first, extent(first, kListTokens, tokens_)};
  };

  if (!mask_) clear();
  for (int64_t token = 0; token < tokens_; token += kListTokens) {
    Sweep sweep{first_block, rows, panel(token).size, scratch.tile, scratch.sums};
    if (sweep.tokens < kListTokens) {  // the lanes past the end must add nothing
      std::fill_n(scratch.tile, kListColumns * kListTokens, 0.0f);
      std::fill_n(scratch.sums, rows.size * kListTokens, 0.0f);
    }
    slopes.move_to(panel(token), panel(token + kListTokens));
    inputs.move_to(panel(token), panel(token + kListTokens));
    slopes.fill(rows, scratch.sums);
    for (; sweep.block < end_block; sweep.block++) {
      const Span columns = shape_.columns_of(sweep.block);
      sweep.upcoming = inputs.fill(columns, scratch.tile);
      if (mask_) {
        with_vectors_for(sweep.tokens, [&](auto v) { add_sampled<v.value>(lists(), sweep); });
      } else {
        add_dense(sweep, columns.size, scratch.staged, corner + columns.first, stride);
      }
    }
  }
  if (!mask_) return;
  clear();
  for (int64_t block = first_block; block < end_block; block++) {
    scatter(lists(), rows, block, corner + block * kListColumns, stride);
  }
}

}  // namespace wb
