// The packed format for 2:4 and for blocks.
//
// A weight is cut into strips of 4 rows by one block of columns. Under 2:4t each column of a strip
// feeds two rows, and four rows fall into two pairs in only three ways:
//
//            pairing 0    pairing 1    pairing 2
//   row 0      a  .         a  .         a  .
//   row 1      b  .         .  c         .  c
//   row 2      .  c         b  .         .  d
//   row 3      .  d         .  d         b  .
//
// Two such columns, from anywhere in the strip, make a Matching {a, b, c, d}. A strip is three
// runs of matchings, one for each pairing, so the product needs no branch on the mask.
//
// Other masks fit too, at some cost. A column with one non-zero takes a zero as its partner, one
// with three or four fills both sides of a matching, and a side left over is all zeros.
//
// For paired tiles, two matchings of a run make a Twin, and an odd one out gets zeros for its twin.
#pragma once

#include "bits.h"
#include "packed.h"

namespace wb {

constexpr int kStripRows = 4;
constexpr int kPairings = 3;
constexpr int kPairingRows[kPairings][kStripRows] = {{0, 1, 2, 3}, {0, 2, 1, 3}, {0, 3, 1, 2}};
constexpr int kPanelTokens = kPanelVectors * kLanes;

struct Matching {
  float weight[kStripRows];
  uint16_t offsets[2];  // bytes from the start of the input tile to each side's column
};

struct Twin {
  Bf16 weight[kStripRows][2];
  uint16_t offsets[2][2];  // [matching][side]
};

template <bool Paired>
using Entry = std::conditional_t<Paired, Twin, Matching>;

// A paired tile's columns are half as long, so more of them stay in L1.
constexpr int most_block_columns(bool paired) {
  return paired ? std::max(128, kBlockColumns) : kBlockColumns;
}
constexpr uint32_t column_bytes(bool paired) {
  return cells_for(kPanelTokens, paired) * sizeof(float);
}
static_assert(most_block_columns(false) * column_bytes(false) <= UINT16_MAX);
static_assert(most_block_columns(true) * column_bytes(true) <= UINT16_MAX);

// The columns that feed three or four of a strip's rows, from each row's bits.
WB_INLINE uint32_t crowded_columns(const uint32_t* row) {
  return (row[0] & row[1] & (row[2] | row[3])) | (row[2] & row[3] & (row[0] | row[1]));
}

struct Strip {
  int64_t first;  // index of its first entry
  uint16_t count[kPairings];
};

// Every Strip, block by block, then room for the most entries that each can have.
struct StripLayout {
  int64_t strips, blocks, room, entry_bytes;

  explicit StripLayout(const Packed& packed)
      : strips(ceil_div(packed.rows, kStripRows)),
        blocks(packed.blocks()),
        room(packed.paired ? (packed.block_columns + kPairings) / 2 : packed.block_columns),
        entry_bytes(packed.paired ? sizeof(Twin) : sizeof(Matching)) {}

  int64_t strip_index(int64_t block, int64_t row) const {
    return block * strips + row / kStripRows;
  }
  int64_t entries_offset() const { return strips * blocks * sizeof(Strip); }
  int64_t bytes() const { return entries_offset() + strips * blocks * room * entry_bytes; }
};

void pack_strips(const Weight& weight, Packed& packed, int threads);
void multiply_strips(const Packed& packed, const Sweep& sweep);

}  // namespace wb
