#include "sampled.h"

namespace wb {
namespace {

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
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(s.rows.size);
  for (int top = 0; top < s.rows.size; top += kChunkRows) {
    const Chunk& chunk = lists.chunks[lists.chunk_index(s.rows.first + top, s.block)];
    const uint16_t* offsets = lists.offsets + chunk.first;
    Dots dots(lists.values + chunk.first);
    for (int i = 0, rows = extent(top, kChunkRows, s.rows.size); i < rows; i++) {
      const Run run = chunk.runs[i];
      upcoming.prefetch(share);
      if (!run.count) continue;
      prefetch_row<V>(s.sums + (top + chunk.runs[(i + kRunsAhead) % kChunkRows].row) * kListTokens);
      Floats* const to = dots.take(run.count);
      dot_run<V>(s.sums + (top + run.row) * kListTokens, s.tile, offsets, run.count, to);
      offsets += run.count;
    }
    dots.finish();
  }
}

constexpr int kQuadColumns = 4, kQuadSums = 2 * kQuadColumns;
// The six pairs of a strip's rows. The first two also take the columns that keep three or four.
constexpr int kRowPairs4[6][2] = {{0, 1}, {2, 3}, {0, 2}, {1, 3}, {0, 3}, {1, 2}};

}  // namespace

void add_to_lists(const Lists& lists, const Sweep& sweep) {
  with_vectors_for(sweep.tokens, [&](auto v) { add_sampled<decltype(v)::value>(lists, sweep); });
}

void scatter_lists(const Lists& lists, const Region& region) {
  region.clear();
  for (int top = 0; top < region.rows.size; top += kChunkRows) {
    for (int64_t block = region.first_block(); block < region.end_block(); block++) {
      const Chunk& chunk = lists.chunks[lists.chunk_index(region.rows.first + top, block)];
      int64_t entry = chunk.first;
      for (int i = 0; i < extent(top, kChunkRows, region.rows.size); i++) {
        float* row =
            region.gradient + (top + chunk.runs[i].row) * region.stride + block * kListColumns;
        for (const int64_t end = entry + chunk.runs[i].count; entry < end; entry++) {
          row[lists.offsets[entry] / kListColumnUnits] = lists.values[entry];
        }
      }
    }
  }
}

Quads::Quads(const Region& region) : region_(region) {
  const int64_t strips =
      ceil_div(region.rows.size, 4) * (region.end_block() - region.first_block());
  quads_.reserve(strips * (2 * kListColumns / kQuadColumns + 6));
  for (int64_t block = region.first_block(); block < region.end_block(); block++) {
    starts_.push_back(quads_.size());
    for (int row = 0; row < region.rows.size; row += 4) pack_strip(row, region.columns(block));
  }
  starts_.push_back(quads_.size());
  sums_.resize(quads_.size() * kQuadSums);
}

void Quads::pack_strip(int first_row, Span columns) {
  const int height = extent(first_row, 4, region_.rows.size);
  uint32_t bits[4][kWords] = {};
  for (int r = 0; r < height; r++) {
    read_bits(region_.mask + (first_row + r) * region_.stride + columns.first, columns.size,
              bits[r]);
  }
  uint16_t lists[6][kListColumns + kWordBits], singles[4][kListColumns + kWordBits];
  int sizes[6] = {}, left[4] = {};
  for (int word = 0; word < kWords; word++) {
    const uint32_t a = bits[0][word], b = bits[1][word], c = bits[2][word], d = bits[3][word];
    const uint32_t crowded = (a & b & (c | d)) | (c & d & (a | b)),
                   alone = (a ^ b ^ c ^ d) & ~crowded;
    WB_UNROLL
    for (int p = 0; p < 6; p++) {
      const uint32_t both = bits[kRowPairs4[p][0]][word] & bits[kRowPairs4[p][1]][word];
      const uint32_t own = p < 2 ? both | crowded : both & ~crowded;
      sizes[p] = append_bits(lists[p], sizes[p], own, word * kWordBits);
    }
    for (int r = 0; alone && r < 4; r++) {
      left[r] = append_bits(singles[r], left[r], alone & bits[r][word], word * kWordBits);
    }
  }
  // A column with one entry fills a spare place if there is one, and else joins the first pairs.
  for (int p = 6; p--;) {
    for (const int r : kRowPairs4[p]) {
      while (left[r] && (p < 2 || sizes[p] % kQuadColumns))
        lists[p][sizes[p]++] = singles[r][--left[r]];
    }
    store(lists[p] + sizes[p], uint64_t{0});
    for (int i = 0; i < sizes[p]; i += kQuadColumns) {
      Quad& quad = quads_.emplace_back();
      for (int side = 0; side < 2; side++) {
        quad.rows[side] =
            (first_row + std::min(kRowPairs4[p][side], height - 1)) * kListColumnUnits;
      }
      store(quad.columns, load<uint64_t>(lists[p] + i) * kListColumnUnits);
    }
  }
}

template <int V>
void Quads::add_block(const Sweep& s) {
  const size_t first = starts_[s.block - region_.first_block()];
  const size_t end = starts_[s.block - region_.first_block() + 1];
  const float *const slopes = s.sums, *const tile = s.tile;
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(end - first + 1);
  const Quad* const quads = quads_.data() + first;
  float* const totals = sums_.data() + first * kQuadSums;
  for (int q = 0, count = end - first; q < count; q++) {
    upcoming.prefetch(share);
    const float *rows[2], *columns[kQuadColumns];
    WB_UNROLL
    for (int r = 0; r < 2; r++) rows[r] = column_at(slopes, quads[q].rows[r]);
    WB_UNROLL
    for (int c = 0; c < kQuadColumns; c++) columns[c] = column_at(tile, quads[q].columns[c]);
    Floats sums[std::max(kQuadSums, kLanes)] = {};
    WB_UNROLL
    for (int v = 0; v < V; v++) {
      Floats upper = load(rows[0] + v * kLanes), lower = load(rows[1] + v * kLanes);
      keep_in_register(upper), keep_in_register(lower);
      WB_UNROLL
      for (int c = 0; c < kQuadColumns; c++) {
        Floats x = load(columns[c] + v * kLanes);
        keep_in_register(x);
        sums[2 * c] = v ? sums[2 * c] + upper * x : upper * x;
        sums[2 * c + 1] = v ? sums[2 * c + 1] + lower * x : lower * x;
      }
      keep_order();
    }
    WB_UNROLL
    for (int i = 0; i < kQuadSums; i += kLanes) {
      using Totals = float __attribute__((vector_size(4 * std::min(kQuadSums, kLanes))));
      const Floats added = lane_sums(sums + i);
      float* const to = totals + q * kQuadSums + i;
      store(to, load<Totals>(to) + load<Totals>(&added));
    }
  }
}

void Quads::add(const Sweep& sweep) {
  with_vectors_for(sweep.tokens, [&](auto v) { add_block<decltype(v)::value>(sweep); });
}

void Quads::scatter() const {
  region_.clear();
  for (size_t block = 0; block + 1 < starts_.size(); block++) {
    const int64_t left = region_.left + block * kListColumns;
    for (size_t q = starts_[block]; q < starts_[block + 1]; q++) {
      WB_UNROLL
      for (int i = 0; i < kQuadSums; i++) {
        const int64_t at = quads_[q].rows[i % 2] / kListColumnUnits * region_.stride + left +
                           quads_[q].columns[i / 2] / kListColumnUnits;
        region_.gradient[at] = choose(all_bits(region_.mask[at]), sums_[q * kQuadSums + i], 0.0f);
      }
    }
  }
}

}  // namespace wb
