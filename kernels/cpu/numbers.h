// fp16 and bf16, converted to fp32 as they are loaded, and back as they are stored.
#pragma once

#include "api.h"
#include "simd.h"

namespace wb {

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr int bytes_of(int type) { return type == WB_FP32 ? 4 : 2; }

// Calls work with a number of the type that the caller named at run time.
template <class Work>
WB_INLINE auto with_type(int type, Work work) {
  return type == WB_FP32 ? work(float{}) : type == WB_BF16 ? work(Bf16{}) : work(Fp16{});
}

WB_INLINE Words load_words(const void* halves) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(halves));
#else
  return __builtin_convertvector(load<Halves>(halves), Words);
#endif
}

WB_INLINE void store_words(void* halves, Words words) {
  store(halves, __builtin_convertvector(words, Halves));
}

WB_INLINE Floats load_floats(const float* from) { return load(from); }
WB_INLINE Floats load_floats(const Bf16* from) { return (Floats)(load_words(from) << 16); }

WB_INLINE Floats load_floats(const Fp16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  // Moved into place, the exponent is 112 too small. A product mends that, for subnormals too.
  const Words bits = load_words(from), magnitude = (bits & 0x7fff) << 13;
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)((magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000)
                                                                                      << 16);
#endif
}

WB_INLINE void store_floats(float* to, Floats v) { store(to, v); }

// Of a float, or a vector of them. All rounding is to the nearest, and in a tie to the even one.
template <class Number>
WB_INLINE Number to_nearest_bf16(Number v) {
  using Bits = std::conditional_t<std::is_same_v<Number, float>, uint32_t, Words>;
  const Bits bits = load<Bits>(&v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  const Bits result = v != v ? Bits{} + 0x7fc00000 : rounded;
  return load<Number>(&result);
}

#if defined(__AVX512BF16__)
// The instructions that round take a subnormal number for zero, so those go the long way.
WB_INLINE uint32_t subnormal_lanes(Floats v) { return _mm512_fpclass_ps_mask(v, 0x20); }
#endif

WB_INLINE void store_floats(Bf16* to, Floats v) {
#if defined(__AVX512BF16__)
  if (!subnormal_lanes(v)) return store(to, _mm512_cvtneps_pbh(v));
#endif
  store_words(to, (Words)to_nearest_bf16(v) >> 16);
}

WB_INLINE void store_floats(Fp16* to, Floats v) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && defined(__F16C__)
  store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  // Beside 0.5, a float's last bit is worth what a subnormal's is.
  const Words bits = (Words)v & 0x7fffffff, subnormal = (Words)((Floats)bits + 0.5f) - 0x3f000000;
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words beyond = bits > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = bits >= 143u << 23 ? beyond : bits < 113u << 23 ? subnormal : normal;
  store_words(to, half | ((Words)v >> 16 & 0x8000));
#endif
}

// One number at a time, for ragged edges.
template <class From, class To>
WB_INLINE void convert(From from, To& to) {
  if constexpr (std::is_same_v<From, To>) {
    to = from;
  } else {
    const From given[kLanes] = {from};
    To made[kLanes];
    store_floats(made, load_floats(given));
    to = made[0];
  }
}

template <class From, class To>
WB_INLINE void convert(const From* from, int64_t count, To* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store_floats(to + i, load_floats(from + i));
  for (; i < count; i++) convert(from[i], to[i]);
}

}  // namespace wb
