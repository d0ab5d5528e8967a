// Turns words of bits into lists of their positions.
#pragma once

#include "simd.h"

namespace wb {

constexpr int kWordBits = 32;  // appending may write this many entries past the new size

using EightColumns = uint16_t __attribute__((vector_size(16)));

#if defined(__AVX512VBMI2__)

// Appends first + i for each set bit i, with no branch on the bits. Returns the new size.
WB_INLINE int append_bits(uint16_t* list, int size, uint32_t bits, uint16_t first) {
  using Word = uint16_t __attribute__((vector_size(2 * kWordBits)));
  constexpr Word positions = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                              16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  store(list + size, _mm512_maskz_compress_epi16(bits, (__m512i)(positions + first)));
  return size + __builtin_popcount(bits);
}

#else

// For each byte, the positions of its set bits.
struct BitPositions {
  uint16_t of[256][8] = {};
  constexpr BitPositions() {
    for (int byte = 0; byte < 256; byte++) {
      for (int bit = 0, found = 0; bit < 8; bit++) {
        if (byte >> bit & 1) of[byte][found++] = bit;
      }
    }
  }
};
inline constexpr BitPositions kBitPositions;

WB_INLINE int append_bits(uint16_t* list, int size, uint32_t bits, uint16_t first) {
  WB_UNROLL
  for (int shift = 0; shift < kWordBits; shift += 8) {
    const uint32_t byte = bits >> shift & 0xff;
    store(list + size, load<EightColumns>(kBitPositions.of[byte]) + uint16_t(first + shift));
    size += __builtin_popcount(byte);
  }
  return size;
}

#endif

}  // namespace wb
