// y = x W^T + bias on a packed weight, for any Reader of x and Writer of y.
#pragma once

#include "lists.h"
#include "sampled.h"
#include "strips.h"
#include "tasks.h"

namespace wb {

constexpr int kListBandRows = 768;
// The longest panel is the weight gradient's.
constexpr int kMostTokens = std::max(kPanelTokens, (1 + kHasPairs) * kLongVectors * kLanes);

// What a thread works in. Strips, lists and gradients lay it out in their own ways.
struct Scratch {
  alignas(kLineBytes) float tile[(kWideColumns + 1) * kListTokens];
  alignas(kLineBytes) float sums[std::max(kBandRows * kPanelTokens,
                                          (kListBandRows + kLineFloats) *
                                              kListTokens)];  // a dense tile reads past the band
};
static_assert((kBlockColumns + 1) * kPanelTokens * sizeof(float) <= sizeof(Scratch::tile));

// Cuts the output into tasks of nearly equal size, enough of them for every thread.
class Plan {
 public:
  Plan(const Packed& packed, int64_t tokens, int threads);

  int64_t size() const { return panels_ * bands_; }
  int panel_width() const { return panel_width_; }
  Span tokens(int64_t task) const;  // past the end, an empty span
  Span rows(int64_t task) const;

 private:
  int panel_width_;
  int64_t tokens_, rows_, panels_, band_rows_, bands_;
};

void multiply_task(const Packed& packed, Span rows, int tokens, const float* bias, Reader& reader,
                   Writer& writer, Scratch& scratch);

// Returns 0, or 1 if memory ran out.
template <class In, class Out>
int multiply(const In& x, int64_t tokens, const Packed& packed, const float* bias, const Out& y,
             int threads) {
  const Plan plan(packed, tokens, threads);
  return run_tasks<Scratch>(plan.size(), threads, [&](int64_t task, Scratch& scratch) {
    const Span panel = plan.tokens(task), rows = plan.rows(task);
    typename In::Reader reader(x, plan.panel_width(), packed.paired);
    typename Out::Writer writer(y, panel, rows, scratch.sums, plan.panel_width());
    reader.move_to(panel, plan.tokens(task + threads));
    multiply_task(packed, rows, panel.size, bias, reader, writer, scratch);
  });
}

}  // namespace wb
