// The packed format for very sparse weights: for each row, a list of its non-zeros.
//
// A weight is cut into chunks of kChunkRows rows by one block of columns. A chunk's rows are stored
// from the shortest list to the longest, so that the processor can predict where each one ends:
//
//   row 0   a . b .       runs      {row 2, 0} {row 1, 1} {row 0, 2}
//   row 1   . c . .       values    c a b
//   row 2   . . . .       offsets   1 0 2, times the length of a column in the tile
//
// Paired, the values are bf16, and a list of odd length ends with the tile's column of zeros.
#pragma once

#include "bits.h"
#include "packed.h"

namespace wb {

constexpr int kChunkRows = 64;
constexpr int kListTokens = kListVectors * kLanes;

// A narrow block's tile stays in L1, and the sums travel to L2 and back for each block. A wide
// one's is read from L2, and the sums stay in registers for longer, which suits short lists.
constexpr int kWideColumns = 384;
static_assert(kListColumns % kWordBits == 0 && kWideColumns % kWordBits == 0);

// Offsets count pairs of cells, which an address can still scale for free.
constexpr int kOffsetCells = 2;
static_assert(kWideColumns * kListTokens / kOffsetCells <= UINT16_MAX);

struct Run {
  uint16_t row, count;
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

  explicit ListLayout(const Packed& packed)
      : bands(ceil_div(packed.rows, kChunkRows)),
        blocks(packed.blocks()),
        room(std::min<int64_t>(packed.rows, kChunkRows) * (packed.columns + packed.columns % 2)) {}

  int64_t chunk_index(int64_t row, int64_t block) const {
    return row / kChunkRows * blocks + block;
  }
  int64_t values_offset() const { return bands * blocks * sizeof(Chunk); }
  int64_t offsets_offset() const { return values_offset() + bands * room * sizeof(float); }
  int64_t bytes() const { return offsets_offset() + bands * room * sizeof(uint16_t); }
};

template <bool Paired>
struct Lists : ListLayout {
  using Value = std::conditional_t<Paired, Bf16, float>;

  Chunk* chunks;
  Value* values;
  uint16_t* offsets;

  explicit Lists(const Packed& packed) : ListLayout(packed) {
    char* body = const_cast<char*>(packed.body());
    chunks = reinterpret_cast<Chunk*>(body);
    values = reinterpret_cast<Value*>(body + values_offset());
    offsets = reinterpret_cast<uint16_t*>(body + offsets_offset());
  }
};

// Calls work(std::integral_constant<int, V>) with a V that is just enough vectors for `cells`.
template <int V, class Work>
WB_INLINE void with_vectors_for(int cells, Work work) {
  constexpr int kFewer = V > 8 ? V - 4 : V > 4 ? V - 2 : V / 2;
  if constexpr (V > 1) {
    if (cells <= kFewer * kLanes) return with_vectors_for<kFewer>(cells, work);
  }
  work(std::integral_constant<int, V>{});
}

// The address stays in one register, so that each load from it is base + constant.
WB_INLINE const float* column_at(const float* tile, uint32_t offset) {
  const auto* column = tile + kOffsetCells * size_t{offset};
  asm("" : "+r"(column));
  return column;
}

void pack_lists(const Weight& weight, Packed& packed, int threads);
void multiply_lists(const Packed& packed, const Sweep& sweep);

}  // namespace wb
