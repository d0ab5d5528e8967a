// Prunes a weight and packs W and W^T, in one pass.
#include "launch.h"
#include "operand.h"

namespace wb {
namespace {

template <class Source, class Element, wb_rule Rule>
struct Pack {
  static constexpr int kThreads = kPatchThreads;
  struct Shared {
    BlockMetadata packed, transposed;
  };

  Weight<Source> weight;
  Operand packed, transposed;

  WB_ANYWHERE bool before(unsigned block, unsigned thread, Shared& shared) const {
    const Place place(weight.columns, block, thread);
    Patch<Source> patch(weight, place);
    Keep keep;
    if constexpr (Rule == WB_NON_ZEROS) {
      keep = patch.non_zeros();
    } else {
      keep = patch.template choose<true, Rule == WB_BY_SIGN>();
    }
    Vector<Element> rows[kPatchRows];
    WB_GPU_UNROLL
    for (int r = 0; r < kPatchRows; r++) {
      rows[r] = patch.row[r].template as<Element>();
      if (Rule != WB_NON_ZEROS) rows[r] = keep.prune(r, rows[r]);
    }
    bool overfull = false;
    if (packed.buffer) overfull = write_rows(rows, keep, place, packed, shared.packed);
    if (transposed.buffer) {
      overfull |= write_columns(rows, keep, place.transposed(), transposed, shared.transposed);
    }
    return Rule == WB_NON_ZEROS && overfull;
  }

  WB_ANYWHERE void after(unsigned block, unsigned thread, Shared& shared, bool overfull) const {
    const Place place(weight.columns, block, thread);
    if (packed.buffer) packed.finish(place, thread, shared.packed, overfull);
    if (transposed.buffer)
      transposed.finish(place.transposed(), thread, shared.transposed, overfull);
  }
};

template <class Element, wb_rule Rule, class Source>
const char* pack(Weight<Source> weight, Operand packed, Operand transposed, Queue queue) {
  const Pack<Source, Element, Rule> kernel{weight, packed, transposed};
  return launch_with_barrier(kernel, weight.blocks(), queue);
}

}  // namespace
}  // namespace wb

const char* wb_pack(const void* weight, int source, int64_t rows, int64_t columns, int64_t stride,
                    int rule, int element, void* packed, void* transposed, int device,
                    void* stream) {
  using namespace wb;
  return with_source_and_element(source, element, [&](auto from, auto to) {
    using Source = decltype(from);
    using Element = decltype(to);
    const auto work = rule == WB_NON_ZEROS ? pack<Element, WB_NON_ZEROS, Source>
                      : rule == WB_BY_SIGN ? pack<Element, WB_BY_SIGN, Source>
                                           : pack<Element, WB_BY_MAGNITUDE, Source>;
    return work({static_cast<const Vector<Source>*>(weight), rows, columns, stride},
                {static_cast<uint8_t*>(packed), {rows, columns}},
                {static_cast<uint8_t*>(transposed), {columns, rows}}, {device, stream});
  });
}
