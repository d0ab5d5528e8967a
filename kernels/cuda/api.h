// The C ABI of the CUDA kernels. A library is built for one architecture.
//
// The caller owns every buffer. Pointers are aligned to 16 bytes, sizes are at least 1, and strides
// count elements. Each launch goes on `stream` of `device`, allocates nothing and never waits.
// A function returns null, or says what went wrong.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

enum wb_type { WB_FP16, WB_BF16, WB_FP32 };
enum wb_rule { WB_NON_ZEROS, WB_BY_MAGNITUDE, WB_BY_SIGN };

// A (rows, columns) matrix that is packed or masked has a `stride` that is a multiple of 8, and
// zeros from the end of each row up to the next multiple of 8.

// Keeps what `rule` says of the weight, converts it to `element`, and writes it as in packed.h: W
// to `packed` and W^T to `transposed`. Either may be null. `source` is `element` or WB_FP32.
// WB_NON_ZEROS packs the mask that the weight already has; the others choose a 2:4t mask.
const char* wb_pack(const void* weight, int source, int64_t rows, int64_t columns, int64_t stride,
                    int rule, int element, void* packed, void* transposed, int device,
                    void* stream);

// Chooses the 2:4 or 2:4t mask. Each output has the weight's strides and may be null: `mask` gets 0
// or 1, and `pruned` the masked weight.
const char* wb_select(const void* weight, int type, int64_t rows, int64_t columns, int64_t stride,
                      int transposable, int by_sign, uint8_t* mask, void* pruned, int device,
                      void* stream);

// Keeps 2 of every 4 tokens of each feature, by common/mvue_rule.h. dy and `estimate` are a
// contiguous (4 * groups, features), and `draws` is (groups, features), a multiple of 8 wide.
const char* wb_mvue(const void* dy, const float* draws, void* estimate, int element, int64_t groups,
                    int64_t features, int device, void* stream);

// The same estimate of dy: (tokens, features), written to `packed` as its transpose. The draws come
// from the device's own `*seed`, as draws.h says, with the features counted from `first_feature`.
const char* wb_pack_estimate(const void* dy, int element, int64_t tokens, int64_t features,
                             int64_t stride, const int64_t* seed, int64_t first_feature,
                             void* packed, int device, void* stream);

// Bit i is set if wb_gemm's tile i fits in this device's shared memory.
const char* wb_tiles(int* tiles, int device, void* stream);

// y = x W^T + bias, summed in fp32. `rows` and `columns` are the padded ones of packed.h.
// x: (tokens, columns); y: (tokens, rows), contiguous; bias: (rows) or null. Before sm_90a,
// `tokens` is a multiple of 8.
const char* wb_gemm(int tile, int element, const void* packed, int64_t rows, int64_t columns,
                    const void* x, int64_t tokens, int64_t x_stride, const void* bias, void* y,
                    int device, void* stream);

// y = A x, summed in fp32, for a packed A of (rows, tokens). `rows` is the padded one.
// x: (tokens, features); y: (rows, features), contiguous. `features` is a multiple of 8, and before
// sm_90a, `tokens` is one of 128.
const char* wb_gradient(int element, const void* packed, int64_t rows, const void* x,
                        int64_t tokens, int64_t features, int64_t x_stride, void* y, int device,
                        void* stream);

// After wb_gemm: where wb_pack found more non-zeros than 2:4 allows, computes y again from the
// whole weight, slowly. Elsewhere it does nothing. `rows` and `columns` are the weight's own,
// unpadded.
const char* wb_repair(int element, const void* packed, const void* weight, int source, int64_t rows,
                      int64_t columns, int64_t row_stride, int64_t column_stride, const void* x,
                      int64_t tokens, int64_t x_stride, const void* bias, void* y, int device,
                      void* stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
