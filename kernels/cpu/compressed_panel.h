// How the products of a compressed matrix go through it. As with lists, tokens lie in the lanes,
// and one row of sums stays in registers. But rows are long and are not sorted, so they need a
// whole panel of the operand, [column][token]. Each thread takes panels of its own, or bands of a
// shared panel's rows.
#pragma once

#include <memory>
#include <numeric>

#include "compressed.h"
#include "lists.h"
#include "pages.h"
#include "tasks.h"

namespace wb::compressed {

constexpr int kBand = 64;  // rows
constexpr int kMostVectors = 8, kFewestVectors = 4;
constexpr int64_t kPanelBytes = 3 << 18;  // to stay in L2, if kFewestVectors allow it
// A matrix this dense goes through a panel in blocks that stay in L1. Measured on Zen 4 and 5.
constexpr int kBlockBytes = 32 << 10, kLeastRun = 12;
// The lines of a larger panel are asked for this many entries before their turn.
constexpr int64_t kFarBytes = 2 << 20, kFarAhead = 16;
constexpr int64_t kLeastSharedWork = 1 << 17;  // entries and outputs, times tokens

template <int V>
struct alignas(std::gcd<int>(V * sizeof(Floats), kLineBytes)) Line {  // so it is never padded
  Floats vectors[V];
};

template <int V>
constexpr int kCacheLines = ceil_div(sizeof(Line<V>), kLineBytes);

template <int V>
bool is_far(int64_t columns) {
  return columns * int64_t{sizeof(Line<V>)} > kFarBytes;
}

template <int V, class Index>
class Lookahead {
 public:
  Lookahead(const Compressed<Index>& matrix, const Line<V>* panel)
      : indices_(matrix.indices),
        panel_(panel),
        end_(is_far<V>(matrix.columns) ? matrix.entries() - kFarAhead : 0) {}

  WB_INLINE void from(int64_t at) const {
    if (at >= end_) return;
    const auto* line = reinterpret_cast<const float*>(panel_ + indices_[at + kFarAhead]);
    prefetch_to_l2<kCacheLines<V>>(line);
  }

 private:
  const Index* const indices_;
  const Line<V>* const panel_;
  const int64_t end_;
};

// A contiguous (tokens, features) of any type, and the tokens of one panel.
struct Activations {
  void* values;
  int type;
  int64_t features;
  Span tokens = {};
  float* totals = nullptr;  // (panels, features) or null: `read` leaves each line's sum there

  template <int V>
  void read(Span part, Line<V>* lines) const {
    static_assert(sizeof(Line<V>) == V * sizeof(Floats));
    if (tokens.size < V * kLanes) std::fill_n(lines, part.size, Line<V>{});
    with_type(type, [&](auto number) {
      const auto* corner = static_cast<decltype(number)*>(values) + tokens.first * features;
      transpose(corner + part.first, features, reinterpret_cast<float*>(lines), V * kLanes,
                tokens.size, part.size);
    });
    for (int first = 0; totals && first < part.size; first += kLanes) {
      const int count = extent(first, kLanes, part.size);
      Floats sums[kLanes] = {};
      for (int i = 0; i < count; i++) {
        for (const Floats own : lines[first + i].vectors) sums[i] += own;
      }
      put_first(totals + part.first + first, lane_sums(sums), count, false);
    }
  }

  // What reading or writing this band will touch. Fetched kCacheLines at a time beside the rows'
  // products, it waits for L3 while they wait for L2.
  Upcoming upcoming(int64_t first) const {
    Upcoming own;
    with_type(type, [&](auto number) {
      const auto* corner = static_cast<decltype(number)*>(values) + tokens.first * features;
      own = {corner + std::min(first, features), features, first < features ? tokens.size : 0,
             extent(first, kBand, features)};
    });
    return own;
  }

