#include "tuning.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <map>
#include <mutex>
#include <vector>

#include "api.h"

namespace wb {
namespace {

constexpr int kRounds = 7, kRoundsForAll = 3;
constexpr double kClearWin = 1.03, kHopeless = 1.3;

std::atomic<int> forced_tile{-1};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Each time counts as a share of the usual tile's in the same round. Best times would not do: a
// shared core changes its speed by half from moment to moment, and one lucky run would win.
int race(int count, int usual, const std::function<void(int)>& run) {
  const auto seconds = [&](int tile) {
    const auto began = std::chrono::steady_clock::now();
    run(tile);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  };
  run(usual);
  std::vector<std::vector<double>> shares(count);
  std::vector<double> typical(count, 1 / kClearWin);
  for (int round = 0; round < kRounds; round++) {
    const double yardstick = seconds(usual);
    for (int tile = 0; tile < count; tile++) {
      if (tile == usual || (round >= kRoundsForAll && typical[tile] > kHopeless)) continue;
      shares[tile].push_back(seconds(tile) / yardstick);
      typical[tile] = median(shares[tile]);
    }
  }
  return std::min_element(typical.begin(), typical.end()) - typical.begin();
}

}  // namespace

int size_class(double size) { return std::ilogb(std::max(size, 0x1p-10)); }

int fastest_tile(const Kind& kind, int count, int usual, bool timed,
                 const std::function<void(int)>& run) {
  if (const int forced = forced_tile; forced >= 0) return forced % count;
  if (!timed) return usual;
  static std::mutex mutex;
  static std::map<Kind, int> winners;
  const std::lock_guard lock(mutex);
  if (const auto found = winners.find(kind); found != winners.end()) return found->second;
  return winners.emplace(kind, race(count, usual, run)).first->second;
}

}  // namespace wb

void wb_force_tile(int tile) { wb::forced_tile = tile; }
