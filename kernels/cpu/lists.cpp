// The inner loop for lists: one row of sums in registers, and one broadcast for each non-zero.
#include "lists.h"

namespace wb {
namespace {

template <int V>
WB_INLINE void multiply_run(const float* tile, const float* values, const uint16_t* offsets,
                            int count, const float* start, float* out) {
  Floats sums[V];
  WB_UNROLL
  for (int v = 0; v < V; v++) sums[v] = start ? splat(*start) : load(out + v * kLanes);
#pragma GCC unroll 1
  for (int i = 0; i < count; i++) {
    const Floats weight = splat(values[i]);
    const float* column = column_at(tile, offsets[i]);
    WB_UNROLL
    for (int v = 0; v < V; v++) sums[v] += weight * load(column + v * kLanes);
  }
  WB_UNROLL
  for (int v = 0; v < V; v++) store(out + v * kLanes, sums[v]);
}

template <int V, bool First>
void sweep_lists(const Lists& lists, const Sweep& s) {
  static constexpr float kZero = 0;
  const float* const tile = s.tile;
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(s.rows.size);
  for (int top = 0; top < s.rows.size; top += kChunkRows) {
    const Chunk& chunk = lists.chunks[lists.chunk_index(s.rows.first + top, s.block)];
    const int rows = extent(top, kChunkRows, s.rows.size);
    const float* values = lists.values + chunk.first;
    const uint16_t* offsets = lists.offsets + chunk.first;
    float* const sums = s.sums + top * kListTokens;
    for (int i = 0; i < rows; i++) {
      const Run run = chunk.runs[i];
      upcoming.prefetch(share);
      if (!First && !run.count) continue;
      prefetch_row<V>(sums + chunk.runs[(i + kRunsAhead) % kChunkRows].row * kListTokens);
      const float* start = !First ? nullptr : s.bias ? s.bias + top + run.row : &kZero;
      multiply_run<V>(tile, values, offsets, run.count, start, sums + run.row * kListTokens);
      values += run.count, offsets += run.count;
    }
    if (s.writer) s.writer->advance(top + rows);
  }
}

}  // namespace

void multiply_lists(const Packed& packed, const Sweep& sweep) {
  with_vectors_for(sweep.tokens, [&](auto vectors) {
    constexpr int V = decltype(vectors)::value;
    (sweep.block ? sweep_lists<V, false> : sweep_lists<V, true>)(Lists(packed), sweep);
  });
}

}  // namespace wb
