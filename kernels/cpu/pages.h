// Spares large outputs, and scratch space, most of their page faults.
#pragma once

#include <sys/mman.h>

#include <memory>

#include "tasks.h"

namespace wb {

// malloc maps an output of this size afresh for each call, so every page of it faults.
constexpr int64_t kFreshBytes = 32 << 20;

// Only advice, which is all that most systems need in order to map the memory in large pages.
inline void ask_for_large_pages([[maybe_unused]] void* y, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(y), first = ceil_div(start, kPage) * kPage;
  if (bytes < kFreshBytes) return;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

// Scratch space for one call, which holds anything at first. Once freed, malloc might hand it back
// to the system. So the calling thread keeps up to kKeptBytes for its next call with this `Use`.
template <class Use>
class Room {
 public:
  static constexpr int64_t kKeptBytes = 4 << 20;

  explicit Room(int64_t bytes) {
    if (bytes > kKeptBytes) own_.reset(new CacheLine[ceil_div(bytes, kLineBytes)]);
    first_ = own_ ? own_.get() : own_scratch<Kept>().lines;
    ask_for_large_pages(first_, bytes);
  }

  template <class Item>
  Item* as() const {
    return static_cast<Item*>(first_);
  }

 private:
  struct alignas(kLineBytes) CacheLine {
    char bytes[kLineBytes];
  };
  struct Kept {
    Kept() {}  // so that it is not zeroed, and pages that are never used cost nothing
    CacheLine lines[kKeptBytes / kLineBytes];
  };

  std::unique_ptr<CacheLine[]> own_;
  void* first_;
};

}  // namespace wb
