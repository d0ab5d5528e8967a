// Packs a weight into the layout of strips.h.
#include "bits.h"
#include "strips.h"

namespace wb {
namespace {

constexpr int kTaskRows = 256;  // one thread packs this many rows of a block, end to end
constexpr int kStageRows = kLineFloats;

// Packs one strip after another.
template <bool Paired>
class StripPacker {
 public:
  static constexpr int kColumns = most_block_columns(Paired);
  static_assert(kColumns % kWordBits == 0);

  // The column after a block's last is all zeros, and stands in for a side that is left over.
  StripPacker(int block_columns, bool rounds) : zero_column_(block_columns), rounds_(rounds) {}

  // values: kStripRows by kColumns. Returns the end of the entries that it wrote.
  WB_INLINE Entry<Paired>* pack(const float* values, int64_t stride, Strip& strip,
                                Entry<Paired>* out) {
    int size[kPairings][2] = {}, singles = 0;
    WB_UNROLL
    for (int first = 0; first < kColumns; first += kWordBits) {
      uint32_t row[kStripRows] = {};
      read_word(values, stride, first, row);
      list_word(row, first, size, singles);
    }
    for (int i = 0; i < singles; i++) place_single(singles_[i], size);
    WB_UNROLL
    for (int pairing = 0; pairing < kPairings; pairing++) {
      const int longer = std::max(size[pairing][0], size[pairing][1]);
      strip.count[pairing] = Paired ? (longer + 1) / 2 : longer;
      WB_UNROLL
      for (int side = 0; side < 2; side++) {
        int i = size[pairing][side];
        do {
          store(lists_[pairing][side] + i, EightColumns{} + zero_column_);
        } while ((i += 8) < longer + Paired);
      }
    }
    out = emit(lists_[0], upper_, lower_, strip.count[0], out);
    out = emit(lists_[1], mixed_, mixed_, strip.count[1], out);
    return emit(lists_[2], mixed_, mixed_, strip.count[2], out);
  }

 private:
  static constexpr int kListRoom = kColumns + kWordBits;  // appending writes whole vectors
  static constexpr uint32_t kColumnBytes = column_bytes(Paired);
  using Pairs = float[kColumns + 1][2];

  static WB_INLINE void store_pairs(float* to, Floats a, Floats b) {
    if constexpr (kLanes == 8) {  // AVX2 has no one shuffle that crosses its two halves like this
      interleave<1, 4>(a, b);
      interleave<4, 8>(a, b);
    } else {
      interleave<1, kLanes>(a, b);
    }
    store(to, a);
    store(to + kLanes, b);
  }

  // Sets each row's bits of non-zeros, and lays the weights out two by two.
  WB_INLINE void read_word(const float* values, int64_t stride, int first, uint32_t* row) {
    WB_UNROLL
    for (int i = 0; i < kWordBits; i += kLanes) {
      Floats v[kStripRows];
      WB_UNROLL
      for (int r = 0; r < kStripRows; r++) {
        v[r] = load(values + r * stride + first + i);
        if (rounds_) v[r] = to_nearest_bf16(v[r]);
        row[r] |= nonzero_lanes(v[r]) << i;
      }
      store_pairs(upper_[first + i], v[0], v[1]);
      store_pairs(lower_[first + i], v[2], v[3]);
      store_pairs(mixed_[first + i], v[0] + v[1], v[2] + v[3]);
    }
    odd_row_[first / kWordBits] = row[1] | row[3];
    lower_row_[first / kWordBits] = row[2] | row[3];
  }

  WB_INLINE void list_word(const uint32_t* row, int first, int (&size)[kPairings][2],
                           int& singles) {
    const uint32_t crowded = crowded_columns(row);
    WB_UNROLL
    for (int pairing = 0; pairing < kPairings; pairing++) {
      WB_UNROLL
      for (int side = 0; side < 2; side++) {
        const int* pair = kPairingRows[pairing] + 2 * side;
        const uint32_t both = row[pair[0]] & row[pair[1]];
        const uint32_t bits = pairing == 0 ? both | crowded : both & ~crowded;
        size[pairing][side] = append_bits(lists_[pairing][side], size[pairing][side], bits, first);
      }
    }
    singles = append_bits(singles_, singles, (row[0] ^ row[1] ^ row[2] ^ row[3]) & ~crowded, first);
  }

  // A column with one non-zero suits all three pairings: it goes where a partner is most wanted.
  // The choice is arithmetic, because a branch on it would be mispredicted.
  WB_INLINE void place_single(int column, int (&size)[kPairings][2]) {
    const int odd = odd_row_[column / kWordBits] >> column % kWordBits & 1;
    const int lower = lower_row_[column / kWordBits] >> column % kWordBits & 1;
    const int side[kPairings] = {lower, odd, lower ^ odd};
    int want[kPairings];
    WB_UNROLL
    for (int p = 0; p < kPairings; p++) want[p] = (size[p][1] - size[p][0]) * (1 - 2 * side[p]);
    const int last = (want[2] > want[0]) & (want[2] > want[1]);
    const int middle = (want[1] > want[0]) & !last;
    const int chosen[kPairings] = {1 - middle - last, middle, last};
    WB_UNROLL
    for (int p = 0; p < kPairings; p++) {
      lists_[p][0][size[p][0]] = lists_[p][1][size[p][1]] = column;
      size[p][0] += chosen[p] & !side[p];
      size[p][1] += chosen[p] & side[p];
    }
  }

