// How the inner loops meet their operands, be those matrices or images.
//
// Tokens lie in the vector lanes and weights are broadcast, so a pruned weight costs nothing and
// nothing is gathered. A task is a panel of tokens by a band of rows. For each block of columns:
//
//   x --Reader--> tile [column][token], in L1
//                   | a few rows at a time
//                   v
//   y <--Writer-- sums [row][token], in L2
//
// A token is a row of a matrix, or an output position of a convolution.
#pragma once

#include "transpose.h"

namespace wb {

struct Span {
  int64_t first = 0;
  int size = 0;
};

// Memory that the next block will read: `count` runs of `length` numbers.
struct Upcoming {
  const char* corner = nullptr;
  int64_t stride = 0;
  int count = 0, lines = 0, line = 0;

  Upcoming() = default;
  template <class Number>
  Upcoming(const Number* corner, int64_t stride, int count, int64_t length)
      : corner(reinterpret_cast<const char*>(corner)),
        stride(stride * sizeof(Number)),
        count(count),
        lines(ceil_div(length * sizeof(Number), kLineBytes)) {}

  // A sweep of so many turns fetches this many lines in each. A burst would stall its own loads.
  int share(int turns) const { return ceil_div(count * lines, turns); }

  WB_INLINE void prefetch(int amount) {
    for (; amount > 0 && count > 0; amount--) {
      __builtin_prefetch(corner + line * kLineBytes, 0, 2);
      if (++line == lines) line = 0, corner += stride, count--;
    }
  }
};

// Each kind is made from its operand, the tokens of a panel, and whether its tiles are paired.
class Reader {
 public:
  // `next` is a guess, good enough for prefetching.
  virtual void move_to(Span tokens, Span next) = 0;
  // Writes tile[column][token]. A lane past the last token is left as it is, or set to zero.
  virtual Upcoming fill(Span columns, float* tile) = 0;
};

class Writer {
 public:
  // The band's first `rows` rows of sums are final. Writes them, now or by the end of `finish`.
  virtual void advance(int rows) = 0;
  virtual void finish() = 0;
};

// One block's share of a task.
struct Sweep {
  int64_t block;
  Span rows;
  int tokens;
  const float* tile;  // a product's has one more column, after a whole block's, which is all zeros
  float* sums;
  const float* bias;  // of the band, or null. The first block starts from it, and not from `sums`
  Upcoming upcoming;
  Writer* writer;  // null except in the last block
};

}  // namespace wb
