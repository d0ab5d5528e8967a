// bf16 dot products: each lane multiplies two pairs of bf16 numbers, and adds both to an fp32 sum.
//
// A tile is made of 32-bit cells. A cell is one float, or in a paired tile two tokens in bf16.
// The weight gradient sums over tokens, and takes such cells as they are. The other two products
// sum over columns, so they zip two columns into cells of one token each. Tokens are stored in the
// order that this undoes, here for 8 lanes:
//
//   a column      0 1 2 3 8 9 10 11 | 4 5 6 7 12 13 14 15
//   two, zipped   00 11 22 33 | 44 55 66 77     and     88 99 ... 15 15
#pragma once

#include "numbers.h"

namespace wb {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

#if defined(WB_EMULATE_BF16)  // for tests, where there is no such instruction

constexpr bool kHasPairs = true;

// As x86 does it: the high halves first, and anything subnormal counts as zero.
WB_INLINE Floats add_pairs(Floats sums, Floats a, Floats b) {
  const auto normal = [](Words bits) { return (Floats)(bits & 0x7f800000 ? bits : Words{}); };
  sums = normal((Words)(sums + normal((Words)a & 0xffff0000) * normal((Words)b & 0xffff0000)));
  return normal((Words)(sums + normal((Words)a << 16) * normal((Words)b << 16)));
}

// Processors with AMX have the instruction too, but at half the rate of their fp32 multiply-add.
#elif defined(__AVX512BF16__) && !defined(__AMX_BF16__)

constexpr bool kHasPairs = true;

WB_INLINE Floats add_pairs(Floats sums, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)

constexpr bool kHasPairs = true;

WB_INLINE Floats add_pairs(Floats sums, Floats a, Floats b) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

#else

constexpr bool kHasPairs = false;

Floats add_pairs(Floats sums, Floats a, Floats b);  // nothing that calls it is compiled

#endif

// Whether a product on numbers of this type runs on paired tiles.
constexpr bool is_paired(int type) { return kHasPairs && type == WB_BF16; }

// Calls work(std::bool_constant<paired>), and compiles only what this processor can run.
template <class Work>
WB_INLINE auto with_pairing([[maybe_unused]] bool paired, Work work) {
  if constexpr (kHasPairs) {
    if (paired) return work(std::true_type{});
  }
  return work(std::false_type{});
}

// The cells of a tile's column of so many tokens, in whole vectors.
constexpr int cells_for(int tokens, bool paired) {
  return ceil_div(tokens, paired ? 2 * kLanes : kLanes) * kLanes;
}

template <bool Paired>
WB_INLINE Floats multiply_add(Floats sums, Floats a, Floats b) {
  if constexpr (Paired) return add_pairs(sums, a, b);
  return sums + a * b;
}

// A cell is not always a number, and so is broadcast as bits.
WB_INLINE Floats splat_cell(const void* cell) { return (Floats)(Words{} + load<uint32_t>(cell)); }

template <class Pick>
WB_INLINE Floats shuffle_shorts(Floats a, Floats b) {
  return (Floats)shuffle<Pick>((Shorts)a, (Shorts)b, std::make_integer_sequence<int, 2 * kLanes>{});
}

template <int High>
struct Zip {
  static constexpr int lane(int i) { return i % 2 * 2 * kLanes + i / 8 * 8 + High * 4 + i % 8 / 2; }
};

// The first or the second kLanes tokens of two columns.
template <int High>
WB_INLINE Floats zip(Floats a, Floats b) {
  return shuffle_shorts<Zip<High>>(a, b);
}

template <int High>
struct Narrow {
  static constexpr int lane(int i) { return i / 4 % 2 * 2 * kLanes + i / 8 * 8 + i % 4 * 2 + High; }
};

// A paired tile's vector, from the low or the high halves of two vectors of kLanes tokens.
template <int High>
WB_INLINE Floats narrow(Floats first, Floats second) {
  return shuffle_shorts<Narrow<High>>(first, second);
}

struct Alternate {
  static constexpr int lane(int i) { return i % 2 * kLanes + i / 2; }
};

// Each cell holds a lane of `low` and the same lane of `high`, in bf16.
WB_INLINE Floats rounded_pairs(Floats low, Floats high) {
#if defined(__AVX512BF16__)
  if (!(subnormal_lanes(low) | subnormal_lanes(high))) {
    const auto halves = (Floats)_mm512_cvtne2ps_pbh(high, low);
    return shuffle_shorts<Alternate>(halves, halves);
  }
#endif
  return (Floats)((Words)to_nearest_bf16(low) >> 16 | (Words)to_nearest_bf16(high));
}

}  // namespace wb
