// Packs a weight, or a mask, into the layout of lists.h.
#include "bits.h"
#include "lists.h"

namespace wb {
namespace {

using Bits = uint32_t[kChunkRows][kWords];
using Stage = float[kChunkRows * kListColumns];

// A chunk's entries, in the weight itself if they lie there as whole rows, and else in `stage`.
struct Values {
  const float* first;
  int64_t stride;

  Values(const Weight& w, Span rows, Span columns, Stage& stage)
      : first(w.at(rows.first, columns.first)), stride(w.row_stride) {
    if (w.lies_in_rows() && columns.size == kListColumns) return;
    if (columns.size < kListColumns) std::fill_n(stage, rows.size * kListColumns, 0.0f);
    w.copy(rows, columns, stage, kListColumns);
    first = stage, stride = kListColumns;
  }
};

// Called for each row of a chunk, to fetch as much of the next one.
WB_INLINE void prefetch_next(const Weight& w, Span rows, Span columns, int row) {
  const int64_t next = columns.first + kListColumns;
  if (w.column_stride == 1) {
    prefetch_to_l2<kListColumns / kLineFloats>(w.at(rows.first + row, next));
  } else {
    for (int column = row; column < kListColumns; column += kChunkRows) {
      prefetch_to_l2<kChunkRows / kLineFloats>(w.at(rows.first, next + column));
    }
  }
}

WB_INLINE void read_bits(const float* row, uint32_t* words) {
  WB_UNROLL
  for (int word = 0; word < kWords; word++) {
    uint32_t bits = 0;
    WB_UNROLL
    for (int i = 0; i < kWordBits; i += kLanes) {
      bits |= nonzero_lanes(load(row + word * kWordBits + i)) << i;
    }
    words[word] = bits;
  }
}

// A counting sort, by the length of each row's list.
void order_runs(const Bits& bits, int rows, Chunk& chunk) {
  uint8_t count[kChunkRows], place[kListColumns + 2] = {};
  int longest = 0;
  chunk = {chunk.first};
  for (int r = 0; r < rows; r++) {
    int length = 0;
    WB_UNROLL
    for (int word = 0; word < kWords; word++) length += __builtin_popcount(bits[r][word]);
    count[r] = length, place[length + 1]++;
    chunk.entries += length, longest = std::max(longest, length);
  }
  for (int length = 1; length <= longest; length++) place[length] += place[length - 1];
  for (int r = 0; r < rows; r++) chunk.runs[place[count[r]]++] = {uint8_t(r), count[r]};
}

// value(row, column) is that entry of the chunk.
template <class Value>
WB_INLINE void write_chunk(const Bits& bits, int rows, const Lists& lists, Chunk& chunk,
                           Value value) {
  order_runs(bits, rows, chunk);
  float* values = lists.values + chunk.first;
  uint16_t* offsets = lists.offsets + chunk.first;
  for (int i = 0; i < rows; i++) {
    const Run run = chunk.runs[i];
    uint16_t columns[kListColumns + kWordBits];
    int size = 0;
    WB_UNROLL
    for (int word = 0; word < kWords; word++) {
      size = append_bits(columns, size, bits[run.row][word], word * kWordBits);
    }
    for (int j = 0; j < run.count; j++) {
      asm("" : "+r"(j));  // lists are too short to gain from a vectorised loop
      *values++ = value(run.row, columns[j]);
      *offsets++ = columns[j] * kListColumnUnits;
    }
  }
}

// One thread packs a band of rows from end to end, by work(rows, columns, chunk).
template <class Work>
void pack_chunks(const Packed& packed, const Lists& lists, int threads, Work work) {
#pragma omp parallel for schedule(static) num_threads(threads) if (lists.bands > 1)
  for (int64_t band = 0; band < lists.bands; band++) {
    const Span rows{band * kChunkRows, extent(band * kChunkRows, kChunkRows, packed.rows)};
    int64_t first = band * lists.room;
    for (int64_t block = 0; block < lists.blocks; block++) {
      Chunk& chunk = lists.chunks[lists.chunk_index(rows.first, block)];
      chunk.first = first;
      work(rows, packed.columns_of(block), chunk);
      first += chunk.entries;
    }
  }
}

}  // namespace

void pack_lists(const Weight& weight, Packed& packed, int threads) {
  const Lists lists(packed);
  pack_chunks(packed, lists, threads, [&](Span rows, Span columns, Chunk& chunk) {
    alignas(kLineBytes) Stage stage;
    const Values values(weight, rows, columns, stage);
    Bits bits;
    for (int r = 0; r < rows.size; r++) {
      prefetch_next(weight, rows, columns, r);
      read_bits(values.first + r * values.stride, bits[r]);
    }
    write_chunk(bits, rows.size, lists, chunk,
                [=](int row, int column) { return values.first[row * values.stride + column]; });
  });
}

void pack_lists(const uint8_t* mask, Packed& packed, int threads) {
  const Lists lists(packed);
  pack_chunks(packed, lists, threads, [&](Span rows, Span columns, Chunk& chunk) {
    Bits bits;
    for (int r = 0; r < rows.size; r++) {
      read_bits(mask + (rows.first + r) * packed.columns + columns.first, columns.size, bits[r]);
    }
    write_chunk(bits, rows.size, lists, chunk, [](int, int) { return 0.0f; });
  });
}

}  // namespace wb
