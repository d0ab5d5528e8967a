// Chooses 2:4 masks by the rule of tile_rule.h, hundreds of tiles at a time.
//
// A group is 4 rows by 4 vectors. Transposed, it is 16 vectors, one for each entry of a tile, with
// a tile in each lane. A batch is up to 32 groups: group g's comparisons go in bit g of each lane.
#include "../common/tile_rule.h"
#include "api.h"
#include "simd.h"

namespace wb {
namespace {

constexpr int kGroupColumns = kTileSide * kLanes;
constexpr int kBatchGroups = std::min(32, 256 / kLanes);  // at most 16 KB, to be read twice from L1

struct Selection {
  const float* weight;
  int64_t rows, columns;
  uint8_t* mask;
  float* pruned;
  float* copy;
};

// Walks the groups in row-major order.
class Group {
 public:
  Group(const Selection& s, int64_t index)
      : s_(s),
        row_(index / ceil_div(s.columns, kGroupColumns) * kTileSide),
        column_(index % ceil_div(s.columns, kGroupColumns) * kGroupColumns) {}

  void advance() {
    column_ += kGroupColumns;
    if (column_ >= s_.columns) column_ = 0, row_ += kTileSide;
  }
  int height() const { return extent(row_, kTileSide, s_.rows); }
  int width() const { return extent(column_, kGroupColumns, s_.columns); }
  bool whole() const {
    return row_ + kTileSide <= s_.rows && column_ + kGroupColumns <= s_.columns;
  }
  int64_t offset(int r, int c) const { return (row_ + r) * s_.columns + column_ + c; }

 private:
  const Selection& s_;
  int64_t row_, column_;
};

template <bool BySign>
WB_INLINE void load_keys(const Selection& s, const Group& group, Ints* keys) {
  if (group.whole()) {
    WB_UNROLL
    for (int i = 0; i < kTileSize; i++) {
      const float* from = s.weight + group.offset(i / kTileSide, i % kTileSide * kLanes);
      keys[i] = rank_key<BySign>(load<Ints>(from));
    }
  } else {
    int32_t padded[kTileSide][kGroupColumns];
    std::fill_n(&padded[0][0], kTileSide * kGroupColumns, kPaddingKey);
    for (int r = 0; r < group.height(); r++) {
      for (int c = 0; c < group.width(); c++) {
        padded[r][c] = rank_key<BySign>(load<int32_t>(s.weight + group.offset(r, c)));
      }
    }
    WB_UNROLL
    for (int i = 0; i < kTileSize; i++)
      keys[i] = load<Ints>(&padded[i / kTileSide][i % kTileSide * kLanes]);
  }
  WB_UNROLL
  for (int i = 0; i < kTileSize; i += kTileSide) transpose_quads(keys + i);
}

template <int... Pair>
WB_INLINE void compare(const Ints* keys, Ints bit, Ints* later_wins,
                       std::integer_sequence<int, Pair...>) {
  ((later_wins[Pair] = keys[tile_pair(Pair).later] > keys[tile_pair(Pair).earlier]
                           ? later_wins[Pair] | bit
                           : later_wins[Pair]),
   ...);
}

// keep: in memory order, with this group's verdict in bit `bit` of each lane.
WB_INLINE void write_group(const Selection& s, const Group& group, const Ints* keep, int bit) {
  if (group.whole()) {
    WB_UNROLL
    for (int i = 0; i < kTileSize; i++) {
      const int64_t at = group.offset(i / kTileSide, i % kTileSide * kLanes);
      const Ints kept = keep[i] >> bit & 1, values = load<Ints>(s.weight + at);
      if (s.copy) store(s.copy + at, values);
      if (s.pruned) store(s.pruned + at, values & -kept);
      if (s.mask) store_as_bytes(s.mask + at, kept);
    }
    return;
  }
  for (int r = 0; r < group.height(); r++) {
    for (int c = 0; c < group.width(); c++) {
      const int64_t at = group.offset(r, c);
      const bool kept = keep[r * kTileSide + c / kLanes][c % kLanes] >> bit & 1;
      if (s.copy) s.copy[at] = s.weight[at];
      if (s.pruned) s.pruned[at] = kept ? s.weight[at] : 0.0f;
      if (s.mask) s.mask[at] = kept;
    }
  }
}

// Reading and writing take turns, so each fetches for the other.
WB_INLINE void prefetch_group(const float* matrix, const Group& group) {
  if (!matrix) return;
  WB_UNROLL
  for (int r = 0; r < kTileSide; r++) {
    prefetch_to_l2<ceil_div(kGroupColumns, kLineFloats)>(matrix + group.offset(r, 0));
  }
}

template <bool Transposable, bool BySign>
void select_batch(const Selection s, int64_t first, int count) {
  constexpr int kPairs = Transposable ? kTilePairs : kRowPairs;
  Ints later_wins[kPairs] = {}, keep[kTileSize];
  Group source(s, first);
  for (int g = 0; g < count; g++, source.advance()) {
    Ints keys[kTileSize];
    if (s.pruned != s.weight) prefetch_group(s.pruned, source);
    prefetch_group(s.copy, source);
    load_keys<BySign>(s, source, keys);
    compare(keys, Ints{} + static_cast<int32_t>(1u << g), later_wins,
            std::make_integer_sequence<int, kPairs>{});
  }
  choose_tile<Transposable>(later_wins, keep,
                            [](Ints v) { return nonzero_lanes((Floats)(v != 0)) != 0; });
  for (int i = 0; i < kTileSize; i += kTileSide) transpose_quads(keep + i);
  Group target(s, first);
  for (int g = 0; g < count; g++, target.advance(), source.advance()) {
    prefetch_group(s.weight, source);
    write_group(s, target, keep, g);
  }
}

}  // namespace
}  // namespace wb

void wb_select(const float* weight, int64_t rows, int64_t columns, int transposable, int by_sign,
               uint8_t* mask, float* pruned, float* copy, int threads) {
  using namespace wb;
  const Selection selection{weight, rows, columns, mask, pruned, copy};
  const auto select = transposable ? by_sign ? select_batch<true, true> : select_batch<true, false>
                      : by_sign    ? select_batch<false, true>
                                   : select_batch<false, false>;
  const int64_t groups = ceil_div(rows, kTileSide) * ceil_div(columns, kGroupColumns);
#pragma omp parallel for schedule(static) num_threads(threads) if (groups > 4 * kBatchGroups)
  for (int64_t first = 0; first < groups; first += kBatchGroups) {
    select(selection, first, extent(first, kBatchGroups, groups));
  }
}
