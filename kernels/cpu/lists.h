// The packed format for very sparse weights: for each row, a list of its non-zeros.
//
// A weight is cut into chunks of kChunkRows rows by kListColumns columns. A chunk's rows are stored
// from the shortest list to the longest, so that the processor can predict where each one ends:
//
//   row 0   a . b .       runs      {row 2, 0} {row 1, 1} {row 0, 2}
//   row 1   . c . .       values    c a b
//   row 2   . . . .       offsets   1 0 2, times the length of a column in the tile
#pragma once

#include "bits.h"
#include "packed.h"

namespace wb {

constexpr int kChunkRows = 64;
constexpr int kListTokens = kListVectors * kLanes;
constexpr int kWords = kListColumns / kWordBits;
// Offsets count pairs of floats, which an address can still scale for free.
constexpr uint32_t kListColumnUnits = kListTokens / 2;
static_assert(kListColumns <= UINT8_MAX && kListColumns % kWordBits == 0);

struct Run {
  uint8_t row, count;
};

struct Chunk {
  int64_t first;  // index of its first entry
  int entries;
  Run runs[kChunkRows];  // as many as the chunk has rows
};

// Every Chunk, then the values, then the offsets. The chunks of one band of rows fill their room
// from its start, and leave the rest untouched.
struct ListLayout {
  int64_t bands, blocks, room;

  ListLayout(int64_t rows, int64_t columns)
      : bands(ceil_div(rows, kChunkRows)),
        blocks(ceil_div(columns, kListColumns)),
        room(std::min<int64_t>(rows, kChunkRows) * columns) {}

  int64_t chunk_index(int64_t row, int64_t block) const {
    return row / kChunkRows * blocks + block;
  }
  int64_t values_offset() const { return bands * blocks * sizeof(Chunk); }
  int64_t offsets_offset() const { return values_offset() + bands * room * sizeof(float); }
  int64_t bytes() const { return offsets_offset() + bands * room * sizeof(uint16_t); }
};

struct Lists : ListLayout {
  Chunk* chunks;
  float* values;
  uint16_t* offsets;

  explicit Lists(const Packed& packed) : ListLayout(packed.rows, packed.columns) {
    char* body = const_cast<char*>(packed.body());
    chunks = reinterpret_cast<Chunk*>(body);
    values = reinterpret_cast<float*>(body + values_offset());
    offsets = reinterpret_cast<uint16_t*>(body + offsets_offset());
  }
};

// Calls work(std::integral_constant<int, V>) with a V that is just enough vectors for `tokens`.
template <int V = kListVectors, class Work>
WB_INLINE void with_vectors_for(int tokens, Work work) {
  constexpr int kFewer = V > 4 ? V - 2 : V / 2;
  if constexpr (V > 1) {
    if (tokens <= kFewer * kLanes) return with_vectors_for<kFewer>(tokens, work);
  }
  work(std::integral_constant<int, V>{});
}

// The address stays in one register, so that each load from it is base + constant.
WB_INLINE const float* column_at(const float* tile, uint32_t offset) {
  const auto* column = tile + 2 * size_t{offset};
  asm("" : "+r"(column));
  return column;
}

// Runs are out of order, so the processor cannot guess which row comes next.
constexpr int kRunsAhead = 2;

template <int V>
WB_INLINE void prefetch_row(const float* row) {
  WB_UNROLL
  for (int i = 0; i < V * kLanes; i += kLineFloats) __builtin_prefetch(row + i);
}

// A block's part of one row of a mask, as bits.
WB_INLINE void read_bits(const uint8_t* row, int columns, uint32_t* words) {
  uint8_t ragged[kListColumns];
  if (columns < kListColumns) {
    std::fill(std::copy_n(row, columns, ragged), ragged + kListColumns, 0);
    row = ragged;
  }
  WB_UNROLL
  for (int word = 0; word < kWords; word++) {
    uint32_t bits = 0;
    WB_UNROLL
    for (int i = 0; i < kWordBits; i += 8) {
      // The product moves the lowest bit of each byte into the highest byte.
      bits |= (load<uint64_t>(row + word * kWordBits + i) * 0x0102040810204080u >> 56) << i;
    }
    words[word] = bits;
  }
}

void pack_lists(const Weight& weight, Packed& packed, int threads);
// Lists the set entries of a contiguous mask, each with the value 0.
void pack_lists(const uint8_t* mask, Packed& packed, int threads);
void multiply_lists(const Packed& packed, const Sweep& sweep);

}  // namespace wb
