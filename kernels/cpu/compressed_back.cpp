// The gradients of a compressed product, in one pass over the transpose and one load of dy.
#include <vector>

#include "compressed_places.h"

namespace wb::compressed {
namespace {

// The values' gradient is the sum of each panel's, in the panels' order, whatever the threads. So
// of the panels abreast, the first adds to `sums`, and each other one writes a part of its own.
class PanelSums {
 public:
  // Past this, it is better that the threads share each panel.
  static bool has_room(int64_t count, int abreast) {
    return (abreast - 1) * count * int64_t{sizeof(float)} < kFreshBytes;
  }

  PanelSums(float* sums, int64_t count, int abreast)
      : sums_(sums),
        count_(count),
        abreast_(abreast),
        parts_((abreast - 1) * count * sizeof(float)) {}

  float* of(int64_t panel) const { return panel % abreast_ ? part(panel % abreast_) : sums_; }
  bool holds_earlier(int64_t panel) const { return panel && panel % abreast_ == 0; }

  float total(int64_t at) const {
    float sum = sums_[at];
    for (int i = 1; i < abreast_; i++) sum += part(i)[at];
    return sum;
  }

  // Makes `sums` the totals so far. Every thread of a team must call it.
  void collect() const {
    if (abreast_ == 1) return;
    constexpr int kPiece = 1024;
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t first = 0; first < count_; first += kPiece) {
      const int64_t end = std::min(first + kPiece, count_);
      for (int i = 1; i < abreast_; i++) {
        std::transform(sums_ + first, sums_ + end, part(i) + first, sums_ + first, std::plus());
      }
    }
  }

 private:
  float* part(int i) const { return parts_.as<float>() + (i - 1) * count_; }

  float* const sums_;
  const int64_t count_;
  const int abreast_;
  const Room<PanelSums> parts_;
};

// The values and their gradient lie in the order of the transpose's entries.
struct Backward {
  const float* values;
  float* gradient;
  Activations x, dx;
  bool adds = false;  // to the gradient, which otherwise holds nothing yet
};

// A run of one row's entries: from `at` until `end`, or until an index reaches the limit.
struct Entries {
  int64_t at, end, limit;
};

// Returns where it stopped. Inlined, it would run out of integer registers.
template <int V, bool OfInput, bool OfValues, bool Far, class Index>
__attribute__((noinline)) int64_t go_back_run(const Compressed<Index>& transpose,
                                              const Backward& job, const Line<V>* slopes,
                                              Entries run, const Line<V>& input, Line<V>& line,
                                              Floats* dots) {
  const Index* const indices = transpose.indices;
  const float* const values = job.values;
  const Lookahead<V, Index> ahead(transpose, slopes, Far);
  Floats sums[V], x[V];
  WB_UNROLL
  for (int v = 0; v < V; v++) {
    if (OfInput) sums[v] = line.vectors[v];
    if (OfValues) x[v] = input.vectors[v];
  }
  int64_t at = run.at;
  while (at < run.end && indices[at] < run.limit) {
    const int64_t first = at, end = OfValues ? std::min(run.end, at + kLanes) : run.end;
    Floats* next = dots;
    do {
      if (Far) ahead.from(at);
      const Floats weight = splat(OfInput ? values[at] : 0);
      const Floats* column = slopes[indices[at]].vectors;
      asm("" : "+r"(column));
      Floats dot = {};
      WB_UNROLL
      for (int v = 0; v < V; v++) {
        Floats dy = column[v];
        keep_in_register(dy);
        if (OfInput) sums[v] += weight * dy;
        if (OfValues) dot += x[v] * dy;
      }
      if (OfValues) *next++ = dot;
    } while (++at < end && indices[at] < run.limit);
    if (OfValues) {
      Floats own[kLanes];
      WB_UNROLL
      for (int i = 0; i < kLanes; i++) own[i] = dots[i];
      put_first(job.gradient + first, lane_sums(own), at - first, job.adds);
    }
  }
  WB_UNROLL
  for (int v = 0; OfInput && v < V; v++) line.vectors[v] = sums[v];
  return at;
}

template <int V, bool OfInput, bool OfValues, class Index>
void go_back_band(const Compressed<Index>& transpose, const Backward& job, Span band,
                  const Line<V>* slopes) {
  Line<V> inputs[kTallBand], lines[kTallBand];
  if (OfValues) job.x.read(band, inputs);
  if (OfInput) std::fill_n(lines, band.size, Line<V>{});
  Floats dots[kLanes] = {};  // of as many entries, before their lanes are added up
  Upcoming input, output;
  if (OfValues) input = job.x.upcoming(band.first + band.size, band.size);
  if (OfInput) output = job.dx.upcoming(band.first, band.size);
  const int64_t block = block_columns<V>(transpose, band);
  const auto run = Lookahead<V, Index>::pays(transpose, block)
                       ? go_back_run<V, OfInput, OfValues, true, Index>
                       : go_back_run<V, OfInput, OfValues, false, Index>;
  sweep_band(transpose, band, block, [&](int row, int64_t at, int64_t end, int64_t limit) {
    input.prefetch(kCacheLines<V>), output.prefetch(kCacheLines<V>);
    return run(transpose, job, slopes, {at, end, limit}, inputs[row], lines[row], dots);
  });
  if (OfInput) job.dx.write(band, lines);
}

// With no dx, the values are in the transpose's order already.
template <class Index>
void go_back(const Compressed<Index>& transpose, const int32_t* places, Activations dy,
             const Backward& whole, Panels panels) {
  const int64_t count = transpose.entries();
  const bool of_input = whole.dx.values, of_values = whole.gradient;
  if (of_values && !PanelSums::has_room(count, panels.abreast)) panels.abreast = 1;
  // Room for the values and for their gradient, as far as they are needed in another order.
  const Room<Backward> room(of_input ? count * (1 + of_values) * sizeof(float) : 0);
  float* const values = room.as<float>();
  const PanelSums sums(of_input ? values + count : whole.gradient, count,
                       of_values ? panels.abreast : 1);
  if (of_input) {
    each_place(transpose, places, whole.values, panels.threads,
               [=](int64_t at, const float& value) { values[at] = value; });
  }
  const auto work = [&](auto vectors, Span band, auto* panel, int64_t number) {
    constexpr int V = decltype(vectors)::value;
    const Backward job{values, sums.of(number), panels.part_of(whole.x, number),
                       panels.part_of(whole.dx, number), sums.holds_earlier(number)};
    if (!of_input) return go_back_band<V, false, true>(transpose, job, band, panel);
    if (!of_values) return go_back_band<V, true, false>(transpose, job, band, panel);
    go_back_band<V, true, true>(transpose, job, band, panel);
  };
  each_band(transpose, dy, panels, work, [&] { sums.collect(); });
  if (of_values && of_input) {
    each_place(transpose, places, whole.gradient, panels.threads,
               [&](int64_t at, float& to) { to = sums.total(at); });
  } else if (of_values && panels.abreast > 1) {
#pragma omp parallel num_threads(panels.threads)
    sums.collect();
  }
}

template <class Index, class Turned>
void turn(const Compressed<Index>& matrix, int32_t* offsets, Turned* indices, int32_t* places) {
  std::fill_n(offsets, matrix.columns + 1, 0);
  for (int64_t at = 0; at < matrix.entries(); at++) offsets[matrix.indices[at]]++;
  std::partial_sum(offsets, offsets + matrix.columns + 1, offsets);
  for (int64_t row = matrix.rows; row--;) {
    for (int32_t at = matrix.offsets[row + 1]; at-- > matrix.offsets[row];) {
      const int32_t to = --offsets[matrix.indices[at]];
      indices[to] = row, places[to] = at;
    }
  }
}

}  // namespace
}  // namespace wb::compressed

