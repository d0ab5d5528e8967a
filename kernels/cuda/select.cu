// Chooses a 2:4 or 2:4t mask, in one pass over memory.
#include "launch.h"
#include "patch.h"

namespace wb {
namespace {

using MaskBytes = Words<kVectorSize / 4>;

template <class Format, bool Transposable, bool BySign>
struct Select {
  static constexpr int kThreads = kPatchThreads;

  Weight<Format> weight;
  MaskBytes* mask;
  Vector<Format>* pruned;

  WB_ANYWHERE void run(unsigned block, unsigned thread) const {
    const Place place(weight.columns, block, thread);
    Patch<Format> patch(weight, place);
    const Keep keep = patch.template choose<Transposable, BySign>();
    WB_GPU_UNROLL
    for (int r = 0; r < kPatchRows; r++) {
      if (r >= patch.rows) break;
      const int64_t at = patch.index(r);
      if (pruned) pruned[at] = keep.prune(r, patch.row[r]);
      if (mask) mask[at] = {four_bytes(keep, r, 0), four_bytes(keep, r, 4)};
    }
  }

  static WB_ANYWHERE uint32_t four_bytes(const Keep& keep, int r, int c) {
    return permute(keep.two(r, c), keep.two(r, c + 2), 0x6420) & 0x01010101;
  }
};

template <bool Transposable, bool BySign, class Format>
const char* select(Weight<Format> weight, uint8_t* mask, void* pruned, Queue queue) {
  const Select<Format, Transposable, BySign> kernel{weight, reinterpret_cast<MaskBytes*>(mask),
                                                    static_cast<Vector<Format>*>(pruned)};
  return launch(kernel, weight.blocks(), queue);
}

}  // namespace
}  // namespace wb

const char* wb_select(const void* weight, int type, int64_t rows, int64_t columns, int64_t stride,
                      int transposable, int by_sign, uint8_t* mask, void* pruned, int device,
                      void* stream) {
  using namespace wb;
  if (by_sign && !transposable) return "the signed rule is for transposable masks";
  return with_format(type, [&](auto format) {
    using Format = decltype(format);
    const auto work = by_sign        ? wb::select<true, true, Format>
                      : transposable ? wb::select<true, false, Format>
                                     : wb::select<false, false, Format>;
    return work({static_cast<const Vector<Format>*>(weight), rows, columns, stride}, mask, pruned,
                {device, stream});
  });
}
