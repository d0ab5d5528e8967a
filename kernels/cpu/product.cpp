// y = x W^T + bias on a packed weight.
//
// Tokens lie in the vector lanes and weights are broadcast, so a pruned weight costs nothing and
// nothing is gathered. A task is a panel of tokens by a band of rows. For each block of columns:
//
//   x [token][column] --transpose--> tile [column][token], in L1
//                                      | strip by strip
//                                      v
//   y [token][row]    <--transpose-- sums [row][token], in L2
//
// The constants here were tuned on Ice Lake, at 2,048 tokens and 0.25 to 2.4 million weights.
#include "api.h"
#include "packed.h"
#include "tasks.h"

namespace wb {
namespace {

constexpr int kTasksPerThread = 4;  // so that a thread that falls behind is not waited for
constexpr int kLeastBandRows = 64;  // below this, transposing the tile again costs more than that
// An output of this size would leave L2 before anyone read it, so it is written past the caches.
constexpr int64_t kStreamBytes = 4 << 20;

struct Product {
  const float* x;
  int64_t tokens, x_stride;
  const Strip* strips;
  const Matching* matchings;
  int64_t rows, columns;
  const float* bias;
  float* y;
  bool stream;
};

struct Task {
  int64_t first_token = 0, first_row = 0;
  int tokens = 0, rows = 0;
};

struct Scratch {
  alignas(kLineBytes) float tile[(kBlockColumns + 1) * kPanelTokens];  // the last column is zeros
  alignas(kLineBytes) float sums[kBandRows * kPanelTokens];
};

// One column feeds rows A and B.
template <int A, int B, int V>
WB_INLINE void feed(Floats (&sums)[kStripRows][V], const char* column, Floats a, Floats b) {
#if !defined(__AVX512F__)
  asm("" : "+r"(column));  // one base register and constant offsets, not a register for each vector
#endif
  WB_UNROLL
  for (int v = 0; v < V; v++) {
    Floats x = load(column + v * sizeof(Floats));
    keep_in_register(x);
    sums[A][v] += a * x;
    sums[B][v] += b * x;
  }
}

template <int Pairing, int V>
WB_INLINE void multiply_matching(Floats (&sums)[kStripRows][V], const float* tile,
                                 const Matching& m) {
  constexpr const int* row = kPairingRows[Pairing];
  const auto* columns = reinterpret_cast<const char*>(tile);
  if constexpr (kLoadsAreScarce) {
    // Two integer loads bring three weights and both offsets. This balances the load ports against
    // the arithmetic ones, which the broadcasts from registers use.
    const auto front = load<uint64_t>(m.weight), back = load<uint64_t>(m.weight + 3);
    feed<row[0], row[1]>(sums, columns + (back >> 32 & 0xffff), splat_bits(front),
                         splat_bits(front >> 32));
    feed<row[2], row[3]>(sums, columns + (back >> 48), splat(m.weight[2]), splat_bits(back));
  } else {
    const uint32_t offsets = m.offsets;
    feed<row[0], row[1]>(sums, columns + (offsets & 0xffff), splat(m.weight[0]),
                         splat(m.weight[1]));
    feed<row[2], row[3]>(sums, columns + (offsets >> 16), splat(m.weight[2]), splat(m.weight[3]));
  }
}

// The inner loop. It also fetches the next strip's matchings, `ahead` bytes further on.
template <int Pairing, int V>
WB_INLINE const Matching* run(Floats (&sums)[kStripRows][V], const float* tile, const Matching* m,
                              int count, int64_t ahead) {
  for (const Matching* end = m + count; m != end; m++) {
    __builtin_prefetch(reinterpret_cast<const char*>(m) + ahead);
    multiply_matching<Pairing>(sums, tile, *m);
  }
  return m;
}

// Adds one strip's share to four rows of sums. The first block starts from the bias instead.
template <int V, bool First>
WB_INLINE void multiply_strip(const float* tile, const Matching* matchings, const Strip& strip,
                              const Strip& next, const float* bias, float* out) {
  Floats sums[kStripRows][V];
  WB_UNROLL
  for (int r = 0; r < kStripRows; r++) {
    WB_UNROLL
    for (int v = 0; v < V; v++) {
      sums[r][v] = First ? splat(bias[r]) : load(out + r * kPanelTokens + v * kLanes);
    }
  }
  const int64_t ahead = (next.first - strip.first) * sizeof(Matching);
  const Matching* m = matchings + strip.first;
  m = run<0>(sums, tile, m, strip.count[0], ahead);
  m = run<1>(sums, tile, m, strip.count[1], ahead);
  run<2>(sums, tile, m, strip.count[2], ahead);
  WB_UNROLL
  for (int r = 0; r < kStripRows; r++) {
    WB_UNROLL
    for (int v = 0; v < V; v++) store(out + r * kPanelTokens + v * kLanes, sums[r][v]);
  }
}

// Writes finished sums to y a little at a time, so that the writes overlap the arithmetic.
class Output {
 public:
  Output(const Product& p, const Task& task, const float* sums)
      : p_(p), task_(task), sums_(sums), y_(p.y + task.first_token * p.rows + task.first_row) {}

  // Called after each strip of the last block. Goes just fast enough to keep up.
  void advance(int finished_rows) {
    constexpr int kPieces = ceil_div(kPanelVectors * kStripRows, kLineFloats);
    for (int i = 0; i < kPieces && row_ + kLineFloats <= finished_rows; i++) write_piece();
  }

  void finish() {
    while (row_ < task_.rows) write_piece();
  }

