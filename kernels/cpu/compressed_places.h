// Takes a compressed matrix's numbers into the order of its transpose, or back.
//
// In the products' own loop, these scattered lines would push the panel out of L2: on Zen 4, that
// costs a quarter more. So it is a pass of its own, which goes one of two ways. Taking the entries
// in order is usually the faster. But that uses a line of every row in turn, and they do not stay
// in the cache if there are many rows, or if all are a power of two long, as under N:M. Blocks of
// rows then take less time.
#pragma once

#include "compressed_panel.h"
#include "tuning.h"

namespace wb::compressed {

template <class Index, class Number, class Visit>
void each_place_in_order(const Compressed<Index>& transpose, const int32_t* places, Number* numbers,
                         int threads, Visit visit) {
  constexpr int kAhead = 128;  // entries
  const int64_t count = transpose.entries();
#pragma omp parallel for schedule(static) \
    num_threads(threads) if (count * kLanes > kLeastSharedWork)
  for (int64_t at = 0; at < count; at++) {
    __builtin_prefetch(numbers + places[std::min(at + kAhead, count - 1)],
                       !std::is_const_v<Number>);
    visit(at, numbers[places[at]]);
  }
}

template <class Index, class Number, class Visit>
void each_place_in_blocks(const Compressed<Index>& transpose, const int32_t* places,
                          Number* numbers, int threads, Visit visit) {
  constexpr double kRun = 64;  // entries
  const int64_t rows = transpose.rows, band = tall_band(rows, threads);
  const int64_t block = kRun * rows * transpose.columns / (transpose.entries() + rows);
  const auto run = [=](int, int64_t at, int64_t end, int64_t limit) {
    for (; at < end && transpose.indices[at] < limit; at++) {
      __builtin_prefetch(numbers + places[at] + kLineFloats, 0, 2);
      visit(at, numbers[places[at]]);
    }
    return at;
  };
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t first = 0; first < rows; first += band) {
    sweep_band(transpose, {first, extent(first, band, rows)}, block, run);
  }
}

// Calls visit(entry of the transpose, its number among `numbers`), perhaps more than once.
template <class Index, class Number, class Visit>
void each_place(const Compressed<Index>& transpose, const int32_t* places, Number* numbers,
                int threads, Visit visit) {
  constexpr int64_t kFewestTimed = 1 << 18, kMostTimed = 1 << 22;  // entries
  const auto go = [&](const Compressed<Index>& part, bool in_blocks) {
    if (in_blocks) return each_place_in_blocks(part, places, numbers, threads, visit);
    each_place_in_order(part, places, numbers, threads, visit);
  };
  const int64_t count = transpose.entries();
  Compressed<Index> part = transpose;
  if (count > kMostTimed) part.rows = ceil_div(part.rows * kMostTimed, count);
  const Kind kind{std::is_const_v<Number> ? kTunedGather : kTunedScatter,
                  size_class(transpose.rows), size_class(transpose.columns), size_class(count),
                  count % transpose.columns == 0};
  go(transpose, fastest_tile(kind, 2, 0, count >= kFewestTimed, [&](int way) { go(part, way); }));
}

}  // namespace wb::compressed
