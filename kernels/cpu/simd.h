// Vectors of the widest size that the target has. All that depends on the instruction set is here.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define WB_INLINE inline __attribute__((always_inline))
#define WB_UNROLL _Pragma("GCC unroll 16")

namespace wb {

// kPanelVectors: 4 rows of this many accumulators, two weights and one input fill the registers.
// kBlockColumns: a tile of this many columns by kPanelVectors vectors stays in L1.
// kListVectors, kListColumns: the same two for lists, which hold one row of accumulators.
// kBandRows: this many rows of sums, each kPanelVectors vectors wide, stay in L2.
#if defined(__AVX512VBMI2__) && !defined(__znver4__)  // 48 KB of L1; tuned on Ice Lake
constexpr char kInstructionSet[] = "avx512";
constexpr int kLanes = 16, kPanelVectors = 6, kBlockColumns = 96, kBandRows = 1536;
constexpr int kListVectors = 8, kListColumns = 64;
#elif defined(__AVX512F__)           // 32 KB of L1; tuned on Skylake
constexpr char kInstructionSet[] = "avx512";
constexpr int kLanes = 16, kPanelVectors = 6, kBlockColumns = 64, kBandRows = 768;
constexpr int kListVectors = 8, kListColumns = 64;
#elif defined(WB_PORTABLE_16_LANES)  // for tests, where there is no AVX-512
constexpr char kInstructionSet[] = "generic";
constexpr int kLanes = 16, kPanelVectors = 6, kBlockColumns = 96, kBandRows = 1536;
constexpr int kListVectors = 8, kListColumns = 64;
#elif defined(__AVX2__)
constexpr char kInstructionSet[] = "avx2";
constexpr int kLanes = 8, kPanelVectors = 3, kBlockColumns = 192, kBandRows = 1536;
constexpr int kListVectors = 8, kListColumns = 96;
#elif defined(__aarch64__)
constexpr char kInstructionSet[] = "neon";
constexpr int kLanes = 4, kPanelVectors = 6, kBlockColumns = 256, kBandRows = 1536;
constexpr int kListVectors = 16, kListColumns = 128;
#else
constexpr char kInstructionSet[] = "generic";
constexpr int kLanes = 4, kPanelVectors = 2, kBlockColumns = 256, kBandRows = 1536;
constexpr int kListVectors = 8, kListColumns = 128;
#endif

constexpr int kLineBytes = 64;
constexpr int kLineFloats = kLineBytes / sizeof(float);

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How much of a piece of `size` that starts at `first` lies before `end`.
constexpr int extent(int64_t first, int64_t size, int64_t end) {
  return static_cast<int>(std::clamp<int64_t>(end - first, 0, size));
}

template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector = Floats>
WB_INLINE Vector load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
WB_INLINE void store(void* to, Vector v) {
  static_cast<Unaligned<Vector>*>(to)->value = v;
}

// Selecting by bits keeps a loop free of branches, so that it vectorises on every target.
WB_INLINE int32_t all_bits(bool condition) { return -static_cast<int32_t>(condition); }

WB_INLINE float choose(int32_t bits, float a, float b) {
  const int32_t chosen = (load<int32_t>(&a) & bits) | (load<int32_t>(&b) & ~bits);
  return load<float>(&chosen);
}

WB_INLINE Floats load_halves(const float* low, const float* high) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(WB_PORTABLE_16_LANES)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(high), 1);
#else
  Floats v;
  for (int i = 0; i < kLanes / 2; i++) v[i] = low[i], v[kLanes / 2 + i] = high[i];
  return v;
#endif
}

// to[i] = v[i], or += if `adds`, for the first `count` lanes. Touches nothing past them.
WB_INLINE void put_first(float* to, Floats v, int count, bool adds) {
#if defined(__AVX512F__)
  const __mmask16 lanes = (1u << count) - 1;
  _mm512_mask_storeu_ps(to, lanes, adds ? _mm512_maskz_loadu_ps(lanes, to) + v : v);
#else
  if (count == kLanes) return store(to, adds ? load(to) + v : v);
#if defined(__AVX2__) && !defined(WB_PORTABLE_16_LANES)
  const auto lanes = (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count);
  _mm256_maskstore_ps(to, lanes, adds ? _mm256_maskload_ps(to, lanes) + v : v);
#else
  for (int i = 0; i < count; i++) to[i] = adds ? to[i] + v[i] : v[i];
#endif
#endif
}

