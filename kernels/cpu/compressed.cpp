// y = x W^T + bias, on a compressed matrix.
#include "compressed_panel.h"

namespace wb::compressed {
namespace {

template <int V, class Index>
void multiply_band(const Compressed<Index>& matrix, const float* values, const float* bias,
                   Span band, const Line<V>* panel, const Activations& y) {
  Line<V> lines[kTallBand];
  for (int row = 0; row < band.size; row++) {
    std::fill_n(lines[row].vectors, V, splat(bias ? bias[band.first + row] : 0));
  }
  const Index* const indices = matrix.indices;
  const int64_t block = block_columns<V>(matrix, band);
  const Lookahead<V, Index> ahead(matrix, panel, Lookahead<V, Index>::pays(matrix, block));
  Upcoming output = y.upcoming(band.first, band.size);
  sweep_band(matrix, band, block, [&](int row, int64_t at, int64_t end, int64_t limit) {
    output.prefetch(kCacheLines<V>);
    Floats sums[V];
    WB_UNROLL
    for (int v = 0; v < V; v++) sums[v] = lines[row].vectors[v];
    for (; at < end && indices[at] < limit; at++) {
      ahead.from(at);
      const Floats weight = splat(values[at]), *column = panel[indices[at]].vectors;
      asm("" : "+r"(column));
      WB_UNROLL
      for (int v = 0; v < V; v++) sums[v] += weight * column[v];
    }
    WB_UNROLL
    for (int v = 0; v < V; v++) lines[row].vectors[v] = sums[v];
    return at;
  });
  y.write(band, lines);
}

}  // namespace
}  // namespace wb::compressed

int wb_compressed_product(const void* x, int type, int64_t tokens, int64_t rows, int64_t columns,
                          const int32_t* offsets, const void* indices, const float* values,
                          const float* bias, void* y, int threads) {
  using namespace wb;
  using namespace compressed;
  return with_compressed(rows, columns, offsets, indices, [&](const auto& matrix) {
    ask_for_large_pages(y, tokens * rows * bytes_of(type));
    const Activations operand{const_cast<void*>(x), type, columns};
    const Panels panels(matrix, tokens, threads);
    const auto work = [&](auto, Span band, auto* panel, int64_t number) {
      multiply_band(matrix, values, bias, band, panel, panels.part_of({y, type, rows}, number));
    };
    return unless_out_of_memory([&] {
      each_band(matrix, operand, panels, work, [] {});
      return 0;
    });
  });
}
