#include "image.h"

namespace wb {
namespace {

constexpr int kMostPrefetched = 256;  // numbers of a channel

template <int Step, class Number>
WB_INLINE Ints pixels(const Number* first) {
  if constexpr (Step == 1) return (Ints)load_floats(first);
  return (Ints)even_lanes(load_floats(first), load_floats(first + kLanes));
}

}  // namespace

Points::Points(const Grid& grid, Span tokens) {
  int64_t index[kAxes], image = tokens.first;
  for (int a = kAxes; a--; image /= grid.axes[a].count) index[a] = image % grid.axes[a].count;
  for (int t = 0; t < tokens.size; t++) {
    int64_t at = image * grid.channels + grid.first_channel;
    for (int a = 0; a < kAxes; a++) {
      place[a][t] = grid.axes[a].first + index[a] * grid.axes[a].step;
      at = at * grid.axes[a].size + place[a][t];
    }
    offset[t] = at;
    int a = kAxes - 1;
    for (; a >= 0 && ++index[a] == grid.axes[a].count; a--) index[a] = 0;
    image += a < 0;
  }
}

// Under a stride above 2, each token is a piece of its own.
ImageInput::Reader::Reader(const ImageInput& x, int width, bool paired)
    : x_(x),
      cells_(cells_for(width, paired)),
      step_(x.grid.axes[2].step == 2 ? 2 : 1),
      paired_(paired) {
  for (const int64_t depth : x.shifts[0]) {
    for (const int64_t down : x.shifts[1]) {
      for (const int64_t across : x.shifts[2]) {
        taps_.push_back((depth * x.grid.axes[1].size + down) * x.grid.axes[2].size + across);
      }
    }
  }
}

void ImageInput::Reader::move_to(Span tokens, Span) {
  const Points points(x_.grid, tokens);
  vectors_ = ceil_div(tokens.size, kLanes);
  cut_pieces(points, tokens.size);
  make_masks(points, tokens.size);
}

void ImageInput::Reader::cut_pieces(const Points& points, int tokens) {
  pieces_.resize(vectors_);
  owned_.assign(vectors_, Ints{});
  lowest_ = highest_ = points.offset[0];
  for (int t = 0, piece = 0; t < tokens; t++) {
    const int lane = t % kLanes;
    const int64_t offset = points.offset[t] - lane * step_;
    if (lane == 0) {
      pieces_[piece = t / kLanes] = {offset, t};
    } else if (offset != pieces_[piece].offset) {
      piece = pieces_.size();
      pieces_.push_back({offset, t - lane});
      owned_.push_back(Ints{});
    }
    owned_[piece][lane] = -1;
    lowest_ = std::min(lowest_, offset), highest_ = std::max(highest_, offset);
  }
}

void ImageInput::Reader::make_masks(const Points& points, int tokens) {
  inside_.clear();
  size_t first[kAxes + 1] = {};
  for (int a = 0; a < kAxes; a++) {
    const uint64_t size = x_.grid.axes[a].size;
    for (const int64_t shift : x_.shifts[a]) {
      int32_t lanes[kMostTokens] = {};
      for (int t = 0; t < tokens; t++) {
        lanes[t] = all_bits(static_cast<uint64_t>(points.place[a][t] + shift) < size);
      }
      for (int v = 0; v < vectors_; v++) inside_.push_back(load<Ints>(lanes + v * kLanes));
    }
    first[a + 1] = inside_.size();
  }
  masks_.resize(taps_.size() * pieces_.size());
  Ints* mask = masks_.data();
  for (size_t depth = first[0]; depth < first[1]; depth += vectors_) {
    for (size_t down = first[1]; down < first[2]; down += vectors_) {
      for (size_t across = first[2]; across < first[3]; across += vectors_) {
        for (size_t p = 0; p < pieces_.size(); p++) {
          const Ints* inside = inside_.data() + pieces_[p].token / kLanes;
          *mask++ = owned_[p] & inside[depth] & inside[down] & inside[across];
        }
      }
    }
  }
}

// Where a whole vector would reach outside the tensor.
template <class Number>
void ImageInput::Reader::fill_at_the_ends(const Number* values, int64_t start, const Ints* masks,
                                          float* column) const {
  std::fill_n(column, vectors_ * kLanes, 0.0f);
  for (size_t p = 0; p < pieces_.size(); p++) {
    for (int lane = 0; lane < kLanes; lane++) {
      if (!masks[p][lane]) continue;
      convert(values[start + pieces_[p].offset + lane * step_], column[pieces_[p].token + lane]);
    }
  }
}

template <int Step, class Number>
void ImageInput::Reader::fill_columns(const Number* values, Span columns, float* tile) const {
  const int64_t plane = x_.grid.plane(), taps = taps_.size();
  const int64_t least = -lowest_;
  const int64_t most = x_.grid.batch * x_.grid.channels * plane - highest_ - Step * kLanes;
  const int vectors = vectors_, count = pieces_.size(), cells = cells_;
  const Piece* const pieces = pieces_.data();
  int64_t channel = columns.first / taps * plane, tap = columns.first % taps;
  // A paired tile's column is put together in fp32, and then narrowed.
  const bool paired = kHasPairs && paired_;
  alignas(kLineBytes) float wide[kMostTokens + kLanes];
  store(wide + vectors * kLanes, Floats{});
  for (float* column = tile; column != tile + columns.size * cells; column += cells) {
    float* const to = paired ? wide : column;
    const int64_t start = channel + taps_[tap];
    const Ints* const masks = masks_.data() + tap * count;
    if (start < least || start > most) {
      fill_at_the_ends(values, start, masks, to);
    } else {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; v++) {
        store(to + v * kLanes, pixels<Step>(values + (start + pieces[v].offset)) & masks[v]);
      }
      for (int p = vectors; p < count; p++) {
        const Ints piece = pixels<Step>(values + (start + pieces[p].offset)) & masks[p];
        store(to + pieces[p].token, load<Ints>(to + pieces[p].token) | piece);
      }
    }
    for (int t = 0; paired && t < vectors * kLanes; t += 2 * kLanes) {
      store(column + t / 2, narrow<1>(load(wide + t), load(wide + t + kLanes)));
    }
    if (++tap == taps) tap = 0, channel += plane;
  }
}

