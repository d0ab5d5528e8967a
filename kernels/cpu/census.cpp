// The counts and sums behind the mask statistics, a piece of a row at a time.
#include <cmath>

#include "api.h"
#include "simd.h"

namespace wb {
namespace {

// The places in `totals`.
enum {
  kNonZeros,
  kKept,
  kFlips,
  kEver,
  kFirst,
  kShared,
  kMagnitudeInside,
  kMagnitude,
  kEnergyInside,
  kEnergy
};
constexpr int kPiece = 2048;  // few enough for sums in a float, and for counts in 16 bits

// Returns the number of non-zeros.
int count_values(const float* __restrict weight, const float* __restrict latent,
                 const uint8_t* __restrict mask, int size, uint8_t* __restrict live,
                 double* totals) {
  float dense[kPiece], inside[kPiece];
  int non_zeros = 0;
  for (int i = 0; i < size; i++) {
    non_zeros += weight[i] != 0, live[i] |= weight[i] != 0;
    dense[i] = std::fabs(choose(all_bits((mask[i] == 0) & (weight[i] == 0)), latent[i], weight[i]));
    inside[i] = choose(all_bits(mask[i] != 0), dense[i], 0.0f);
  }
  float magnitude_inside = 0, magnitude = 0, energy_inside = 0, energy = 0;
#pragma omp simd reduction(+ : magnitude_inside, magnitude, energy_inside, energy)
  for (int i = 0; i < size; i++) {
    magnitude_inside += inside[i], energy_inside += inside[i] * inside[i];
    magnitude += dense[i], energy += dense[i] * dense[i];
  }
  totals[kMagnitudeInside] += magnitude_inside, totals[kEnergyInside] += energy_inside;
  totals[kMagnitude] += magnitude, totals[kEnergy] += energy;
  totals[kNonZeros] += non_zeros;
  return non_zeros;
}

void count_bits(const uint8_t* mask, const uint8_t* previous, const uint8_t* history, int size,
                double* totals) {
  uint16_t kept = 0, flips = 0, ever = 0, first = 0, shared = 0;
  for (int i = 0; i < size; i++) {
    kept += mask[i], flips += mask[i] ^ previous[i], ever += history[i] & 1;
    first += history[i] >> 1, shared += history[i] >> 1 & mask[i];
  }
  totals[kKept] += kept, totals[kFlips] += flips, totals[kEver] += ever;
  totals[kFirst] += first, totals[kShared] += shared;
}

// A ragged last group is left out.
WB_INLINE void count_groups(const uint8_t* mask, int64_t size, int width, int64_t* groups) {
  for (int64_t at = 0; at + width <= size; at += width) {
    int code = 0;
    for (int i = 0; i < width; i++) code = code << 1 | mask[at + i];
    groups[code]++;
  }
}

}  // namespace
}  // namespace wb

void wb_census(const float* weight, const float* latent, const uint8_t* mask,
               const uint8_t* previous, const uint8_t* history, int64_t rows, int64_t columns,
               int width, double* totals, int64_t* groups, uint8_t* live_rows,
               uint8_t* live_columns) {
  using namespace wb;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < columns; column += kPiece) {
      const int64_t at = row * columns + column;
      const int size = extent(column, kPiece, columns);
      live_rows[row] |= count_values(weight + at, latent + at, mask + at, size,
                                     live_columns + column, totals) > 0;
      count_bits(mask + at, previous + at, history + at, size, totals);
    }
    if (width == 4) {  // the usual one, unrolled
      count_groups(mask + row * columns, columns, 4, groups);
    } else {
      count_groups(mask + row * columns, columns, width, groups);
    }
  }
}
