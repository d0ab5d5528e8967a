// How the products of a compressed matrix go through it. As with lists, tokens lie in the lanes,
// and one row of sums stays in registers. But rows are long and are not sorted, so they need a
// whole panel of the operand, [column][token]. Each thread takes panels of its own, or bands of a
// shared panel's rows.
#pragma once

#include <numeric>

#include "compressed.h"
#include "lists.h"
#include "pages.h"
#include "tasks.h"

namespace wb::compressed {

constexpr int kBand = 64, kTallBand = 256;  // rows
constexpr int kMostVectors = 8, kFewestVectors = 4;
constexpr int64_t kPanelBytes = 3 << 18;  // to stay in L2, if kFewestVectors allow it
// A band goes through a panel in the smallest blocks that give its rows runs of kLeastRun entries.
// Those for L1 were measured on Zen 4 and 5, and those for L2 on Ice Lake.
constexpr int kLeastRun = 12, kL1Bytes = 32 << 10, kL2Bytes[] = {128 << 10, 256 << 10, 384 << 10};
constexpr int kWideBytes = 96 << 10;  // with runs in so small a block, wide panels need not stay
// With no blocks, the lines of a larger panel are asked for this many entries before their turn.
constexpr int64_t kFarBytes = 2 << 20, kFarAhead = 16;
constexpr int64_t kLeastSharedWork = 1 << 17;  // entries and outputs, times tokens

template <int V>
struct alignas(std::gcd<int>(V * sizeof(Floats), kLineBytes)) Line {  // so it is never padded
  Floats vectors[V];
};

template <int V>
constexpr int kCacheLines = ceil_div(sizeof(Line<V>), kLineBytes);

template <int V>
bool stays_in_l2(int64_t columns) {
  return columns * int64_t{sizeof(Line<V>)} <= kPanelBytes;
}

template <int V>
bool is_far(int64_t columns) {
  return columns * int64_t{sizeof(Line<V>)} > kFarBytes;
}

template <int V, class Index>
class Lookahead {
 public:
  static bool pays(const Compressed<Index>& matrix, int64_t block) {
    return block == matrix.columns && is_far<V>(block);
  }