  static WB_INLINE Matching* emit(const uint16_t (&lists)[2][kListRoom], const Pairs& left,
                                  const Pairs& right, int count, Matching* out) {
    for (int i = 0; i < count; i++) {
      const uint32_t a = lists[0][i], b = lists[1][i];
      store(out[i].weight, load<uint64_t>(left[a]));
      store(out[i].weight + 2, load<uint64_t>(right[b]));
      store(out[i].offsets, (a | b << 16) * kColumnBytes);
    }
    return out + count;
  }

  // The weights are bf16 numbers already, so the low half of each is zero.
  static WB_INLINE Twin* emit(const uint16_t (&lists)[2][kListRoom], const Pairs& left,
                              const Pairs& right, int count, Twin* out) {
    for (int i = 0; i < count; i++) {
      const uint64_t a = lists[0][2 * i], b = lists[1][2 * i];
      const uint64_t c = lists[0][2 * i + 1], d = lists[1][2 * i + 1];
      store(out[i].weight, load<uint64_t>(left[a]) >> 16 | load<uint64_t>(left[c]));
      store(out[i].weight + 2, load<uint64_t>(right[b]) >> 16 | load<uint64_t>(right[d]));
      store(out[i].offsets, (a | b << 16 | c << 32 | d << 48) * kColumnBytes);
    }
    return out + count;
  }

  const uint16_t zero_column_;
  const bool rounds_;
  // Rows 0 and 1; rows 2 and 3; and (0 + 1, 2 + 3). In pairings 1 and 2 a column has at most one
  // non-zero in each half, so the last serves both sides of both.
  alignas(kLineBytes) Pairs upper_ = {};
  alignas(kLineBytes) Pairs lower_ = {};
  alignas(kLineBytes) Pairs mixed_ = {};
  uint16_t lists_[kPairings][2][kListRoom], singles_[kListRoom];
  uint32_t odd_row_[kColumns / kWordBits], lower_row_[kColumns / kWordBits];
};

template <int kColumns>
struct Source : Weight {
  int block_columns;

  // Copies kStageRows rows of a block into `stage`, with zeros beyond the weight's last row.
  void copy(int64_t row, int64_t column, float* stage) const {
    const int height = extent(row, kStageRows, rows);
    const int width = extent(column, block_columns, columns);
    Weight::copy({row, height}, {column, width}, stage, kColumns);
    std::fill(stage + height * kColumns, stage + kStageRows * kColumns, 0.0f);
  }

  // Called for each strip of a chunk, to fetch as much again of what follows, in memory order.
  WB_INLINE void prefetch(int64_t first_row, int64_t column, int strip) const {
    constexpr int kBlockLines = kColumns / kLineFloats, kChunkLines = kTaskRows / kLineFloats;
    constexpr int kStripLines = kStripRows * kBlockLines;
    if (column_stride == 1) {
      const int64_t row = first_row + kStageRows + strip * kStripRows;
      for (int r = 0; r < kStripRows; r++) prefetch_to_l2<kBlockLines>(at(row + r, column));
    } else {
      constexpr int kRun = 8;
      static_assert(kStripLines % kRun == 0 && kChunkLines % kRun == 0);
      for (int line = strip * kStripLines; line < (strip + 1) * kStripLines; line += kRun) {
        prefetch_to_l2<kRun>(at(first_row + line % kChunkLines * kLineFloats,
                                column + block_columns + line / kChunkLines));
      }
    }
  }
};

template <bool Paired>
void pack_strips_from(const Weight& weight, int64_t first_row, int64_t block, Packed& packed) {
  constexpr int kColumns = StripPacker<Paired>::kColumns;
  const Source<kColumns> source{weight, packed.block_columns};
  const StripLayout layout(packed);
  const int64_t first_strip = layout.strip_index(block, first_row);
  const int64_t column = block * source.block_columns;
  const int64_t end_row = std::min(first_row + kTaskRows, source.rows);
  auto* const entries = reinterpret_cast<Entry<Paired>*>(packed.body() + layout.entries_offset());
  Strip* strip = reinterpret_cast<Strip*>(packed.body()) + first_strip;
  Entry<Paired>* out = entries + first_strip * layout.room;
  alignas(kLineBytes) float stage[kStageRows * kColumns] = {};
  StripPacker<Paired> packer(packed.block_columns, weight.rounds());
  for (int64_t row = first_row; row < end_row; row += kStageRows) {
    const bool in_place = source.lies_in_rows() && row + kStageRows <= source.rows &&
                          extent(column, source.block_columns, source.columns) == kColumns;
    if (!in_place) source.copy(row, column, stage);
    const float* values = in_place ? source.at(row, column) : stage;
    const int64_t stride = in_place ? source.row_stride : kColumns;
    for (int r = 0; r < extent(row, kStageRows, end_row); r += kStripRows, strip++) {
      source.prefetch(first_row, column, (row - first_row + r) / kStripRows);
      strip->first = out - entries;
      out = packer.pack(values + r * stride, stride, *strip, out);
    }
  }
}

}  // namespace

void pack_strips(const Weight& weight, Packed& packed, int threads) {
  const int64_t blocks = packed.blocks(), chunks = ceil_div(weight.rows, kTaskRows) * blocks;
#pragma omp parallel for schedule(static) num_threads(threads) if (chunks > 1)
  for (int64_t chunk = 0; chunk < chunks; chunk++) {
    with_pairing(packed.paired, [&](auto paired) {
      pack_strips_from<paired>(weight, chunk / blocks * kTaskRows, chunk % blocks, packed);
    });
  }
}

}  // namespace wb
