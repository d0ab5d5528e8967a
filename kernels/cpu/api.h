// The C ABI of the CPU kernels. Strides count elements. The caller owns every buffer and has
// checked that every size is at least 1. No result depends on `threads`. A mask holds 0 or 1.
// A function that returns an int returns 0, or 1 if there was no memory for scratch space.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

// What a tensor given as `void*` holds. Sums are in fp32 for all three.
enum wb_type { WB_FP32, WB_FP16, WB_BF16 };

// The instruction set of this build: "avx512", "avx2", "neon" or "generic".
const char* wb_instruction_set(void);

// Whether this build multiplies bf16 numbers as they are. If not, it widens them to fp32 first.
int wb_has_bf16_products(void);

// For tests: takes this one of any rival tiles, modulo their number. With -1, they are timed again.
void wb_force_tile(int tile);

// The scratch space that each thread keeps.
int64_t wb_thread_bytes(void);

// Bytes to allocate for wb_pack. A sparse weight touches only some of them.
int64_t wb_packed_bytes(int64_t rows, int64_t columns);

// Packs the non-zeros of a (rows, columns) weight. One of the two strides must be 1, so swapping
// them packs the transpose. Every weight packs correctly, in the format that suits it. The
// result serves only an x of `product_type`. If that is bf16, the weight is rounded to it.
int wb_pack(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
            int64_t column_stride, int product_type, void* packed, int threads);

// About what share of a dense product's arithmetic that weight's would take. It reads a sample.
double wb_cost(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
               int64_t column_stride);

// y = x W^T + bias. x: (tokens, columns), whose `x_stride` is WB_TRANSPOSED if its transpose is
// contiguous; y: (tokens, rows), contiguous, or its transpose is; bias: (rows) or null.
enum { WB_TRANSPOSED = -1 };
int wb_product(const void* x, int type, int64_t tokens, int64_t x_stride, const void* packed,
               const float* bias, void* y, int y_transposed, int threads);

// The same for one token, on a packing of its own that is slow to make. Its size depends on the
// weight, and is 0 for one that it cannot hold.
int64_t wb_vector_packed_bytes(const void* weight, int type, int64_t rows, int64_t columns,
                               int64_t row_stride, int64_t column_stride);
void wb_pack_vector(const void* weight, int type, int64_t rows, int64_t columns, int64_t row_stride,
                    int64_t column_stride, void* packed, int threads);
int wb_vector_product(const void* x, int type, const void* packed, const float* bias, void* y,
                      int threads);

// gradient = dy^T x, as a contiguous (rows, columns). With a `mask` of that layout, only the
// entries inside it are computed, and the rest are zero. dy: (tokens, rows); x: (tokens, columns).
// `bias_gradient`, (rows) or null, gets the sum of dy while that is in the cache.
int wb_weight_gradient(const void* dy, int64_t dy_stride, const void* x, int64_t x_stride, int type,
                       int64_t tokens, int64_t rows, int64_t columns, const uint8_t* mask,
                       float* gradient, float* bias_gradient, int threads);

// y = x W^T + bias, for a W in the layout of compressed.h, which the caller has checked. All is
// contiguous. The second is for one token, and its `quarters` may be null.
int wb_compressed_product(const void* x, int type, int64_t tokens, int64_t rows, int64_t columns,
                          const int32_t* offsets, const void* indices, const float* values,
                          const float* bias, void* y, int threads);
int wb_compressed_vector_product(const void* x, int type, int64_t rows, int64_t columns,
                                 const int32_t* offsets, const void* indices, const float* values,
                                 const uint32_t* quarters, const float* bias, void* y, int threads);

int64_t wb_compressed_quarters_words(int64_t rows, int64_t columns);
// Returns whether W has two entries in every four columns. Only then are the `quarters` of any use.
int wb_compressed_quarters(int64_t rows, int64_t columns, const int32_t* offsets,
                           const void* indices, uint32_t* quarters);

// The offsets and indices of W^T, and the place of each of its entries among W's.
void wb_compressed_transpose(int64_t rows, int64_t columns, const int32_t* offsets,
                             const void* indices, int32_t* turned_offsets, void* turned_indices,
                             int32_t* places);

// Writes dx = dy W, and dy^T x into `gradient`, which lies as the `room` values do, with zeros for
// the spare ones. One of the two may be null. x is read only for the second. `bias_gradient`,
// (rows) or null, gets the sum of dy. The offsets, indices and places are W^T's. With no dx, the
// first two are W's own, and `places` is not read.
int wb_compressed_gradients(const void* dy, const void* x, int type, int64_t tokens, int64_t rows,
                            int64_t columns, const int32_t* offsets, const void* indices,
                            const int32_t* places, const float* values, int64_t room, void* dx,
                            float* gradient, float* bias_gradient, int threads);

// Keeps 2 of every 4 tokens of each feature, by common/mvue_rule.h. dy and `estimate` are a
// contiguous (tokens, features), and `draws` has a row for every 4 tokens.
void wb_mvue(const void* dy, const float* draws, void* estimate, int type, int64_t tokens,
             int64_t features, int threads);

// Output i reads the input at i * stride + k * dilation - padding for each k below `kernel`, and
// zero where there is none. An axis that a convolution lacks has padding 0, and 1 for the rest.
typedef struct {
  int64_t input, output, kernel, stride, dilation, padding;
} wb_axis;