Upcoming ImageInput::Reader::fill(Span columns, float* tile) {
  const int64_t plane = x_.grid.plane(), taps = taps_.size();
  const auto [before, after] = std::minmax(taps_.front(), taps_.back());
  const int64_t reach = std::min(plane, highest_ - lowest_ + step_ * kLanes + after - before);
  const int64_t next = (columns.first + columns.size) / taps * plane + lowest_ + before;
  return with_type(x_.type, [&](auto number) {
    const auto* values = static_cast<const decltype(number)*>(x_.values);
    step_ == 1 ? fill_columns<1>(values, columns, tile) : fill_columns<2>(values, columns, tile);
    const int64_t length = std::min<int64_t>(kMostPrefetched, reach + 1);
    return Upcoming(values + next, plane, columns.size / taps + 1, length);
  });
}

ImageOutput::Writer::Writer(const ImageOutput& y, Span tokens, Span rows, const float* sums,
                            int width)
    : y_(y),
      points_(y.grid, tokens),
      plane_(y.grid.plane()),
      corner_(rows.first * plane_),
      sums_(sums),
      width_(width),
      tokens_(tokens.size) {}

template <class Number>
void ImageOutput::Writer::write_row(Number* to, const float* from) const {
  for (int t = 0; t < tokens_; t += kLanes) {
    const int64_t* offsets = points_.offset + t;
    if (t + kLanes <= tokens_ && offsets[kLanes - 1] - offsets[0] == kLanes - 1) {
      store_floats(to + offsets[0], load(from + t));
    } else {
      Number converted[kLanes];
      store_floats(converted, load(from + t));
      for (int i = 0; i < extent(t, kLanes, tokens_); i++) to[offsets[i]] = converted[i];
    }
  }
}

void ImageOutput::Writer::advance(int rows) {
  with_type(y_.type, [&](auto number) {
    auto* corner = static_cast<decltype(number)*>(y_.values) + corner_;
    for (; row_ < rows; row_++) write_row(corner + row_ * plane_, sums_ + row_ * width_);
  });
}

}  // namespace wb
