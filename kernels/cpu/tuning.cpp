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

constexpr int kRounds = 5;
constexpr double kClearWin = 1.03, kHopeless = 1.5;

std::atomic<int> forced_tile{-1};

// By the best times, which another program's load disturbs least.
int race(int count, int usual, const std::function<void(int)>& run) {
  std::vector<double> best(count, INFINITY);
  for (int round = 0; round < kRounds; round++) {
    const double least = *std::min_element(best.begin(), best.end());
    for (int tile = 0; tile < count; tile++) {
      if (round > 1 && best[tile] > kHopeless * least) continue;
      const auto began = std::chrono::steady_clock::now();
      run(tile);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
      best[tile] = std::min(best[tile], taken.count());
    }
  }
  best[usual] /= kClearWin;
  return std::min_element(best.begin(), best.end()) - best.begin();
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
