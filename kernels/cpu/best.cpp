// The transposable N:M mask of the highest total score, exactly.
//
// In one tile this is a transport problem. Every row first takes its N best entries. Then, while a
// column holds too many, one is moved along the cheapest chain of swaps to a column with room:
//
//   column 0   1   2
//          x > .          a row gives up its entry in column 0 and takes that in column 1,
//              x > .      and another gives up column 1 for column 2
//
// Prices on rows and columns keep every swap's cost at or above zero, so Dijkstra finds the chain.
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <new>
#include <vector>

#include "api.h"
#include "simd.h"

namespace wb {
namespace {

constexpr double kFar = std::numeric_limits<double>::infinity();

// Never taller than wide, so that every row can be filled: a tall one is seen transposed.
struct Tile {
  const float* scores;
  uint8_t* mask;
  int height, width;
  int64_t row_stride, column_stride;

  int64_t at(int r, int c) const { return r * row_stride + c * column_stride; }
};

class Solver {
 public:
  Solver(int n, int m)
      : n_(n),
        m_(m),
        score_(size_t(m) * m),
        kept_(score_.size()),
        sorted_(m),
        load_(m),
        lines_(2 * m) {}

  void solve(const Tile& tile) {
    height_ = tile.height, width_ = tile.width;
    read(tile);
    fill_rows();
    for (int c = 0; c < width_; c++) {
      while (load_[c] > n_) move_one_from(c);
    }
    for (int r = 0; r < height_; r++) {
      for (int c = 0; c < width_; c++) tile.mask[tile.at(r, c)] = kept_[r * m_ + c];
    }
  }

 private:
  struct Line {
    double price, distance;
    int from;
    bool settled;
  };
  Line& column(int c) { return lines_[c]; }
  Line& row(int r) { return lines_[m_ + r]; }

  // Infinity becomes a number that outweighs all the finite ones together, and NaN a larger one.
  void read(const Tile& tile) {
    double total = 0;
    for (int r = 0; r < height_; r++) {
      for (int c = 0; c < width_; c++) {
        const double value = score_[r * m_ + c] = tile.scores[tile.at(r, c)];
        total += std::isfinite(value) ? std::fabs(value) : 0;
      }
    }
    const double huge = total > 0 ? 4 * total : 1;
    for (int r = 0; r < height_; r++) {
      for (int c = 0; c < width_; c++) {
        double& value = score_[r * m_ + c];
        value = std::isnan(value) ? huge * m_ * m_ : std::clamp(value, -huge, huge);
      }
    }
  }

  void fill_rows() {
    const int count = std::min(n_, width_);
    for (int c = 0; c < width_; c++) load_[c] = 0, column(c).price = 0;
    for (int r = 0; r < height_; r++) {
      const double* scores = &score_[r * m_];
      const auto first = sorted_.begin(), nth = first + (count - 1);
      std::nth_element(first, nth, std::copy_n(scores, width_, first), std::greater<>());
      const double cutoff = row(r).price = *nth;
      int ties = count;
      for (int c = 0; c < width_; c++) ties -= scores[c] > cutoff;
      for (int c = 0; c < width_; c++) {
        load_[c] += kept_[r * m_ + c] = scores[c] > cutoff || (scores[c] == cutoff && ties-- > 0);
      }
    }
  }

  // At least zero for a kept entry, and at most zero for any other.
  double surplus(int r, int c) { return score_[r * m_ + c] - column(c).price - row(r).price; }

  static void reach(Line& line, double distance, int from) {
    if (!line.settled && distance < line.distance) line.distance = distance, line.from = from;
  }

  int nearest() const {
    int best = 0;
    double least = kFar;
    for (int i = 0; i < 2 * m_; i++) {
      if (!lines_[i].settled && lines_[i].distance < least) least = lines_[best = i].distance;
    }
    return best;
  }

  // Returns the nearest column with room. There always is one, since the tile is not tall.
  int search(int start) {
    for (Line& line : lines_) line.distance = kFar, line.settled = false;
    column(start).distance = 0;
    for (int i = start; i >= m_ || load_[i] >= n_; i = nearest()) {
      const double here = lines_[i].distance;
      lines_[i].settled = true;
      if (i < m_) {
        for (int r = 0; r < height_; r++) {
          if (kept_[r * m_ + i]) reach(row(r), here + surplus(r, i), i);
        }
      } else {
        for (int r = i - m_, c = 0; c < width_; c++) {
          if (!kept_[r * m_ + c]) reach(column(c), here - surplus(r, c), r);
        }
      }
    }
    return nearest();
  }

  void move_one_from(int start) {
    const int end = search(start);
    const double length = column(end).distance;
    for (int i = 0; i < 2 * m_; i++) {
      if (lines_[i].settled) lines_[i].price += (i < m_ ? 1 : -1) * (length - lines_[i].distance);
    }
    for (int c = end; c != start;) {
      const int r = column(c).from;
      kept_[r * m_ + c] = 1;
      c = row(r).from;
      kept_[r * m_ + c] = 0;
    }
    load_[start]--, load_[end]++;
  }

