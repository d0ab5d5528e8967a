// Selects by rank with no sort: two histograms, of 16 bits each, find the score at the cut.
#include <vector>

#include "api.h"
#include "tasks.h"

namespace wb {
namespace {

constexpr int kDigitBits = 16, kDigits = 1 << kDigitBits;
constexpr int kKeysAtOnce = 256;
constexpr uint32_t kSpareDigits = 64;  // no number has a high digit below this

// Integers in the order of the scores, with NaN highest and the two zeros equal. An entry that is
// no candidate ranks below all, and neighbours take different digits so that they count in
// parallel.
void make_keys(const float* __restrict scores, const uint8_t* __restrict among, int size,
               uint32_t* __restrict keys) {
  for (int i = 0; i < size; i++) {
    const float score = scores[i] + 0.0f;
    const int32_t bits = load<int32_t>(&score), candidate = all_bits(among[i] != 0);
    const uint32_t key = (bits ^ (bits >> 31 | INT32_MIN)) | all_bits(score != score);
    keys[i] = (key & candidate) | ((i % kSpareDigits << kDigitBits) & ~candidate);
  }
}

// Calls work(first, keys, count) for each piece, in order.
template <class Work>
WB_INLINE void each_piece(const float* scores, const uint8_t* among, int64_t size, Work work) {
  uint32_t keys[kKeysAtOnce];
  for (int64_t first = 0; first < size; first += kKeysAtOnce) {
    const int count = extent(first, kKeysAtOnce, size);
    make_keys(scores + first, among + first, count, keys);
    work(first, keys, count);
  }
}

// The digit in which the `room` highest end. Takes from `room` those of the digits above it.
uint32_t digit_at_cut(const std::vector<int64_t>& counts, int64_t& room) {
  uint32_t digit = kDigits - 1;
  for (; digit > 0 && counts[digit] < room; digit--) room -= counts[digit];
  return digit;
}

template <class Test>
WB_INLINE bool any_key(const uint32_t* keys, int count, Test test) {
  uint32_t found = 0;
  for (int i = 0; i < count; i++) found |= test(keys[i]);
  return found;
}

}  // namespace
}  // namespace wb

int wb_top(const float* scores, const uint8_t* among, int64_t size, int64_t count, uint8_t* mask) {
  using namespace wb;
  return unless_out_of_memory([&] {
    std::vector<int64_t> counts(kDigits);
    each_piece(scores, among, size, [&](int64_t, const uint32_t* keys, int n) {
      for (int i = 0; i < n; i++) counts[keys[i] >> kDigitBits]++;
    });
    int64_t room = count;
    const uint32_t high = digit_at_cut(counts, room);
    const auto near_cut = [high](uint32_t key) { return key >> kDigitBits == high; };
    std::fill(counts.begin(), counts.end(), 0);
    each_piece(scores, among, size, [&](int64_t, const uint32_t* keys, int n) {
      if (!any_key(keys, n, near_cut)) return;
      for (int i = 0; i < n; i++) {
        if (near_cut(keys[i])) counts[keys[i] % kDigits]++;
      }
    });
    const uint32_t cut = high << kDigitBits | digit_at_cut(counts, room);
    each_piece(scores, among, size, [&](int64_t first, const uint32_t* keys, int n) {
      uint8_t* __restrict const own = mask + first;
      for (int i = 0; i < n; i++) own[i] = keys[i] > cut;
      if (!room || !any_key(keys, n, [cut](uint32_t key) { return key == cut; })) return;
      for (int i = 0; i < n && room; i++) {
        if (keys[i] == cut) own[i] = 1, room--;
      }
    });
    return 0;
  });
}