void wb_compressed_transpose(int64_t rows, int64_t columns, const int32_t* offsets,
                             const void* indices, int32_t* turned_offsets, void* turned_indices,
                             int32_t* places) {
  using namespace wb;
  using namespace compressed;
  with_compressed(rows, columns, offsets, indices, [&](const auto& matrix) {
    if (rows <= kMostNarrow) {
      return turn(matrix, turned_offsets, static_cast<uint16_t*>(turned_indices), places);
    }
    turn(matrix, turned_offsets, static_cast<uint32_t*>(turned_indices), places);
  });
}

int wb_compressed_gradients(const void* dy, const void* x, int type, int64_t tokens, int64_t rows,
                            int64_t columns, const int32_t* offsets, const void* indices,
                            const int32_t* places, const float* values, int64_t room, void* dx,
                            float* gradient, float* bias_gradient, int threads) {
  using namespace wb;
  using namespace compressed;
  if (dx) ask_for_large_pages(dx, tokens * columns * bytes_of(type));
  // With x and dy swapped, the matrix itself is the transpose.
  const int64_t outer = dx ? columns : rows, inner = dx ? rows : columns;
  return with_compressed(outer, inner, offsets, indices, [&](const auto& transpose) {
    return unless_out_of_memory([&] {
      const Panels panels(transpose, tokens, threads);
      std::vector<float> totals(bias_gradient ? panels.count() * rows : 0);
      Activations slopes{const_cast<void*>(dy), type, rows};
      Activations inputs{const_cast<void*>(x), type, columns};
      if (bias_gradient) slopes.totals = totals.data();
      if (!dx) std::swap(slopes, inputs);
      const Backward job{values, gradient, inputs, {dx, type, columns}};
      go_back(transpose, places, slopes, job, panels);
      if (gradient) std::fill(gradient + transpose.entries(), gradient + room, 0);
      if (bias_gradient) std::fill_n(bias_gradient, rows, 0);
      for (size_t first = 0; first < totals.size(); first += rows) {
        for (int64_t row = 0; row < rows; row++) bias_gradient[row] += totals[first + row];
      }
      return 0;
    });
  });
}
