// The inner loop for strips: four rows of sums in registers, and each load feeds two of them.
#include "strips.h"

namespace wb {
namespace {

// One column feeds rows A and B.
template <int A, int B, int V>
WB_INLINE void feed(Floats (&sums)[kStripRows][V], const char* column, Floats a, Floats b) {
#if !defined(__AVX512F__)
  asm("" : "+r"(column));  // one base register and constant offsets, not a register for each vector
#endif
  WB_UNROLL
  for (int v = 0; v < V; v++) {
    Floats x = load(column + v * sizeof(Floats));
    keep_in_register(x);
    sums[A][v] += a * x;
    sums[B][v] += b * x;
  }
}

// Two columns of a paired tile do.
template <int A, int B, int V>
WB_INLINE void feed(Floats (&sums)[kStripRows][V], const char* first, const char* second, Floats a,
                    Floats b) {
  WB_UNROLL
  for (int v = 0; v < V; v += 2) {
    Floats x = load(first + v / 2 * sizeof(Floats)), y = load(second + v / 2 * sizeof(Floats));
    keep_in_register(x), keep_in_register(y);
    const Floats low = zip<0>(x, y), high = zip<1>(x, y);
    sums[A][v] = add_pairs(sums[A][v], low, a), sums[B][v] = add_pairs(sums[B][v], low, b);
    if (v + 1 == V) break;
    sums[A][v + 1] = add_pairs(sums[A][v + 1], high, a);
    sums[B][v + 1] = add_pairs(sums[B][v + 1], high, b);
    keep_order();
  }
}

template <int Pairing, int V>
WB_INLINE void multiply_entry(Floats (&sums)[kStripRows][V], const float* tile, const Twin& t) {
  constexpr const int* row = kPairingRows[Pairing];
  const auto* columns = reinterpret_cast<const char*>(tile);
  feed<row[0], row[1]>(sums, columns + t.offsets[0][0], columns + t.offsets[1][0],
                       splat_cell(t.weight[0]), splat_cell(t.weight[1]));
  feed<row[2], row[3]>(sums, columns + t.offsets[0][1], columns + t.offsets[1][1],
                       splat_cell(t.weight[2]), splat_cell(t.weight[3]));
}

template <int Pairing, int V>
WB_INLINE void multiply_entry(Floats (&sums)[kStripRows][V], const float* tile, const Matching& m) {
  constexpr const int* row = kPairingRows[Pairing];
  const auto* columns = reinterpret_cast<const char*>(tile);
  if constexpr (kLoadsAreScarce) {
    // Two integer loads bring three weights and both offsets. This balances the load ports against
    // the arithmetic ones, which the broadcasts from registers use.
    const auto front = load<uint64_t>(m.weight), back = load<uint64_t>(m.weight + 3);
    feed<row[0], row[1]>(sums, columns + (back >> 32 & 0xffff), splat_bits(front),
                         splat_bits(front >> 32));
    feed<row[2], row[3]>(sums, columns + (back >> 48), splat(m.weight[2]), splat_bits(back));
  } else {
    feed<row[0], row[1]>(sums, columns + m.offsets[0], splat(m.weight[0]), splat(m.weight[1]));
    feed<row[2], row[3]>(sums, columns + m.offsets[1], splat(m.weight[2]), splat(m.weight[3]));
  }
}

// The inner loop. It also fetches the next strip's entries, `ahead` bytes further on.
template <int Pairing, int V, class Entry>
WB_INLINE const Entry* run(Floats (&sums)[kStripRows][V], const float* tile, const Entry* m,
                           int count, int64_t ahead) {
  for (const Entry* end = m + count; m != end; m++) {
    __builtin_prefetch(reinterpret_cast<const char*>(m) + ahead);
    multiply_entry<Pairing>(sums, tile, *m);
  }
  return m;
}

// Adds one strip's share to four rows of sums. The first block starts from the bias instead.
template <int V, bool First, class Entry>
WB_INLINE void multiply_strip(const float* tile, const Entry* entries, const Strip& strip,
                              const Strip& next, const float* bias, float* out) {
  Floats sums[kStripRows][V];
  WB_UNROLL
  for (int r = 0; r < kStripRows; r++) {
    WB_UNROLL
    for (int v = 0; v < V; v++) {
      sums[r][v] = First ? splat(bias[r]) : load(out + r * kPanelTokens + v * kLanes);
    }
  }
  const int64_t ahead = (next.first - strip.first) * sizeof(Entry);
  const Entry* m = entries + strip.first;
  m = run<0>(sums, tile, m, strip.count[0], ahead);
  m = run<1>(sums, tile, m, strip.count[1], ahead);
  run<2>(sums, tile, m, strip.count[2], ahead);
  WB_UNROLL
  for (int r = 0; r < kStripRows; r++) {
    WB_UNROLL
    for (int v = 0; v < V; v++) store(out + r * kPanelTokens + v * kLanes, sums[r][v]);
  }
}

template <int V, bool First, class Entry>
void sweep_strips(const Strip* strip, const Entry* entries, const Sweep& s) {
  const int strips = ceil_div(s.rows.size, kStripRows);
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(strips);
  for (int i = 0; i < strips; i++) {
    const int row = i * kStripRows;
    upcoming.prefetch(share);
    float bias[kStripRows] = {};
    if (First && s.bias) {
      WB_UNROLL
      for (int r = 0; r < kStripRows; r++) bias[r] = s.bias[std::min(row + r, s.rows.size - 1)];
    }
    multiply_strip<V, First>(s.tile, entries, strip[i], strip[std::min(i + 1, strips - 1)], bias,
                             s.sums + row * kPanelTokens);
    if (s.writer) s.writer->advance(std::min(row + kStripRows, s.rows.size));
  }
}

template <int V, class Entry>
void multiply_narrowest(const Strip* strips, const Entry* entries, const Sweep& s) {
  if constexpr (V > 1) {
    if (s.tokens <= (V - 1) * kLanes) return multiply_narrowest<V - 1>(strips, entries, s);
  }
  s.block ? sweep_strips<V, false>(strips, entries, s) : sweep_strips<V, true>(strips, entries, s);
}

}  // namespace

void multiply_strips(const Packed& packed, const Sweep& sweep) {
  const StripLayout layout(packed);
  const auto* strips = reinterpret_cast<const Strip*>(packed.body()) +
                       layout.strip_index(sweep.block, sweep.rows.first);
  with_pairing(packed.paired, [&](auto paired) {
    const auto* entries =
        reinterpret_cast<const Entry<paired>*>(packed.body() + layout.entries_offset());
    multiply_narrowest<kPanelVectors>(strips, entries, sweep);
  });
}

}  // namespace wb
