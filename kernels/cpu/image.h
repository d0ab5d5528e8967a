// Reads a convolution's tiles straight from the images, so that no unfolded input ever exists.
//
// Tokens are the points of a grid, image by image. Column `channel * taps + tap` of a token is the
// pixel at its point plus the tap's shift, or zero where that lies outside the image. Neighbouring
// tokens mostly read neighbouring pixels, so a vector of them is one load and a mask:
//
//   tokens    0 1 2 3 | 4 5 6 7      an image 4 wide, and the tap to the left
//   pixels   -1 0 1 2 | 3 4 5 6
//   mask      . x x x | . x x x
//
// Where they do not (at the end of an image, or of a row that the grid does not fill), the vector
// is put together from several such pieces.
#pragma once

#include <array>
#include <vector>

#include "product.h"

namespace wb {

constexpr int kAxes = 3;

// Along one axis of an image of `size` pixels, point i of `count` lies at first + i * step.
struct GridAxis {
  int64_t size, count, first, step;
};

// Contiguous (batch, channels, *axes) images, of which one group's channels are in use.
struct Grid {
  int64_t batch, channels, first_channel;
  std::array<GridAxis, kAxes> axes;

  int64_t plane() const { return axes[0].size * axes[1].size * axes[2].size; }
  int64_t tokens() const { return batch * axes[0].count * axes[1].count * axes[2].count; }
};

// Where each token of a panel lies: along each axis, and as an offset in the first channel.
struct Points {
  int64_t place[kAxes][kMostTokens], offset[kMostTokens];

  Points(const Grid& grid, Span tokens);
};

struct ImageInput {
  const void* values;
  int type;
  Grid grid;
  std::array<std::vector<int64_t>, kAxes> shifts = {{{0}, {0}, {0}}};  // a tap takes one of each

  class Reader : public wb::Reader {
   public:
    Reader(const ImageInput& x, int width, bool paired);
    void move_to(Span tokens, Span next) override;
    Upcoming fill(Span columns, float* tile) override;

   private:
    // Lane i of the tile's vector at `token` is the pixel at offset + i * step.
    struct Piece {
      int64_t offset;
      int token;
    };

    void cut_pieces(const Points& points, int tokens);
    void make_masks(const Points& points, int tokens);
    template <int Step, class Number>
    void fill_columns(const Number* values, Span columns, float* tile) const;
    template <class Number>
    void fill_at_the_ends(const Number* values, int64_t start, const Ints* masks,
                          float* column) const;

    const ImageInput& x_;
    const int cells_, step_;
    const bool paired_;
    std::vector<int64_t> taps_;  // each one's shift, as an offset
    std::vector<Piece> pieces_;  // the first piece of each vector, and then all the others
    std::vector<Ints> owned_;    // the lanes of each piece
    std::vector<Ints> inside_;   // [shift of any axis][vector]: the lanes that stay in the image
    std::vector<Ints> masks_;    // [tap][piece]
    int vectors_ = 0;
    int64_t lowest_ = 0, highest_ = 0;  // of the pieces' offsets
  };
};

struct ImageOutput {
  void* values;
  int type;
  Grid grid;

  class Writer : public wb::Writer {
   public:
    Writer(const ImageOutput& y, Span tokens, Span rows, const float* sums, int width);
    void advance(int rows) override;
    void finish() override {}

   private:
    template <class Number>
    void write_row(Number* to, const float* from) const;

    const ImageOutput& y_;
    const Points points_;
    const int64_t plane_, corner_;
    const float* const sums_;
    const int width_, tokens_;
    int row_ = 0;
  };
};

}  // namespace wb
