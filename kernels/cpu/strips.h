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
#pragma once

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
constexpr uint32_t kColumnBytes = kPanelTokens * sizeof(float);
static_assert(kBlockColumns * kColumnBytes <= UINT16_MAX);

struct Strip {
  int64_t first;  // index of its first matching
  uint16_t count[kPairings];
};

// Every Strip, block by block, then room for one matching for each of their columns.
struct StripLayout {
  int64_t strips, blocks;

  explicit StripLayout(const Packed& packed)
      : strips(ceil_div(packed.rows, kStripRows)), blocks(packed.blocks()) {}

  int64_t strip_index(int64_t block, int64_t row) const {
    return block * strips + row / kStripRows;
  }
  int64_t matchings_offset() const { return strips * blocks * sizeof(Strip); }
  int64_t bytes() const {
    return matchings_offset() + strips * blocks * kBlockColumns * sizeof(Matching);
  }
};

void pack_strips(const Weight& weight, Packed& packed, int threads);
// The tile has one more column, at kBlockColumns, which is all zeros.
void multiply_strips(const Packed& packed, const Sweep& sweep);

}  // namespace wb
