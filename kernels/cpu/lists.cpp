// The inner loop for lists: one row of sums in registers, and one broadcast for each non-zero.
#include "lists.h"

namespace wb {
namespace {

// Runs are out of order, so the processor cannot guess which row comes next. Fetching it gains on
// Zen 3, and in bf16 on Zen 4. It costs a tenth on Skylake, where a row has twice Zen 3's lines.
template <bool Paired>
constexpr bool kFetchesRows = kLanes < 16 || Paired;
constexpr int kRunsAhead = 2;

template <int V>
WB_INLINE void prefetch_row(const float* row) {
  WB_UNROLL
  for (int i = 0; i < V * kLanes; i += kLineFloats) __builtin_prefetch(row + i);
}

template <int V>
WB_INLINE void add_list(Floats (&sums)[V], const float* tile, const float* values,
                        const uint16_t* offsets, int count) {
#pragma GCC unroll 1
  for (int i = 0; i < count; i++) {
    const Floats weight = splat(values[i]);
    const float* column = column_at(tile, offsets[i]);
    WB_UNROLL
    for (int v = 0; v < V; v++) sums[v] += weight * load(column + v * kLanes);
  }
}

template <int V>
WB_INLINE void add_list(Floats (&sums)[V], const float* tile, const Bf16* values,
                        const uint16_t* offsets, int count) {
#pragma GCC unroll 1
  for (int i = 0; i < count; i += 2) {
    const Floats weights = splat_cell(values + i);
    const float *first = column_at(tile, offsets[i]), *second = column_at(tile, offsets[i + 1]);
    WB_UNROLL
    for (int v = 0; v < V; v += 2) {
      Floats a = load(first + v / 2 * kLanes), b = load(second + v / 2 * kLanes);
      keep_in_register(a), keep_in_register(b);
      sums[v] = add_pairs(sums[v], zip<0>(a, b), weights);
      if constexpr (V > 1) sums[v + 1] = add_pairs(sums[v + 1], zip<1>(a, b), weights);
    }
  }
}

template <int V, bool First, bool Paired>
void sweep_lists(const Lists<Paired>& lists, const Sweep& s) {
  const float* const tile = s.tile;
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(s.rows.size);
  for (int top = 0; top < s.rows.size; top += kChunkRows) {
    const Chunk& chunk = lists.chunks[lists.chunk_index(s.rows.first + top, s.block)];
    const int rows = extent(top, kChunkRows, s.rows.size);
    const auto* values = lists.values + chunk.first;
    const uint16_t* offsets = lists.offsets + chunk.first;
    float* const first_row = s.sums + top * kListTokens;
    for (int i = 0; i < rows; i++) {
      const Run run = chunk.runs[i];
      upcoming.prefetch(share);
      if (!First && !run.count) continue;
      const Run later = chunk.runs[(i + kRunsAhead) % kChunkRows];
      if (kFetchesRows<Paired>) prefetch_row<V>(first_row + later.row * kListTokens);
      float* const row = first_row + run.row * kListTokens;
      const float bias = First && s.bias ? s.bias[top + run.row] : 0;
      Floats sums[V];
      WB_UNROLL
      for (int v = 0; v < V; v++) sums[v] = First ? splat(bias) : load(row + v * kLanes);
      add_list(sums, tile, values, offsets, run.count);
      WB_UNROLL
      for (int v = 0; v < V; v++) store(row + v * kLanes, sums[v]);
      values += run.count, offsets += run.count;
    }
    if (s.writer) s.writer->advance(top + rows);
  }
}

}  // namespace

void multiply_lists(const Packed& packed, const Sweep& sweep) {
  with_pairing(packed.paired, [&](auto paired) {
    const Lists<paired> lists(packed);
    with_vectors_for<kListVectors>(sweep.tokens, [&](auto vectors) {
      constexpr int V = decltype(vectors)::value;
      sweep.block ? sweep_lists<V, false>(lists, sweep) : sweep_lists<V, true>(lists, sweep);
    });
  });
}

}  // namespace wb
