// Writes a thread's patch into a packed operand. Values go straight from registers to memory.
// Metadata is scattered a byte at a time, so it is gathered in shared memory first.
#pragma once

#include "patch.h"

namespace wb {

// One row, or one column, of all eight tiles: which two of its four entries are written.
struct Line {
  uint32_t first, second;  // a nibble for each tile, holding 0 to 3
  bool overfull;

  // With fewer than two kept, the places left over are filled as torch's own conversion fills them.
  WB_ANYWHERE Line(const Keep& keep, int line) {
    const uint32_t a = keep.at[line_entry(line, 0)], b = keep.at[line_entry(line, 1)];
    const uint32_t c = keep.at[line_entry(line, 2)], d = keep.at[line_entry(line, 3)];
    const uint32_t both = a & b, neither = ~(a | b);
    first = two_bits(neither, ~a & b);
    second = two_bits(~both, both | neither | d);
    overfull = ((both & (c | d)) | (c & d & ~neither)) & kTileBits;
  }

  WB_ANYWHERE uint32_t nibbles() const { return first | second << 2; }

  // The two values of tile t, out of the four in (high, low).
  WB_ANYWHERE uint32_t pick(int t, uint32_t low, uint32_t high) const {
    return permute(low, high,
                   permute(selectors(first, t), selectors(second, t), 0x40 + t / 2 * 0x11));
  }

 private:
  static WB_ANYWHERE uint32_t two_bits(uint32_t high, uint32_t low) {
    return (high & kTileBits) >> 2 | (low & kTileBits) >> 3;
  }

  // For t's half of the tiles, a byte each: value i is bytes 2i and 2i + 1.
  static WB_ANYWHERE uint32_t selectors(uint32_t indices, int t) {
    return (indices >> t % 2 * 4 & 0x03030303) * 0x22 + 0x10101010;
  }
};

union BlockMetadata {
  uint8_t bytes[kBlockMetaBytes];
  uint16_t pairs[kBlockMetaBytes / 2];
  Words<4> vectors[kPatchThreads];
};
static_assert(sizeof(BlockMetadata) == kBlockMetaBytes);

// The place in a block's metadata of a patch's row r. The two terms set different bits.
WB_ANYWHERE unsigned inner_meta_byte(const Place& place, int r) {
  return meta_byte<unsigned>(kBlockSide, place.inner_row, place.inner_column) +
         meta_byte<unsigned>(kBlockSide, r, 0);
}

struct Operand {
  uint8_t* buffer;
  PackedLayout layout;

  template <int N>
  WB_ANYWHERE void write_values(const Place& place, int r, Words<N> values) const {
    uint8_t* corner = buffer + layout.value(place.row(), place.column());
    *reinterpret_cast<Words<N>*>(corner + layout.value(r, 0)) = values;
  }

  // Each thread copies 16 bytes.
  WB_ANYWHERE void finish(const Place& place, unsigned thread, const BlockMetadata& metadata,
                          bool overfull) const {
    constexpr unsigned kRunThreads = kPatchThreads * kRunColumns / kBlockSide;
    const int64_t column = place.block_column + thread / kRunThreads * kRunColumns;
    uint8_t* run = buffer + layout.metadata() + meta_byte(layout.rows, place.block_row, column);
    reinterpret_cast<Words<4>*>(run)[thread % kRunThreads] = metadata.vectors[thread];
    if (thread == 0) buffer[layout.flag(place.block_row, place.block_column)] = overfull;
  }
};

// Both of these return whether a line held more than two.

template <class Element>
WB_ANYWHERE bool write_rows(const Vector<Element>* rows, const Keep& keep, const Place& place,
                            const Operand& out, BlockMetadata& metadata) {
  bool overfull = false;
  WB_GPU_UNROLL
  for (int i = 0; i < kTileSide; i++) {
    const Line line(keep, i);
    overfull |= line.overfull;
    WB_GPU_UNROLL
    for (int down = 0; down < kPatchRows / kTileSide; down++) {
      const int r = down * kTileSide + i;
      const uint32_t* row = rows[r].at;
      out.write_values<2>(
          place, r, {line.pick(2 * down, row[0], row[1]), line.pick(2 * down + 1, row[2], row[3])});
      metadata.bytes[inner_meta_byte(place, r)] = line.nibbles() >> 8 * down;
    }
  }
  return overfull;
}

// `place` is the patch's place in W^T.
template <class Element>
WB_ANYWHERE bool write_columns(const Vector<Element>* rows, const Keep& keep, const Place& place,
                               const Operand& out, BlockMetadata& metadata) {
  bool overfull = false;
  WB_GPU_UNROLL
  for (int c = 0; c < kPatchColumns; c++) {
    const int across = c / kTileSide;
    const Line line(keep, kTileSide + c % kTileSide);
    overfull |= line.overfull;
    const uint32_t halves = c % 2 ? 0x7632 : 0x5410;
    Words<4> values;
    WB_GPU_UNROLL
    for (int down = 0; down < kPatchRows / kTileSide; down++) {
      const Vector<Element>* tile = rows + down * kTileSide;
      values.at[down] =
          line.pick(2 * down + across, permute(tile[0].at[c / 2], tile[1].at[c / 2], halves),
                    permute(tile[2].at[c / 2], tile[3].at[c / 2], halves));
    }
    out.write_values(place, c, values);
    const uint32_t spread = line.nibbles() >> 4 * across & 0x0f0f0f0f;
    metadata.pairs[inner_meta_byte(place, c) / 2] = permute(spread | spread >> 4, 0, 0x20);
  }
  return overfull;
}

}  // namespace wb
