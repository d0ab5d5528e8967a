// y = W x for one token, on a compressed matrix. The lanes hold a row's entries, and x is brought
// to them: by a shuffle where their columns lie close, and else one by one.
//
// Memory sets the speed. So a matrix with two entries in every four columns is read with `quarters`
// of two bits (fours.h) and not with its indices. Each row has runs of its own, and x is sorted
// into the even and the odd fours:
//
//   entries   a b c d | e f g h
//   even      0 to 3  | 8 to 11      for a, b, e and f
//   odd       4 to 7  | 12 to 15     for c, d, g and h
#include <vector>

#include "compressed.h"
#include "fours.h"
#include "tasks.h"

namespace wb {
namespace {

constexpr int64_t kLeastSharedEntries = 1 << 14;
constexpr int kWidestWindow = 4;  // vectors, which is enough for 1:4 and 2:8

WB_INLINE Words load_indices(const uint16_t* indices) { return load_words(indices); }
WB_INLINE Words load_indices(const uint32_t* indices) { return load<Words>(indices); }

template <class Index, int... Lane>
WB_INLINE Floats scattered(const float* x, const Index* indices,
                           std::integer_sequence<int, Lane...>) {
  constexpr int kBits = 8 * sizeof(Index), kInWord = sizeof(uint64_t) / sizeof(Index);
  return Floats{
      x[Index(load<uint64_t>(indices + Lane / kInWord * kInWord) >> Lane % kInWord * kBits)]...};
}

// Whether the columns of a vector of entries lie within so many vectors of x.
template <int Window, class Index>
WB_INLINE bool lie_close(const Index* indices) {
  return indices[kLanes - 1] - indices[0] < Window * kLanes;
}

#if defined(__AVX2__) && !defined(WB_PORTABLE_16_LANES)
template <int Window>
WB_INLINE Floats from_window(const float* x, Words lanes) {
#if defined(__AVX512F__)
  if constexpr (Window == 2) {
    return _mm512_permutex2var_ps(load(x), (__m512i)lanes, load(x + kLanes));
#else
  if constexpr (Window == 1) {
    return _mm256_permutevar8x32_ps(load(x), (__m256i)lanes);
#endif
  } else {
    constexpr int kHalf = Window / 2 * kLanes, kToSign = __builtin_clz(kHalf);
    const Floats low = from_window<Window / 2>(x, lanes);
    const Floats high = from_window<Window / 2>(x + kHalf, lanes);
    return (Ints)(lanes << kToSign) < 0 ? high : low;
  }
}
#endif

// x has kWidestWindow vectors to spare at its end. With a Window of 0, none is tried.
template <int Window, class Index>
WB_INLINE Floats inputs_of(const float* x, const Index* indices) {
#if defined(__AVX2__) && !defined(WB_PORTABLE_16_LANES)
  if constexpr (Window > 0) {
    if (const uint32_t first = indices[0]; lie_close<Window>(indices)) {
      return from_window<Window>(x + first, load_indices(indices) - first);
    }
  }
#endif
  return scattered(x, indices, std::make_integer_sequence<int, kLanes>{});
}

template <class Index>
float dot_short_row(const Index* indices, const float* values, int count, const float* x) {
  float sums[4] = {};
  int at = 0;
  for (; at + 4 <= count; at += 4) {
    WB_UNROLL
    for (int i = 0; i < 4; i++) sums[i] += values[at + i] * x[indices[at + i]];
  }
  for (; at < count; at++) sums[0] += values[at] * x[indices[at]];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

WB_INLINE float total_of(Floats sums) {
  float parts[kLanes];
  store(parts, sums);
  WB_UNROLL
  for (int half = kLanes / 2; half; half /= 2) {
    WB_UNROLL
    for (int lane = 0; lane < half; lane++) parts[lane] += parts[lane + half];
  }
  return parts[0];
}

// Of at least kLanes entries.
template <int Window, class Index>
float dot_row(const Index* indices, const float* values, int64_t count, const float* x) {
  constexpr int kAhead = 2048;  // entries
  Floats sums{};
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    __builtin_prefetch(values + at + kAhead), __builtin_prefetch(indices + at + kAhead);
    sums += load(values + at) * inputs_of<Window>(x, indices + at);
  }
  if (at < count) {  // the last kLanes, less those that are done
    Ints lanes;
    for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
    const int64_t back = count - kLanes;
    const Floats terms = load(values + back) * inputs_of<Window>(x, indices + back);
    sums += (Floats)((Ints)terms & (lanes >= int32_t(at - back)));
  }
  return total_of(sums);
}

int64_t quarters_in_row(int64_t columns) {
  return ceil_div(columns / 2, kRunVectors * kLanes) * kLanes;
}

// For each vector of entries, a vector of the even fours and one of the odd.
std::vector<Floats> sorted_fours(const float* x, int64_t columns) {
  std::vector<Floats> sorted(columns / (2 * kLanes) * 2);
  for (int64_t four = 0; four < int64_t(sorted.size()) * kLanes / 4; four++) {
    auto* to = reinterpret_cast<float*>(&sorted[four / (kLanes / 2) * 2 + four % 2]);
    std::copy_n(x + 4 * four, 4, to + four % (kLanes / 2) / 2 * 4);
  }
  return sorted;
}

float dot_in_fours(const uint32_t* quarters, const float* values, int64_t vectors,
                   const Floats* x) {
  constexpr int kAhead = 1024;  // entries
  Ints of_even;
  for (int lane = 0; lane < kLanes; lane++) of_even[lane] = all_bits(lane % 4 < 2);
  Floats sums[2] = {};
  for (; vectors > 0; vectors -= kRunVectors, quarters += kLanes) {
    Words own = load<Words>(quarters);
    WB_UNROLL
    for (int v = 0; v < kRunVectors; v++, own >>= 2, values += kLanes, x += 2) {
      if (v == vectors) break;
      __builtin_prefetch(values + kAhead, 0, 2);
      sums[v % 2] += load(values) * (of_even ? pick_in_fours(x[0], own) : pick_in_fours(x[1], own));
    }
  }
  return total_of(sums[0] + sums[1]);
}

}  // namespace
}  // namespace wb

int64_t wb_compressed_quarters_words(int64_t rows, int64_t columns) {
  return rows * wb::quarters_in_row(columns);
}

int wb_compressed_quarters(int64_t rows, int64_t columns, const int32_t* offsets,
                           const void* indices, uint32_t* quarters) {
  using namespace wb;
  return with_compressed(rows, columns, offsets, indices, [&](const auto& matrix) {
    for (int64_t row = 0; row < rows; row++, quarters += quarters_in_row(columns)) {
      if (offsets[row + 1] - offsets[row] != columns / 2) return 0;
      std::fill_n(quarters, quarters_in_row(columns), 0);
      for (int64_t i = 0; i < columns / 2; i++) {
        const uint32_t column = matrix.indices[offsets[row] + i];
        if (column / 4 != i / 2) return 0;
        const int64_t vector = i / kLanes, word = vector / kRunVectors * kLanes + i % kLanes;
        quarters[word] |= column % 4 << vector % kRunVectors * 2;
      }
    }
    return 1;
  });
}

int wb_compressed_vector_product(const void* x, int type, int64_t rows, int64_t columns,
                                 const int32_t* offsets, const void* indices, const float* values,
                                 const uint32_t* quarters, const float* bias, void* y,
                                 int threads) {
  using namespace wb;
  return unless_out_of_memory([&] {
    std::vector<float> wide(columns + kWidestWindow * kLanes), sums(rows);
    with_type(type, [&](auto number) {
      convert(static_cast<const decltype(number)*>(x), columns, wide.data());
    });
    const auto fours = sorted_fours(wide.data(), quarters ? columns : 0);
    const int64_t vectors = fours.size() / 2, rest = vectors * kLanes;
    with_compressed(rows, columns, offsets, indices, [&](const auto& matrix) {
#pragma omp parallel for schedule(static) \
    num_threads(threads) if (offsets[rows] > kLeastSharedEntries)
      for (int64_t row = 0; row < rows; row++) {
        const int32_t first = offsets[row], count = offsets[row + 1] - first;
        const auto* own = matrix.indices + first;
        if (quarters) {
          const uint32_t* runs = quarters + row * quarters_in_row(columns);
          sums[row] = dot_in_fours(runs, values + first, vectors, fours.data()) +
                      dot_short_row(own + rest, values + first + rest, count - rest, wide.data());
        } else if (count >= kLanes && lie_close<2>(own)) {  // asking for every vector costs a fifth
          sums[row] = dot_row<2>(own, values + first, count, wide.data());
        } else if (count >= kLanes && int64_t{count} * kWidestWindow >= columns) {
          sums[row] = dot_row<kWidestWindow>(own, values + first, count, wide.data());
        } else if (count >= 4 * kLanes) {
          sums[row] = dot_row<0>(own, values + first, count, wide.data());
        } else {
          sums[row] = dot_short_row(own, values + first, count, wide.data());
        }
        if (bias) sums[row] += bias[row];
      }
    });
    with_type(type,
              [&](auto number) { convert(sums.data(), rows, static_cast<decltype(number)*>(y)); });
    return 0;
  });
}