  Lookahead(const Compressed<Index>& matrix, const Line<V>* panel, bool wanted)
      : indices_(matrix.indices), panel_(panel), end_(wanted ? matrix.entries() - kFarAhead : 0) {}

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
  Upcoming upcoming(int64_t first, int size) const {
    Upcoming own;
    with_type(type, [&](auto number) {
      const auto* corner = static_cast<decltype(number)*>(values) + tokens.first * features;
      own = {corner + std::min(first, features), features, first < features ? tokens.size : 0,
             extent(first, size, features)};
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

template <int V, class Index>
bool has_runs(const Compressed<Index>& matrix, Span rows, int bytes) {
  const int64_t entries = matrix.offsets[rows.first + rows.size] - matrix.offsets[rows.first];
  return entries * (bytes / int{sizeof(Line<V>)}) / kLeastRun >= matrix.columns * rows.size;
}

// The bytes of a block for these rows, or 0 if they go through the whole panel at once.
template <int V, class Index>
int block_bytes(const Compressed<Index>& matrix, Span rows) {
  // Few vectors wait for their own sums, and not for L2, so L1 helps them only in a far panel.
  const bool l1_helps = V > kFewestVectors || is_far<V>(matrix.columns);
  if (l1_helps && has_runs<V>(matrix, rows, kL1Bytes)) return kL1Bytes;
  for (const int bytes : kL2Bytes) {
    if (!stays_in_l2<V>(matrix.columns) && has_runs<V>(matrix, rows, bytes)) return bytes;
  }
  return 0;
}

template <int V, class Index>
int64_t block_columns(const Compressed<Index>& matrix, Span band) {
  const int bytes = block_bytes<V>(matrix, band);
  return bytes ? bytes / sizeof(Line<V>) : matrix.columns;
}

// Calls run(row of the band, first entry, end, limit), which takes the entries whose index is below
// the limit, and returns where it stopped.
template <class Index, class Run>
WB_INLINE void sweep_band(const Compressed<Index>& matrix, Span band, int64_t block, Run run) {
  const int32_t* const offsets = matrix.offsets + band.first;
  int32_t next[kTallBand];
  std::copy_n(offsets, band.size, next);
  for (int64_t limit = block; limit < matrix.columns + block; limit += block) {
    for (int row = 0; row < band.size; row++) {
      next[row] = run(row, next[row], offsets[row + 1], limit);
    }
  }
}

// At most kTallBand rows, such that every thread gets as many bands.
inline int tall_band(int64_t rows, int threads) {
  const int64_t bands = ceil_div(rows, int64_t{kTallBand} * threads) * threads;
  return ceil_div(rows, bands * kLanes) * kLanes;
}

// How the tokens are cut into panels, and the panels shared among threads.
struct Panels {
  int64_t tokens;
  int width;  // no result may depend on the threads, so neither does this
  int threads;
  int band = kBand;  // its rows; a taller one makes more use of each block
  int abreast;       // how many are worked on at once: one by all the threads, or one by each

  template <class Index>
  Panels(const Compressed<Index>& matrix, int64_t tokens, int most_threads) : tokens(tokens) {
    const Span all{0, static_cast<int>(matrix.rows)};
    const bool roomy = stays_in_l2<kMostVectors>(matrix.columns) ||
                       has_runs<kMostVectors>(matrix, all, kWideBytes);
    const int64_t fewest = ceil_div(tokens, (roomy ? kMostVectors : kFewestVectors) * kLanes);
    width = ceil_div(ceil_div(tokens, fewest), kLanes) * kLanes;
    const bool small = (matrix.entries() + matrix.rows) * (tokens + kLanes) <= kLeastSharedWork;
    threads = small ? 1 : most_threads;
    with_vectors_for<kMostVectors>(width, [&](auto vectors) {
      constexpr int V = decltype(vectors)::value;
      // A panel of its own never has to come from another core's cache.
      abreast = stays_in_l2<V>(matrix.columns) && count() % threads == 0 ? threads : 1;
      if (block_bytes<V>(matrix, all) > kL1Bytes) band = tall_band(matrix.rows, threads);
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
void each_band(const Compressed<Index>& matrix, Activations operand, const Panels& panels,
               Work work, Between between) {
  with_vectors_for<kMostVectors>(panels.width, [&](auto vectors) {
    using Own = Line<decltype(vectors)::value>;
    const Room<Panels> room(matrix.columns * panels.abreast * sizeof(Own));
    Own* const lines = room.as<Own>();
    const auto read = [&](int64_t number, int64_t column, Own* panel) {
      const Span part{column, extent(column, kBand, matrix.columns)};
      panels.part_of(operand, number).read(part, panel + column);
    };
    const auto band = [&](int64_t number, int64_t row, const Own* panel) {
      work(vectors, Span{row, extent(row, panels.band, matrix.rows)}, panel, number);
    };
#pragma omp parallel num_threads(panels.threads)
    for (int64_t first = 0; first < panels.count(); first += panels.abreast) {
      if (first) between();
      if (panels.abreast > 1) {
#pragma omp for schedule(static) nowait
        for (int i = 0; i < panels.abreast; i++) {
          Own* const panel = lines + i * matrix.columns;
          for (int64_t at = 0; at < matrix.columns; at += kBand) read(first + i, at, panel);
          for (int64_t at = 0; at < matrix.rows; at += panels.band) band(first + i, at, panel);
        }
        continue;
      }
#pragma omp for schedule(static)
      for (int64_t at = 0; at < matrix.columns; at += kBand) read(first, at, lines);
#pragma omp for schedule(static)
      for (int64_t at = 0; at < matrix.rows; at += panels.band) band(first, at, lines);
    }
  });
}

}  // namespace wb::compressed
