// The unbiased 2:4 estimate of four numbers that has the least variance, for every back end.
// workbench/backends/mvue.py explains it, and rounds in just the same way.
#pragma once

#include "tile_rule.h"

namespace wb {

// `Number` is a float, or a vector of them. `draw` is uniform in [0, 1).
template <class Number>
WB_ANYWHERE void estimate_2_of_4(Number (&values)[4], Number draw) {
  const Number zero{}, one = zero + 1.0f, tiny = zero + 1.17549435e-38f;
  const auto least = [](Number a, Number b) { return a < b ? a : b; };
  const auto most = [](Number a, Number b) { return a < b ? b : a; };  // NaN stays, if it is first
  const auto size = [&](int i) { return values[i] < zero ? -values[i] : values[i]; };
  const Number a = size(0), b = size(1), c = size(2), d = size(3);
  const Number three_smallest = least(a, b) + least(c, d) + least(most(a, b), most(c, d));
  const Number threshold = least(three_smallest, (a + b + c + d) * 0.5f);
  Number end = zero, before = zero;
  for (int i = 0; i < 4; i++) {
    const Number own = size(i), raised = most(own, threshold);
    end += own / most(raised, tiny);
    const Number past = end - draw;
    const Number points = past > one ? one + one : past > zero ? one : zero;
    // A product, so that an overflow stays visible to GradScaler.
    values[i] = (values[i] < zero ? -raised : raised) * least(points - before, one);
    before = points;
  }
}

}  // namespace wb