WB_INLINE Floats splat(float value) { return value - Floats{}; }

// Ice Lake was measured to sustain only 1.1 loads of 512 bits a cycle, broadcasts included.
// Skylake, before VBMI2, sustains more; those with bf16 instructions have other load ports.
#if defined(__AVX512VBMI2__) && !defined(__AVX512BF16__)
constexpr bool kLoadsAreScarce = true;
#else
constexpr bool kLoadsAreScarce = false;
#endif

// The float in the low half of `bits`, broadcast from an integer register and not from memory.
WB_INLINE Floats splat_bits(uint64_t bits) {
#if defined(__x86_64__)
  asm("" : "+r"(bits));
#endif
  return (Floats)(Ints{} + static_cast<int32_t>(bits));
}

// Stops the compiler from loading `v` again for each use: the inner loop has no load to spare.
WB_INLINE void keep_in_register([[maybe_unused]] Floats& v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#endif
}

// Stops the compiler from hoisting later loads, for which it has no registers.
WB_INLINE void keep_order() { asm volatile("" ::: "memory"); }

// Bit i is set if lane i is not zero. NaN is not zero.
WB_INLINE uint32_t nonzero_lanes(Floats v) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(v, Floats{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(v, Floats{}, _CMP_NEQ_UQ));
#else
  Ints places;
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) places[i] = 1 << i;
  const Ints bits = (v != 0) & places;
  uint32_t all = 0;
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) all |= bits[i];
  return all;
#endif
}

// The addresses need not be valid.
template <int Lines>
WB_INLINE void prefetch_to_l2(const float* first, int64_t stride = kLineFloats) {
  WB_UNROLL
  for (int i = 0; i < Lines; i++) __builtin_prefetch(first + i * stride, 0, 2);
}

// Writes past the caches, on x86. The caller must go on to write the whole line.
WB_INLINE void stream(float* to, Floats v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif defined(__AVX2__) && !defined(WB_PORTABLE_16_LANES)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

// Makes this thread's streamed writes visible to the others.
WB_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Writes lanes that hold 0 or 1 as kLanes bytes.
WB_INLINE void store_as_bytes(uint8_t* to, Ints v) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v));
#elif defined(__AVX2__)
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(words, words));
#else
  WB_UNROLL
  for (int i = 0; i < kLanes; i++) to[i] = v[i];
#endif
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, class Vector, int... I>
WB_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  using Lanes = decltype(a == b);
  return __builtin_shuffle(a, b, Lanes{Pick::lane(I)...});
#endif
}

// Interleaves runs of `Run` lanes from the low or the high half of each span of `Span` lanes.
template <int Run, int Span, int High>
struct Interleave {
  static constexpr int lane(int i) {
    const int run = i % Span / Run;
    return run % 2 * kLanes + i / Span * Span + High * Span / 2 + run / 2 * Run + i % Run;
  }
};

template <int Run, int Span, class Vector>
WB_INLINE void interleave(Vector& a, Vector& b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  const Vector low = shuffle<Interleave<Run, Span, 0>>(a, b, lanes);
  b = shuffle<Interleave<Run, Span, 1>>(a, b, lanes);
  a = low;
}

// Every other lane of a and b laid end to end.
struct Even {
  static constexpr int lane(int i) { return 2 * i; }
};

WB_INLINE Floats even_lanes(Floats a, Floats b) {
  return shuffle<Even>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is the sum of the lanes of v[i]. Overwrites the kLanes vectors.
template <int Run = 1>
WB_INLINE Floats lane_sums(Floats* v) {
  if constexpr (Run == kLanes) {
    return v[0];
  } else {
    WB_UNROLL
    for (int i = 0; i < kLanes / Run / 2; i++) {
      interleave<Run, std::max(4, 2 * Run)>(v[2 * i], v[2 * i + 1]);
      v[i] = v[2 * i] + v[2 * i + 1];
    }
    return lane_sums<2 * Run>(v);
  }
}

// Transposes each 4x4 square of four vectors. It is its own inverse.
template <class Vector>
WB_INLINE void transpose_quads(Vector* v) {
  interleave<1, 4>(v[0], v[1]);
  interleave<1, 4>(v[2], v[3]);
  interleave<2, 4>(v[0], v[2]);
  interleave<2, 4>(v[1], v[3]);
  std::swap(v[1], v[2]);
}

}  // namespace wb
