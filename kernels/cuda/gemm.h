// The sparse GEMMs. In CUTLASS's terms A is the packed weight (M = rows, K = columns), B is x
// (N = tokens), and the output is column-major, which is y's own (tokens, rows).
#pragma once

#include "launch.h"
#include "packed.h"

namespace wb {

struct Problem {
  const uint8_t* values;
  const uint8_t* metadata;
  int rows, columns, tokens;
  const void* x;
  int64_t x_stride;
  const void* bias;
  void* y;
  Queue queue;
};

}  // namespace wb
