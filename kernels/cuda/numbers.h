// The three number formats, handled as raw 32-bit words so that they stay packed in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "../common/tile_rule.h"
#include "api.h"

// A GPU keeps an array in registers only if every index is a constant.
#ifdef __CUDA_ARCH__
#define WB_GPU_UNROLL _Pragma("unroll")
#else
#define WB_GPU_UNROLL
#endif

namespace wb {

template <class To, class From>
WB_ANYWHERE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// kInfinity is the format's infinity with its sign bit at bit 31. pair() rounds two floats.
struct Fp16 {
  using Scalar = __half;
  static constexpr int32_t kInfinity = 0x7c000000;
  static WB_ANYWHERE uint32_t pair(float low, float high) {
    return same_bits<uint32_t>(__floats2half2_rn(low, high));
  }
};

struct Bf16 {
  using Scalar = __nv_bfloat16;
  static constexpr int32_t kInfinity = 0x7f800000;
  static WB_ANYWHERE uint32_t pair(float low, float high) {
    return same_bits<uint32_t>(__floats2bfloat162_rn(low, high));
  }
};

struct Fp32 {
  using Scalar = float;
  static constexpr int32_t kInfinity = 0x7f800000;
};

// What one vector instruction moves, or two.
template <int N>
struct alignas(N < 4 ? 4 * N : 16) Words {
  uint32_t at[N];
};

constexpr int kVectorSize = 8;

// Eight consecutive numbers.
template <class Format>
struct Vector : Words<kVectorSize * sizeof(typename Format::Scalar) / 4> {
  static constexpr bool kWide = std::is_same_v<Format, Fp32>;

  // Number i, with its sign at bit 31.
  WB_ANYWHERE int32_t bits(int i) const {
    if constexpr (kWide) {
      return this->at[i];
    } else {
      return i % 2 ? this->at[i / 2] & 0xffff0000u : this->at[i / 2] << 16;
    }
  }

  WB_ANYWHERE float value(int i) const {
    if constexpr (std::is_same_v<Format, Fp16>) {
      return __half2float(same_bits<__half>(static_cast<uint16_t>(bits(i) >> 16)));
    } else {
      return same_bits<float>(bits(i));
    }
  }

  static WB_ANYWHERE Vector round(const float (&values)[kVectorSize]) {
    Vector rounded;
    WB_GPU_UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      if constexpr (kWide) {
        rounded.at[i] = same_bits<uint32_t>(values[i]);
      } else if (i % 2) {
        rounded.at[i / 2] = Format::pair(values[i - 1], values[i]);
      }
    }
    return rounded;
  }

  template <class To>
  WB_ANYWHERE Vector<To> as() const {
    if constexpr (std::is_same_v<To, Format>) {
      return *this;
    } else {
      float values[kVectorSize];
      WB_GPU_UNROLL
      for (int i = 0; i < kVectorSize; i++) values[i] = value(i);
      return Vector<To>::round(values);
    }
  }
};

// Byte i of the result is the byte of (high, low) that nibble i of `selector` names, from 0 to 7.
// With 8 added, it is that byte's top bit, repeated.
WB_ANYWHERE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const uint32_t byte = (selector & 4 ? high : low) >> selector % 4 * 8 & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
#endif
  return result;
}

WB_ANYWHERE constexpr int64_t ceil_div(int64_t size, int64_t unit) {
  return (size + unit - 1) / unit;
}

// These call work with the formats that the caller named at run time.

template <class Work>
const char* with_element(int type, Work work) {
  return type == WB_FP16 ? work(Fp16{}) : type == WB_BF16 ? work(Bf16{}) : "unknown element type";
}

template <class Work>
const char* with_format(int type, Work work) {
  return type == WB_FP32 ? work(Fp32{}) : with_element(type, work);
}

template <class Work>
const char* with_source_and_element(int source, int element, Work work) {
  if (source != element && source != WB_FP32) return "the weight is neither fp32 nor as x is";
  return with_element(element,
                      [&](auto to) { return source == element ? work(to, to) : work(Fp32{}, to); });
}

}  // namespace wb