 private:
  // A piece is one vector of tokens by one cache line of rows.
  void write_piece() {
    const int rows = extent(row_, kLineFloats, task_.rows);
    const int tokens = extent(token_, kLanes, task_.tokens);
    const float* from = sums_ + row_ * kPanelTokens + token_;
    float* to = y_ + token_ * p_.rows + row_;
    if (p_.stream && tokens == kLanes) {
      transpose_square<true>(from, kPanelTokens, to, p_.rows);
    } else {
      prefetch_to_l2<kLanes>(to + kLineFloats, p_.rows);
      transpose(from, kPanelTokens, to, p_.rows, rows, tokens);
    }
    token_ += kLanes;
    if (token_ >= task_.tokens) token_ = 0, row_ += kLineFloats;
  }

  const Product& p_;
  const Task& task_;
  const float* sums_;
  float* y_;
  int row_ = 0, token_ = 0;
};

// The part of x that the next block will want.
struct Upcoming {
  const float* corner;
  int tokens;
};

// Sweeps one block's strips down the band. `output` is null except in the last block.
template <int V, bool First>
void multiply_block(const Product& p, const Task& task, const Strip* strip, Upcoming upcoming,
                    Scratch& scratch, Output* output) {
  const int strips = ceil_div(task.rows, kStripRows);
  const Matching* const matchings = p.matchings;
  for (int s = 0; s < strips; s++) {
    const int row = s * kStripRows;
    if (s < upcoming.tokens) {
      prefetch_to_l2<kBlockColumns / kLineFloats>(upcoming.corner + s * p.x_stride);
    }
    float bias[kStripRows] = {};
    if (First && p.bias) {
      WB_UNROLL
      for (int r = 0; r < kStripRows; r++)
        bias[r] = p.bias[task.first_row + std::min(row + r, task.rows - 1)];
    }
    multiply_strip<V, First>(scratch.tile, matchings, strip[s], strip[std::min(s + 1, strips - 1)],
                             bias, scratch.sums + row * kPanelTokens);
    if (output) output->advance(std::min(row + kStripRows, task.rows));
  }
}

template <int V>
void multiply_task(const Product& p, const Task& task, const Task& next, Scratch& scratch) {
  if constexpr (V > 1) {
    if (task.tokens <= (V - 1) * kLanes) return multiply_task<V - 1>(p, task, next, scratch);
  }
  const PackedLayout layout(p.rows, p.columns);
  Output output(p, task, scratch.sums);
  for (int64_t block = 0; block < layout.blocks; block++) {
    const int64_t column = block * kBlockColumns;
    const float* x = p.x + task.first_token * p.x_stride + column;
    transpose(x, p.x_stride, scratch.tile, kPanelTokens, task.tokens,
              extent(column, kBlockColumns, p.columns));
    const bool last = block + 1 == layout.blocks;
    const Upcoming upcoming = last ? Upcoming{p.x + next.first_token * p.x_stride, next.tokens}
                                   : Upcoming{x + kBlockColumns, task.tokens};
    const auto sweep = block == 0 ? multiply_block<V, true> : multiply_block<V, false>;
    sweep(p, task, p.strips + layout.strip_index(block, task.first_row), upcoming, scratch,
          last ? &output : nullptr);
  }
  output.finish();
}

// Cuts the output into tasks of nearly equal size, enough of them for every thread.
class Plan {
 public:
  Plan(int64_t tokens, int64_t rows, int threads)
      : tokens_(tokens), rows_(rows), panels_(ceil_div(tokens, kPanelTokens)) {
    const int64_t to_share = threads > 1 ? ceil_div(kTasksPerThread * threads, panels_) : 1;
    const int64_t bands =
        std::max(ceil_div(rows, kBandRows), std::min(to_share, rows / kLeastBandRows));
    band_rows_ = ceil_div(ceil_div(rows, bands), kLineFloats) * kLineFloats;
    bands_ = ceil_div(rows, band_rows_);
  }

  int64_t size() const { return panels_ * bands_; }

  // Past the end, an empty task.
  Task operator[](int64_t index) const {
    if (index >= size()) return {};
    const int64_t panel = index / bands_, row = index % bands_ * band_rows_;
    const int64_t first = part_start(panel, panels_, tokens_, kLanes);
    return {first, row, static_cast<int>(part_start(panel + 1, panels_, tokens_, kLanes) - first),
            extent(row, band_rows_, rows_)};
  }

 private:
  int64_t tokens_, rows_, panels_, band_rows_, bands_;
};

bool worth_streaming(const float* y, int64_t tokens, int64_t rows) {
  return kLanes == kLineFloats && tokens * rows * int64_t{sizeof(float)} >= kStreamBytes &&
         rows % kLineFloats == 0 && reinterpret_cast<uintptr_t>(y) % kLineBytes == 0;
}

}  // namespace
}  // namespace wb

const char* wb_instruction_set(void) { return wb::kInstructionSet; }

int wb_product(const float* x, int64_t tokens, int64_t x_stride, const void* packed, int64_t rows,
               int64_t columns, const float* bias, float* y, int threads) {
  using namespace wb;
  const auto* bytes = static_cast<const char*>(packed);
  const auto* strips = reinterpret_cast<const Strip*>(bytes);
  const auto* matchings =
      reinterpret_cast<const Matching*>(bytes + PackedLayout(rows, columns).matchings_offset());
  const bool stream = worth_streaming(y, tokens, rows);
  const Product product{x, tokens, x_stride, strips, matchings, rows, columns, bias, y, stream};
  const Plan plan(tokens, rows, threads);
  return run_tasks<Scratch>(plan.size(), threads, [&](int64_t index, Scratch& scratch) {
    // This thread's next task is a guess, good enough for prefetching.
    multiply_task<kPanelVectors>(product, plan[index], plan[index + threads], scratch);
  });
}