  const int n_, m_;
  int height_ = 0, width_ = 0;
  std::vector<double> score_;
  std::vector<uint8_t> kept_;
  std::vector<double> sorted_;
  std::vector<int> load_;
  std::vector<Line> lines_;  // the columns, then the rows
};

// A whole 2:4 tile has only 90 masks, and trying them all on many tiles at once is faster.
constexpr int kSide = 4, kPairs = 6, kMasks = 90;
constexpr int kDoubles = kLanes / 2, kVectors = 4, kBatch = kVectors * kDoubles;
using Doubles = double __attribute__((vector_size(sizeof(Floats))));
constexpr int kPair[kPairs][2] = {{0, 1}, {0, 2}, {0, 3}, {1, 2}, {1, 3}, {2, 3}};
using PairOfEachRow = std::array<int, kSide>;

// In the order that lets the lowest row-major index win a tie.
constexpr std::array<PairOfEachRow, kMasks> all_masks() {
  std::array<PairOfEachRow, kMasks> masks{};
  for (int found = 0, code = 0; found < kMasks; code++) {
    PairOfEachRow pairs{};
    int load[kSide] = {};
    for (int r = kSide - 1, rest = code; r >= 0; r--, rest /= kPairs) {
      pairs[r] = rest % kPairs;
      for (const int c : kPair[pairs[r]]) load[c]++;
    }
    if (load[0] == 2 && load[1] == 2 && load[2] == 2) masks[found++] = pairs;
  }
  return masks;
}
constexpr auto kAllMasks = all_masks();

// Up to kBatch tiles side by side. Returns false, with nothing written, if a score is not finite.
bool try_all_masks(const float* scores, uint8_t* mask, int64_t stride, int tiles) {
  Doubles sums[kSide][kPairs][kVectors], zero_if_finite = {};
  for (int r = 0; r < kSide; r++) {
    double entries[kSide][kBatch] = {};
    for (int t = 0; t < tiles; t++) {
      for (int c = 0; c < kSide; c++) entries[c][t] = scores[r * stride + t * kSide + c];
    }
    for (int p = 0; p < kPairs; p++) {
      for (int v = 0; v < kVectors; v++) {
        sums[r][p][v] = load<Doubles>(&entries[kPair[p][0]][v * kDoubles]) +
                        load<Doubles>(&entries[kPair[p][1]][v * kDoubles]);
        zero_if_finite += 0 * sums[r][p][v];
      }
    }
  }
  for (int i = 0; i < kDoubles; i++) {
    if (zero_if_finite[i] != 0) return false;
  }
  Doubles best[kVectors], winner[kVectors] = {};
  std::fill_n(best, kVectors, Doubles{} - kFar);
  for (int k = 0; k < kMasks; k++) {
    const auto [a, b, c, d] = kAllMasks[k];
    WB_UNROLL
    for (int v = 0; v < kVectors; v++) {
      const Doubles sum = (sums[0][a][v] + sums[1][b][v]) + (sums[2][c][v] + sums[3][d][v]);
      winner[v] = sum > best[v] ? Doubles{} + double(k) : winner[v];
      best[v] = sum > best[v] ? sum : best[v];
    }
  }
  for (int r = 0; r < kSide; r++) {
    uint8_t* row = mask + r * stride;
    std::fill_n(row, kSide * tiles, 0);
    for (int t = 0; t < tiles; t++) {
      const int k = winner[t / kDoubles][t % kDoubles];
      for (const int c : kPair[kAllMasks[k][r]]) row[t * kSide + c] = 1;
    }
  }
  return true;
}

void solve_strip(const float* scores, uint8_t* mask, int height, int64_t columns, int n, int m) {
  Solver solver(n, m);
  for (int64_t first = 0; first < columns; first += m * kBatch) {
    const int span = extent(first, m * kBatch, columns);
    const int whole = n == 2 && m == kSide && height == kSide ? span / kSide : 0;
    const bool tried = whole && try_all_masks(scores + first, mask + first, columns, whole);
    for (int64_t c = first + (tried ? whole * kSide : 0); c < first + span; c += m) {
      const int width = extent(c, m, columns);
      solver.solve(height <= width ? Tile{scores + c, mask + c, height, width, columns, 1}
                                   : Tile{scores + c, mask + c, width, height, 1, columns});
    }
  }
}

}  // namespace
}  // namespace wb

int wb_best_mask(const float* scores, int64_t matrices, int64_t rows, int64_t columns, int n, int m,
                 uint8_t* mask, int threads) {
  using namespace wb;
  const int64_t strips = ceil_div(rows, m);
  int failed = 0;
#pragma omp parallel for schedule(static) num_threads(threads) reduction(| : failed)
  for (int64_t i = 0; i < matrices * strips; i++) {
    const int64_t row = i % strips * m, at = (i / strips * rows + row) * columns;
    try {
      solve_strip(scores + at, mask + at, extent(row, m, rows), columns, n, m);
    } catch (const std::bad_alloc&) {
      failed = 1;
    }
  }
  return failed;
}
