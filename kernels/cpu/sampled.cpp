#include "sampled.h"

#include "strips.h"

namespace wb {
namespace {

// Calls work(rows, columns) with a group's shape as constants.
template <class Work>
WB_INLINE void with_shape(SampledTile tile, Work work) {
  using One = std::integral_constant<int, 1>;
  using Four = std::integral_constant<int, 4>;
  if (tile.rows == 2) return work(std::integral_constant<int, 2>{}, Four{});
  if (tile.columns == 4) return work(One{}, Four{});
  work(One{}, std::integral_constant<int, 8>{});
}

// The loop works on this many sums at once, which hides the latency of a multiply-add.
constexpr int kChains = 8;

// A turn of it fills whole vectors of totals.
constexpr int kTurnSums = std::max(kChains, kLanes);

// A region's mask, as bits. A block's columns start at a whole byte of them.
class MaskBits {
 public:
  explicit MaskBits(const Region& region)
      : region_(region),
        stride_(ceil_div(region.right - region.left, 8)),
        bytes_(region.rows.size * stride_ + sizeof(uint32_t)) {
    const int64_t width = region.right - region.left;
    for (int r = 0; r < region.rows.size; r++) {
      const uint8_t* from = region.mask + r * region.stride + region.left;
      uint8_t* to = &bytes_[r * stride_];
      for (int64_t i = 0; i < width / 8; i++) {
        // The product moves the lowest bit of each byte into the highest byte.
        to[i] = load<uint64_t>(from + 8 * i) * 0x0102040810204080u >> 56;
      }
      for (int64_t c = width / 8 * 8; c < width; c++) to[c / 8] |= from[c] << c % 8;
    }
  }

  // Of a block's `columns`, those from `first` on. A row below the region has none.
  WB_INLINE uint32_t word(int row, Span columns, int first) const {
    if (row >= region_.rows.size) return 0;
    const auto bits =
        load<uint32_t>(&bytes_[row * stride_ + (columns.first - region_.left + first) / 8]);
    return columns.size - first < kWordBits ? bits & ~(~0u << (columns.size - first)) : bits;
  }

  size_t count() const {
    size_t total = 0;
    for (size_t i = 0; i + 4 <= bytes_.size(); i += 4) {
      total += __builtin_popcount(load<uint32_t>(&bytes_[i]));
    }
    return total;
  }

