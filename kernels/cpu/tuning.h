// Chooses among tiles by timing them, the first time that a process meets a kind of work.
//
// Which tile is fastest depends on the caches and the load ports, which differ by processor. Rival
// tiles make every sum in the same order, so the choice changes no result.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

namespace wb {

// What kind of work it is: one of the Tuned, and then whatever may change the winner, coarsely.
using Kind = std::array<int, 5>;
enum Tuned { kTunedSampled, kTunedSampledPairs, kTunedWidth, kTunedGather, kTunedScatter };

// Work of fewer weights times tokens than this is over too soon to be worth timing.
constexpr int64_t kLeastTimed = 1 << 24;

// Sizes share a class if they are within a factor of two.
int size_class(double size);

// The fastest of the tiles below `count`, by run(tile). It is `usual` unless another wins clearly,
// and for work that is not to be `timed`.
int fastest_tile(const Kind& kind, int count, int usual, bool timed,
                 const std::function<void(int)>& run);

}  // namespace wb
