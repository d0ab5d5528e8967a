// The work around an optimizer step, each in one pass over memory: choosing a mask, and putting the
// latent weight back.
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
  Vector<Format>*pruned, *copy;

  WB_ANYWHERE void run(unsigned block, unsigned thread) const {
    const Place place(weight.columns, block, thread);
    Patch<Format> patch(weight, place);
    const Keep keep = patch.template choose<Transposable, BySign>();
    WB_GPU_UNROLL
    for (int r = 0; r < kPatchRows; r++) {
      if (r >= patch.rows) break;
      const int64_t at = patch.index(r);
      if (copy) copy[at] = patch.row[r];
      if (pruned) pruned[at] = keep.prune(r, patch.row[r]);
      if (mask) mask[at] = {four_bytes(keep, r, 0), four_bytes(keep, r, 4)};
    }
  }

  static WB_ANYWHERE uint32_t four_bytes(const Keep& keep, int r, int c) {
    return permute(keep.two(r, c), keep.two(r, c + 2), 0x6420) & 0x01010101;
  }
};

template <class Format>
struct Restore {
  static constexpr int kThreads = 256;

  Vector<Format>* weight;
  const Vector<Format>* latent;
  const MaskBytes* mask;
  Vector<Format>* grad;
  float decay;
  int64_t vectors;

  WB_ANYWHERE void run(unsigned block, unsigned thread) const {
    const int64_t at = int64_t{block} * kThreads + thread;
    if (at >= vectors) return;
    const Vector<Format> now = weight[at], hidden = latent[at];
    const MaskBytes bytes = mask[at];
    Vector<Format> slope{};
    if (grad) slope = grad[at];
    float restored[kVectorSize], decayed[kVectorSize];
    WB_GPU_UNROLL
    for (int i = 0; i < kVectorSize; i++) {
      const bool kept = bytes.at[i / 4] >> i % 4 * 8 & 0xff;
      restored[i] = kept || now.value(i) != 0 ? now.value(i) : hidden.value(i);
      decayed[i] = kept ? slope.value(i) : slope.value(i) + decay * restored[i];
    }
    weight[at] = Vector<Format>::round(restored);
    if (grad) grad[at] = Vector<Format>::round(decayed);
  }
};

template <bool Transposable, bool BySign, class Format>
const char* select(Weight<Format> weight, uint8_t* mask, void* pruned, void* copy, Queue queue) {
  const Select<Format, Transposable, BySign> kernel{weight, reinterpret_cast<MaskBytes*>(mask),
                                                    static_cast<Vector<Format>*>(pruned),
                                                    static_cast<Vector<Format>*>(copy)};
  return launch(kernel, weight.blocks(), queue);
}

}  // namespace
}  // namespace wb

const char* wb_select(const void* weight, int type, int64_t rows, int64_t columns, int64_t stride,
                      int transposable, int by_sign, uint8_t* mask, void* pruned, void* copy,
                      int device, void* stream) {
  using namespace wb;
  if (by_sign && !transposable) return "the signed rule is for transposable masks";
  return with_format(type, [&](auto format) {
    using Format = decltype(format);
    const auto work = by_sign        ? wb::select<true, true, Format>
                      : transposable ? wb::select<true, false, Format>
                                     : wb::select<false, false, Format>;
    return work({static_cast<const Vector<Format>*>(weight), rows, columns, stride}, mask, pruned,
                copy, {device, stream});
  });
}

const char* wb_restore(void* weight, const void* latent, const uint8_t* mask, void* grad,
                       float decay, int type, int64_t size, int device, void* stream) {
  using namespace wb;
  return with_format(type, [&](auto format) {
    using Numbers = Vector<decltype(format)>;
    const Restore<decltype(format)> kernel{static_cast<Numbers*>(weight),
                                           static_cast<const Numbers*>(latent),
                                           reinterpret_cast<const MaskBytes*>(mask),
                                           static_cast<Numbers*>(grad),
                                           decay,
                                           size / kVectorSize};
    return launch(kernel, ceil_div(kernel.vectors, kernel.kThreads), {device, stream});
  });
}