  template <int V>
  void write(Span part, const Line<V>* lines) const {
    with_type(type, [&](auto number) {
      auto* corner = static_cast<decltype(number)*>(values) + tokens.first * features;
      transpose(reinterpret_cast<const float*>(lines), V * kLanes, corner + part.first, features,
                part.size, tokens.size);
    });
  }
};

// Few vectors wait for their own sums, and not for L2, so blocks help them only in a far panel.
template <int V>
bool goes_in_blocks(int64_t entries, int64_t rows, int64_t columns) {
  constexpr int64_t kBytes = sizeof(Line<V>);
  return (V > kFewestVectors || is_far<V>(columns)) &&
         entries * (kBlockBytes / kBytes) >= kLeastRun * columns * rows;
}

// Calls run(row of the band, first entry, end, limit), which takes the entries whose index is below
// the limit, and returns where it stopped.
template <int V, class Index, class Run>
WB_INLINE void sweep_band(const Compressed<Index>& matrix, Span band, Run run) {
  constexpr int kBlock = kBlockBytes / sizeof(Line<V>);
  const int32_t* const offsets = matrix.offsets + band.first;
  const int64_t entries = offsets[band.size] - offsets[0];
  const int64_t block =
      goes_in_blocks<V>(entries, band.size, matrix.columns) ? kBlock : matrix.columns;
  int32_t next[kBand];
  std::copy_n(offsets, band.size, next);
  for (int64_t limit = block; limit < matrix.columns + block; limit += block) {
    for (int row = 0; row < band.size; row++) {
      next[row] = run(row, next[row], offsets[row + 1], limit);
    }
  }
}

// How the tokens are cut into panels, and the panels shared among threads.
struct Panels {
  int64_t tokens;
  int width;  // no result may depend on the threads, so neither does this
  int threads;
  int abreast;  // how many are worked on at once: one by all the threads, or one by each

  template <class Index>
  Panels(const Compressed<Index>& matrix, int64_t tokens, int most_threads) : tokens(tokens) {
    const bool in_blocks =
        goes_in_blocks<kMostVectors>(matrix.entries(), matrix.rows, matrix.columns);
    const int64_t widest = matrix.columns * sizeof(Line<kMostVectors>);
    const bool roomy = widest <= (in_blocks ? 2 : 1) * kPanelBytes;
    const int64_t fewest = ceil_div(tokens, (roomy ? kMostVectors : kFewestVectors) * kLanes);
    width = ceil_div(ceil_div(tokens, fewest), kLanes) * kLanes;
    const bool small = (matrix.entries() + matrix.rows) * (tokens + kLanes) <= kLeastSharedWork;
    threads = small ? 1 : most_threads;
    // A panel of its own never has to come from another core's cache.
    with_vectors_for<kMostVectors>(width, [&](auto vectors) {
      const bool fits = matrix.columns * sizeof(Line<decltype(vectors)::value>) <= kPanelBytes;
      abreast = fits && count() % threads == 0 ? threads : 1;
    });
  }

  int64_t count() const { return ceil_div(tokens, width); }

  Activations part_of(Activations whole, int64_t panel) const {
    whole.tokens = {panel * width, extent(panel * width, width, tokens)};
    if (whole.totals) whole.totals += panel * whole.features;
    return whole;
  }
};

// Calls work(vectors, band of rows, the operand's panel, its number) for each band of each panel.
// Before it takes more panels, every thread calls between(), perhaps while others still work.
template <class Index, class Work, class Between>
int each_band(const Compressed<Index>& matrix, Activations operand, const Panels& panels, Work work,
              Between between) {
  return unless_out_of_memory([&] {
    with_vectors_for<kMostVectors>(panels.width, [&](auto vectors) {
      using Own = Line<decltype(vectors)::value>;
      const std::unique_ptr<Own[]> room(new Own[matrix.columns * panels.abreast]);
      ask_for_large_pages(room.get(), matrix.columns * sizeof(Own));
      const auto read = [&](int64_t number, int64_t column, Own* panel) {
        const Span part{column, extent(column, kBand, matrix.columns)};
        panels.part_of(operand, number).read(part, panel + column);
      };
      const auto band = [&](int64_t number, int64_t row, const Own* panel) {
        work(vectors, Span{row, extent(row, kBand, matrix.rows)}, panel, number);
      };
#pragma omp parallel num_threads(panels.threads)
      for (int64_t first = 0; first < panels.count(); first += panels.abreast) {
        if (first) between();
        if (panels.abreast > 1) {
#pragma omp for schedule(static) nowait
          for (int i = 0; i < panels.abreast; i++) {
            Own* const panel = &room[i * matrix.columns];
            for (int64_t at = 0; at < matrix.columns; at += kBand) read(first + i, at, panel);
            for (int64_t at = 0; at < matrix.rows; at += kBand) band(first + i, at, panel);
          }
          continue;
        }
#pragma omp for schedule(static)
        for (int64_t at = 0; at < matrix.columns; at += kBand) read(first, at, room.get());
#pragma omp for schedule(static)
        for (int64_t at = 0; at < matrix.rows; at += kBand) band(first, at, room.get());
      }
    });
    return 0;
  });
}

}  // namespace wb::compressed