// `inputs` and `outputs` are the channels of one group. Every tensor is contiguous:
//   x, dx     (batch, groups * inputs, *input)
//   y, dy     (batch, groups * outputs, *output)
//   weight    (groups * outputs, inputs, *kernel), and so are its mask and gradient
typedef struct {
  int64_t batch, groups, inputs, outputs;
  wb_axis axes[3];
  int64_t type;
} wb_convolution;

// Packs a weight for wb_convolve, or with `back` for wb_convolve_back. The result serves any batch,
// input, output and padding. `type` is the weight's own, and the shape's is as `product_type`
// above.
int64_t wb_convolution_packed_bytes(const wb_convolution* shape, int back);
int wb_pack_convolution(const wb_convolution* shape, int back, const void* weight, int type,
                        void* packed, int threads);

// `bias` has an entry for each channel of the result, or is null. Going back gives the input
// gradient of a convolution, and the output of a transposed one.
int wb_convolve(const wb_convolution* shape, const void* x, const void* packed, const float* bias,
                void* y, int threads);
int wb_convolve_back(const wb_convolution* shape, const void* dy, const void* packed,
                     const float* bias, void* dx, int threads);

// `mask` is as in wb_weight_gradient.
int wb_convolution_weight_gradient(const wb_convolution* shape, const void* dy, const void* x,
                                   const uint8_t* mask, float* gradient, int threads);

// Transposes each of some contiguous (rows, columns) matrices, as to move an image's channels.
void wb_transpose(const float* from, float* to, int64_t matrices, int64_t rows, int64_t columns,
                  int threads);

// Chooses the 2:4 or 2:4t mask of a contiguous (rows, columns) weight, by magnitude or by signed
// value. Each output may be null: `mask` gets 0 or 1, `pruned` the masked weight and `copy` the
// weight as it was. `pruned` may be `weight` itself.
void wb_select(const float* weight, int64_t rows, int64_t columns, int transposable, int by_sign,
               uint8_t* mask, float* pruned, float* copy, int threads);

// The transposable n:m mask of each contiguous (rows, columns) matrix that keeps the most entries,
// and of those the highest total score.
int wb_best_mask(const float* scores, int64_t matrices, int64_t rows, int64_t columns, int n, int m,
                 uint8_t* mask, int threads);

// The mask of the `count` highest scores that are set in `among`, which must hold as many. NaN
// ranks highest, and the lowest index wins a tie.
int wb_top(const float* scores, const uint8_t* among, int64_t size, int64_t count, uint8_t* mask);

// Sets a bit of `marks` for each score, or magnitude, that is above `least` or is NaN, except at
// the `excluded` places in `without`. `marks` has a word for each 64 scores. Returns how many are
// set.
int64_t wb_mark_above(const float* scores, int64_t size, float least, int by_magnitude,
                      const int64_t* without, int64_t excluded, uint64_t* marks, int threads);

// The places of the bits that are set, in order.
void wb_list_marks(const uint64_t* marks, int64_t words, int64_t* places);

// For each wanted position, whether it is `among` the others, and if so its place there. If not, it
// gets some valid place. Both lists ascend strictly, and `among` is not empty.
void wb_find(const int64_t* wanted, int64_t count, const int64_t* among, int64_t size,
             int32_t* places, uint8_t* found, int threads);

// Everything that the mask statistics count in a contiguous (rows, columns) weight, in one pass.
// The dense weight is what wb_restore would make of `weight` and `latent`. `previous` is an earlier
// mask. `history` has bit 0 where any mask kept the entry, and bit 1 where the first did.
// The outputs must start as zeros:
//   totals        the non-zeros; the entries that are kept, differ from `previous`, were ever kept,
//                 were kept first, and were kept first and now; the dense weight's sum of
//                 magnitudes inside the mask and in all; and its sum of squares, likewise
//   groups        (2^width) how often each run of `width` mask bits occurs, the first bit highest
//   live_rows, live_columns    whether each holds a non-zero
void wb_census(const float* weight, const float* latent, const uint8_t* mask,
               const uint8_t* previous, const uint8_t* history, int64_t rows, int64_t columns,
               int width, double* totals, int64_t* groups, uint8_t* live_rows,
               uint8_t* live_columns);

// The dense weight is `latent` where `weight` is pruned and still zero, and elsewhere `weight`.
// Writes it to `weight`, or with `in_latent` to `latent`. Then, unless `grad` is null, adds `decay`
// times its pruned entries to that.
void wb_restore(float* weight, float* latent, const uint8_t* mask, float* grad, float decay,
                int in_latent, int64_t size, int threads);

// The same, where the dense weight is `latent` wherever `weight` still equals `written`.
void wb_restore_written(float* weight, float* latent, const float* written, int in_latent,
                        int64_t size, int threads);

// Shrinks each kept weight by the largest magnitude that its group of 4 prunes, scales it, and
// zeroes the rest. `size` is a multiple of 4.
void wb_soft_threshold(const float* weight, const uint8_t* mask, float scale, float* soft,
                       int64_t size, int threads);

// Copies `values` to `copy`, unless that is null, and with zeros outside the mask to `masked`,
// which may be `values` itself.
void wb_apply_mask(const float* values, const uint8_t* mask, float* masked, float* copy,
                   int64_t size, int threads);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
