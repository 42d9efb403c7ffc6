// The CPU back end. Every sum has an order that the shapes alone fix, so no result depends on the
// number of threads. Tiles live on the stack: a thread needs less than 384 KiB of it.
#ifndef LLMC_CPU_CPU_H
#define LLMC_CPU_CPU_H

#include "llmc/backend.h"
#include "llmc/base/error.h"
#include "llmc/cpu/kernels.h"

#ifdef _OPENMP
#include <omp.h>
#endif

typedef struct llmc_cpu_device {
    llmc_device base;
    const llmc_cpu_kernels *kernels;
} llmc_cpu_device;

// A loop over fewer elements than this is over before other threads would have started.
enum { LLMC_PARALLEL_ELEMENTS = 1 << 15 };

static inline const llmc_cpu_kernels *llmc_kernels_of(const llmc_context *context) {
    return ((const llmc_cpu_device *)context->device)->kernels;
}

static inline int llmc_cpu_threads(void) {
#ifdef _OPENMP
    return omp_get_max_threads();
#else
    return 1;
#endif
}

static inline llmc_status llmc_require_f32(llmc_dtype dtype, llmc_error *error) {
    if (dtype == LLMC_F32) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "a model on the CPU runs in fp32, not %s",
                     llmc_dtype_name(dtype));
}

static inline int64_t llmc_position_of(const llmc_positions *positions, int64_t row) {
    int64_t start = positions->document_starts ? positions->document_starts[row] : 0;
    return row % positions->length + positions->first - start;
}

static inline void llmc_widen(const llmc_cpu_kernels *kernels, const void *from, llmc_dtype dtype,
                              int64_t count, float *to) {
    kernels->widen((llmc_matrix){.data = from, .dtype = dtype}, 1, count, to, 0);
}

static inline void llmc_scale(float *values, int64_t count, float factor) {
    if (factor == 1) return;
    for (int64_t i = 0; i < count; i++) values[i] *= factor;
}

static inline void llmc_zero(void *values, llmc_dtype dtype, int64_t count) {
    memset(values, 0, (size_t)count * llmc_dtype_bytes(dtype));
}

void llmc_narrow(const float *from, int64_t count, void *to, llmc_dtype dtype);
// sums[j] = the sum of values[i * stride + j] over the rows, found in double precision.
void llmc_sum_columns(const float *values, int64_t rows, int64_t columns, int64_t stride,
                      float *sums, bool accumulate);

llmc_status llmc_cpu_fill(const llmc_context *context, const llmc_fill *op, llmc_error *error);
llmc_status llmc_cpu_convert(const llmc_context *context, const llmc_convert *op,
                             llmc_error *error);
llmc_status llmc_cpu_nf4_quantize(const llmc_context *context, const llmc_nf4 *op,
                                  llmc_error *error);
llmc_status llmc_cpu_nf4_dequantize(const llmc_context *context, const llmc_nf4 *op,
                                    llmc_error *error);
llmc_status llmc_cpu_copy_rows(const llmc_context *context, const llmc_copy_rows *op,
                               llmc_error *error);
llmc_status llmc_cpu_sum(const llmc_context *context, const llmc_sum *op, llmc_error *error);
llmc_status llmc_cpu_adamw(const llmc_context *context, const llmc_adamw *op, llmc_error *error);
llmc_status llmc_cpu_muon(const llmc_context *context, const llmc_muon *op, llmc_error *error);

llmc_status llmc_cpu_embedding_forward(const llmc_context *context, const llmc_embedding *op,
                                       llmc_error *error);
llmc_status llmc_cpu_embedding_backward(const llmc_context *context, const llmc_embedding *op,
                                        llmc_error *error);
llmc_status llmc_cpu_norm_forward(const llmc_context *context, const llmc_norm *op,
                                  llmc_error *error);
llmc_status llmc_cpu_norm_backward(const llmc_context *context, const llmc_norm *op,
                                   llmc_error *error);
llmc_status llmc_cpu_linear_forward(const llmc_context *context, const llmc_linear_forward *op,
                                    llmc_error *error);
llmc_status llmc_cpu_linear_backward(const llmc_context *context, const llmc_linear_backward *op,
                                     llmc_error *error);
llmc_status llmc_cpu_rope_forward(const llmc_context *context, const llmc_rope *op,
                                  llmc_error *error);
llmc_status llmc_cpu_rope_backward(const llmc_context *context, const llmc_rope *op,
                                   llmc_error *error);

llmc_status llmc_cpu_attention_forward(const llmc_context *context, const llmc_attention *op,
                                       llmc_error *error);
llmc_status llmc_cpu_attention_backward(const llmc_context *context, const llmc_attention *op,
                                        llmc_error *error);
llmc_status llmc_cpu_softmax_forward(const llmc_context *context, const llmc_softmax *op,
                                     llmc_error *error);
llmc_status llmc_cpu_softmax_backward(const llmc_context *context, const llmc_softmax *op,
                                      llmc_error *error);
llmc_status llmc_cpu_cross_entropy(const llmc_context *context, const llmc_stored_logits *op,
                                   const llmc_loss *loss, llmc_error *error);
llmc_status llmc_cpu_linear_cross_entropy(const llmc_context *context, const llmc_linear_logits *op,
                                          const llmc_loss *loss, llmc_error *error);

size_t llmc_cpu_rope_bytes(const llmc_device_info *info, const llmc_layer_shape *shape);
size_t llmc_cpu_attention_bytes(const llmc_device_info *info, const llmc_attention *op);
size_t llmc_cpu_cross_entropy_bytes(const llmc_device_info *info, const llmc_stored_logits *op,
                                    const llmc_loss *loss);
size_t llmc_cpu_linear_cross_entropy_bytes(const llmc_device_info *info,
                                           const llmc_linear_logits *op, const llmc_loss *loss);

#endif
