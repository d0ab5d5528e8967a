// Packs a weight into the layout of lists.h.
#include "bits.h"
#include "lists.h"

namespace wb {
namespace {

using Bits = uint32_t[kChunkRows][kWideColumns / kWordBits];
using Stage = float[kChunkRows * kWideColumns];

// A chunk's entries, in the weight itself if they lie there as whole words, and else in `stage`.
struct Values {
  const float* first;
  int64_t stride;

  Values(const Weight& w, Span rows, Span columns, Stage& stage)
      : first(w.at(rows.first, columns.first)), stride(w.row_stride) {
    if (w.lies_in_rows() && columns.size % kWordBits == 0) return;
    first = stage, stride = ceil_div(columns.size, kWordBits) * kWordBits;
    if (columns.size < stride) std::fill_n(stage, rows.size * stride, 0.0f);
    w.copy(rows, columns, stage, stride);
  }
};

// Called for each row of a chunk, to fetch as much of the next one.
WB_INLINE void prefetch_next(const Weight& w, Span rows, Span columns, int row) {
  const int64_t next = columns.first + columns.size;
  if (w.column_stride == 1) {
    for (int column = 0; column < columns.size; column += kWordBits) {
      prefetch_to_l2<kWordBits / kLineFloats>(w.at(rows.first + row, next + column));
    }
  } else {
    for (int column = row; column < columns.size; column += kChunkRows) {
      prefetch_to_l2<kChunkRows / kLineFloats>(w.at(rows.first, next + column));
    }
  }
}

// Returns how many it has set.
WB_INLINE int read_bits(const float* row, int words, uint32_t* to) {
  int count = 0;
  for (int word = 0; word < words; word++) {
    uint32_t bits = 0;
    WB_UNROLL
    for (int i = 0; i < kWordBits; i += kLanes) {
      bits |= nonzero_lanes(load(row + word * kWordBits + i)) << i;
    }
    to[word] = bits, count += __builtin_popcount(bits);
  }
  return count;
}

// A counting sort, by the length of each row's list.
void order_runs(const uint16_t* lengths, int rows, Chunk& chunk) {
  uint8_t place[kWideColumns + 2] = {};
  int longest = 0;
  chunk = {chunk.first};
  for (int r = 0; r < rows; r++) {
    place[lengths[r] + 1]++;
    chunk.entries += lengths[r], longest = std::max<int>(longest, lengths[r]);
  }
  for (int length = 1; length <= longest; length++) place[length] += place[length - 1];
  for (int r = 0; r < rows; r++) chunk.runs[place[lengths[r]]++] = {uint16_t(r), lengths[r]};
}

template <bool Paired>
void pack_chunk(const Weight& weight, Span rows, Span columns, const Packed& packed, Chunk& chunk) {
  constexpr int kUnit = cells_for(kListTokens, Paired) / kOffsetCells;
  const int words = ceil_div(columns.size, kWordBits);
  alignas(kLineBytes) Stage stage;
  const Values given(weight, rows, columns, stage);
  Bits bits;
  uint16_t lengths[kChunkRows];
  for (int r = 0; r < rows.size; r++) {
    prefetch_next(weight, rows, columns, r);
    const int count = read_bits(given.first + r * given.stride, words, bits[r]);
    lengths[r] = count + (Paired ? count % 2 : 0);
  }
  order_runs(lengths, rows.size, chunk);

  const Lists<Paired> lists(packed);
  auto* values = lists.values + chunk.first;
  uint16_t* offsets = lists.offsets + chunk.first;
  for (int i = 0; i < rows.size; i++) {
    const Run run = chunk.runs[i];
    const float* row = given.first + run.row * given.stride;
    uint16_t kept[kWideColumns + kWordBits];
    int size = 0;
    for (int word = 0; word < words; word++) {
      size = append_bits(kept, size, bits[run.row][word], word * kWordBits);
    }
    for (int j = 0; j < size; j++) {
      asm("" : "+r"(j));  // lists are too short to gain from a vectorised loop
      const float value = weight.rounds() ? to_nearest_bf16(row[kept[j]]) : row[kept[j]];
      if constexpr (Paired) {
        values[j].bits = load<uint32_t>(&value) >> 16;
      } else {
        values[j] = value;
      }
      offsets[j] = kept[j] * kUnit;
    }
    if (size < run.count) values[size] = {}, offsets[size] = packed.block_columns * kUnit;
    values += run.count, offsets += run.count;
  }
}

}  // namespace

// One thread packs a band of rows from end to end.
void pack_lists(const Weight& weight, Packed& packed, int threads) {
  const Lists<false> lists(packed);
#pragma omp parallel for schedule(static) num_threads(threads) if (lists.bands > 1)
  for (int64_t band = 0; band < lists.bands; band++) {
    const Span rows{band * kChunkRows, extent(band * kChunkRows, kChunkRows, packed.rows)};
    int64_t first = band * lists.room;
    for (int64_t block = 0; block < lists.blocks; block++) {
      Chunk& chunk = lists.chunks[lists.chunk_index(rows.first, block)];
      chunk.first = first;
      with_pairing(packed.paired, [&](auto paired) {
        pack_chunk<paired>(weight, rows, packed.columns_of(block), packed, chunk);
      });
      first += chunk.entries;
    }
  }
}

}  // namespace wb