 private:
  const Region& region_;
  const int64_t stride_;
  std::vector<uint8_t> bytes_;
};

using ColumnList = uint16_t[kWideColumns + kWordBits];

// The six pairs of a strip's rows. The first two also take the columns that keep three or four.
constexpr int kRowPairs4[6][2] = {{0, 1}, {2, 3}, {0, 2}, {1, 3}, {0, 3}, {1, 2}};

// Shares a strip's columns among its pairs of rows, and calls emit(pair, columns, count) for each.
template <int Columns, class Emit>
WB_INLINE void list_pairs(const MaskBits& mask, int row, Span columns, Emit emit) {
  ColumnList lists[6], singles[kStripRows];
  int sizes[6] = {}, left[kStripRows] = {};
  for (int first = 0; first < columns.size; first += kWordBits) {
    uint32_t bits[kStripRows];
    WB_UNROLL
    for (int r = 0; r < kStripRows; r++) bits[r] = mask.word(row + r, columns, first);
    const uint32_t crowded = crowded_columns(bits);
    const uint32_t alone = (bits[0] ^ bits[1] ^ bits[2] ^ bits[3]) & ~crowded;
    WB_UNROLL
    for (int p = 0; p < 6; p++) {
      const uint32_t both = bits[kRowPairs4[p][0]] & bits[kRowPairs4[p][1]];
      sizes[p] = append_bits(lists[p], sizes[p], p < 2 ? both | crowded : both & ~crowded, first);
    }
    for (int r = 0; alone && r < kStripRows; r++) {
      left[r] = append_bits(singles[r], left[r], alone & bits[r], first);
    }
  }
  // A column with one entry fills a spare place if there is one, and else joins the first pairs.
  for (int p = 6; p--;) {
    for (const int r : kRowPairs4[p]) {
      while (left[r] && (p < 2 || sizes[p] % Columns)) lists[p][sizes[p]++] = singles[r][--left[r]];
    }
    emit(kRowPairs4[p], lists[p], sizes[p]);
  }
}

// Makes kChains sums, of one group or two.
template <int Rows, int Columns, int V, bool Paired>
WB_INLINE const uint16_t* dot_groups(const uint16_t* group, const float* slopes, const float* tile,
                                     Floats* sums) {
  constexpr int kGroups = kChains / (Rows * Columns);
  const float *rows[kGroups][Rows], *columns[kGroups][Columns];
  WB_UNROLL
  for (int g = 0; g < kGroups; g++) {
    WB_UNROLL
    for (int r = 0; r < Rows; r++) rows[g][r] = column_at(slopes, *group++);
    WB_UNROLL
    for (int c = 0; c < Columns; c++) columns[g][c] = column_at(tile, *group++);
  }
  WB_UNROLL
  for (int v = 0; v < V; v++) {
    Floats* sum = sums;
    WB_UNROLL
    for (int g = 0; g < kGroups; g++) {
      Floats dy[Rows];
      WB_UNROLL
      for (int r = 0; r < Rows; r++) dy[r] = load(rows[g][r] + v * kLanes), keep_in_register(dy[r]);
      WB_UNROLL
      for (int c = 0; c < Columns; c++) {
        Floats x = load(columns[g][c] + v * kLanes);
        if (Rows > 1) keep_in_register(x);
        WB_UNROLL
        for (int r = 0; r < Rows; r++, sum++) {
          *sum = v || Paired ? multiply_add<Paired>(v ? *sum : Floats{}, dy[r], x) : dy[r] * x;
          keep_in_register(*sum);  // or the compiler could fuse either of the first two products
        }
      }
    }
    keep_order();
  }
  return group;
}

template <int Rows, int Columns, int V, bool Paired>
void add_groups(const uint16_t* group, size_t count, const Sweep& s, float* totals) {
  const float *const slopes = s.sums, *const tile = s.tile;
  const size_t turns = count * Rows * Columns / kTurnSums;
  Upcoming upcoming = s.upcoming;
  const int share = upcoming.share(turns + 1);
  for (const float* end = totals + turns * kTurnSums; totals != end; totals += kTurnSums) {
    upcoming.prefetch(share);
    Floats sums[kTurnSums];
    WB_UNROLL
    for (int i = 0; i < kTurnSums; i += kChains) {
      group = dot_groups<Rows, Columns, V, Paired>(group, slopes, tile, sums + i);
    }
    WB_UNROLL
    for (int i = 0; i < kTurnSums; i += kLanes) {
      store(totals + i, load(totals + i) + lane_sums(sums + i));
    }
  }
}

}  // namespace

Samples::Samples(const Region& region, SampledTile tile) : region_(region), tile_(tile) {
  with_shape(tile, [&](auto rows, auto columns) { pack<rows, columns>(); });
  sums_.resize(starts_.back() * tile.rows * tile.columns);
}

template <int Rows, int Columns>
void Samples::pack() {
  constexpr int kSize = Rows + Columns, kGroups = kTurnSums / (Rows * Columns);
  const MaskBits mask(region_);
  const int height = region_.rows.size;
  const uint16_t unit = region_.cells / kOffsetCells;
  // A group for each Columns entries, and a short one for each row or pair of rows of each block.
  const size_t spare = Rows == 1 ? height : 6 * ceil_div(height, kStripRows);
  const size_t most = mask.count() / Columns + region_.blocks() * (spare + kGroups);
  groups_.reset(new uint16_t[most * kSize + sizeof(EightColumns)]);
  uint16_t* to = groups_.get();
  for (int64_t block = 0; block < region_.blocks(); block++) {
    const Span columns = region_.columns(block);
    starts_.push_back((to - groups_.get()) / kSize);
    for (int row = 0; row < height; row += Rows == 1 ? 1 : kStripRows) {
      const auto emit = [&](const int* rows, uint16_t* list, int size) {
        if (size) store(list + size, EightColumns{} + list[size - 1]);
        for (int i = 0; i < size; i += Columns, to += kSize) {
          for (int r = 0; r < Rows; r++) to[r] = std::min(row + rows[r], height - 1) * unit;
          store(to + Rows, load<EightColumns>(list + i) * unit);
        }
      };
      if constexpr (Rows == 1) {
        ColumnList list;
        int size = 0;
        for (int first = 0; first < columns.size; first += kWordBits) {
          size = append_bits(list, size, mask.word(row, columns, first), first);
        }
        emit(kRowPairs4[0], list, size);
      } else {
        list_pairs<Columns>(mask, row, columns, emit);
      }
    }
    for (; (to - groups_.get()) % (kGroups * kSize); to += kSize)
      std::copy_n(to - kSize, kSize, to);
  }
  starts_.push_back((to - groups_.get()) / kSize);
}

void Samples::add(const Sweep& sweep, bool paired) {
  const size_t first = starts_[sweep.block], count = starts_[sweep.block + 1] - first;
  const uint16_t* groups = groups_.get() + first * (tile_.rows + tile_.columns);
  float* totals = sums_.data() + first * tile_.rows * tile_.columns;
  with_pairing(paired, [&](auto pairs) {
    with_shape(tile_, [&](auto rows, auto columns) {
      with_vectors_for<kLongVectors>(cells_for(sweep.tokens, paired), [&](auto vectors) {
        add_groups<decltype(rows)::value, decltype(columns)::value, vectors,
                   decltype(pairs)::value>(groups, count, sweep, totals);
      });
    });
  });
}

// Strip by strip, so that the gradient is written from its start to its end.
template <int Rows, int Columns>
void Samples::scatter_groups() const {
  const int unit = region_.cells / kOffsetCells;
  const auto index = [inverse = ceil_div(int64_t{1} << 32, unit)](uint16_t offset) {
    return offset * inverse >> 32;  // offset / unit
  };
  std::vector<size_t> next(starts_);
  for (int top = 0; top < region_.rows.size; top += kStripRows) {
    const int end = top + extent(top, kStripRows, region_.rows.size);
    for (int row = top; row < end; row++) region_.clear(row);
    for (int64_t block = 0; block < region_.blocks(); block++) {
      const int64_t left = region_.columns(block).first;
      size_t g = next[block];
      for (; g < starts_[block + 1] && groups_[g * (Rows + Columns)] < end * unit; g++) {
        const uint16_t* group = &groups_[g * (Rows + Columns)];
        WB_UNROLL
        for (int i = 0; i < Rows * Columns; i++) {
          const int64_t at =
              index(group[i % Rows]) * region_.stride + left + index(group[Rows + i / Rows]);
          const float sum = sums_[g * Rows * Columns + i];
          region_.gradient[at] = Rows == 1 ? sum : choose(all_bits(region_.mask[at]), sum, 0.0f);
        }
      }
      next[block] = g;
    }
  }
}

void Samples::scatter() const {
  with_shape(tile_, [&](auto rows, auto columns) { scatter_groups<rows, columns>(); });
}

}  // namespace wb
