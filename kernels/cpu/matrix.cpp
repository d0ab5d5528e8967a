// The products of a linear layer, whose tokens are the rows of a matrix.
#include "api.h"
#include "gradient.h"

namespace wb {
namespace {

// An output of this size would leave L2 before anyone read it, so it is written past the caches.
constexpr int64_t kStreamBytes = 4 << 20;

struct Input {
  const float* values;
  int64_t columns, stride;

  class Reader : public wb::Reader {
   public:
    Reader(const Input& x, int width) : x_(x), width_(width) {}

    void move_to(Span tokens, Span next) override { tokens_ = tokens, next_ = next; }

    Upcoming fill(Span columns, float* tile) override {
      const float* corner = x_.values + tokens_.first * x_.stride + columns.first;
      transpose(corner, x_.stride, tile, width_, tokens_.size, columns.size);
      const int lines = ceil_div(columns.size, kLineFloats);
      if (columns.first + columns.size < x_.columns) {
        return {corner + columns.size, x_.stride, tokens_.size, lines};
      }
      return {x_.values + next_.first * x_.stride, x_.stride, next_.size, lines};
    }

   private:
    const Input& x_;
    const int width_;
    Span tokens_, next_;
  };
};

struct Output {
  float* values;
  int64_t stride;
  bool stream;

  // Writes a little at a time, so that the writes overlap the arithmetic.
  class Writer : public wb::Writer {
   public:
    Writer(const Output& y, Span tokens, Span rows, const float* sums, int width)
        : y_(y),
          corner_(y.values + tokens.first * y.stride + rows.first),
          sums_(sums),
          width_(width),
          tokens_(tokens.size),
          rows_(rows.size) {}

    // Goes just fast enough to keep up.
    void advance(int rows) override {
      const int pieces = ceil_div(width_ / kLanes * (rows - finished_), kLineFloats);
      finished_ = rows;
      for (int i = 0; i < pieces && row_ + kLineFloats <= rows; i++) write_piece();
    }

    void finish() override {
      while (row_ < rows_) write_piece();
    }

   private:
    // A piece is one vector of tokens by one cache line of rows.
    void write_piece() {
      const int rows = extent(row_, kLineFloats, rows_), tokens = extent(token_, kLanes, tokens_);
      const float* from = sums_ + row_ * width_ + token_;
      float* to = corner_ + token_ * y_.stride + row_;
      if (y_.stream && tokens == kLanes) {
        transpose_square<true>(from, width_, to, y_.stride);
      } else {
        prefetch_to_l2<kLanes>(to + kLineFloats, y_.stride);
        transpose(from, width_, to, y_.stride, rows, tokens);
      }
      token_ += kLanes;
      if (token_ >= tokens_) token_ = 0, row_ += kLineFloats;
    }

    const Output& y_;
    float* const corner_;
    const float* const sums_;
    const int width_, tokens_, rows_;
    int finished_ = 0, row_ = 0, token_ = 0;
  };
};

bool worth_streaming(const float* y, int64_t tokens, int64_t rows) {
  return kLanes == kLineFloats && tokens * rows * int64_t{sizeof(float)} >= kStreamBytes &&
         rows % kLineFloats == 0 && reinterpret_cast<uintptr_t>(y) % kLineBytes == 0;
}

}  // namespace
}  // namespace wb

const char* wb_instruction_set(void) { return wb::kInstructionSet; }

int64_t wb_thread_bytes(void) { return sizeof(wb::Scratch); }

int wb_product(const float* x, int64_t tokens, int64_t x_stride, const void* packed, int64_t rows,
               int64_t columns, const float* bias, float* y, int threads) {
  using namespace wb;
  const Output output{y, rows, worth_streaming(y, tokens, rows)};
  return multiply(Input{x, columns, x_stride}, tokens, *static_cast<const Packed*>(packed), bias,
                  output, threads);
}

int wb_weight_gradient(const float* dy, int64_t dy_stride, const float* x, int64_t x_stride,
                       int64_t tokens, int64_t rows, int64_t columns, const uint8_t* mask,
                       float* gradient, int threads) {
  using namespace wb;
  return WeightGradient(tokens, rows, columns, mask, gradient, threads)
      .compute(Input{dy, rows, dy_stride}, Input{x, columns, x_stride});
}

void wb_transpose(const float* from, float* to, int64_t matrices, int64_t rows, int64_t columns,
                  int threads) {
  using namespace wb;
  constexpr int kSide = 64;  // a square of this side, and its transpose, fit in L1
  const int64_t down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
#pragma omp parallel for schedule(static) num_threads(threads) if (matrices * down * across > 4)
  for (int64_t square = 0; square < matrices * down * across; square++) {
    const int64_t first = square / (down * across) * rows * columns;
    const int64_t row = square / across % down * kSide, column = square % across * kSide;
    transpose(from + first + row * columns + column, columns, to + first + column * rows + row,
              rows, extent(row, kSide, rows), extent(column, kSide, columns));
  }
}
