// The CUDA back end's entries in the table of backend.h, one file an operation.
#pragma once

#include "llmc/cuda/vector.cuh"

namespace llmc {

llmc_status fill(const llmc_context *, const llmc_fill *, llmc_error *);
llmc_status convert(const llmc_context *, const llmc_convert *, llmc_error *);
llmc_status nf4_quantize(const llmc_context *, const llmc_nf4 *, llmc_error *);
llmc_status nf4_dequantize(const llmc_context *, const llmc_nf4 *, llmc_error *);
llmc_status sum(const llmc_context *, const llmc_sum *, llmc_error *);
llmc_status adamw(const llmc_context *, const llmc_adamw *, llmc_error *);
llmc_status muon(const llmc_context *, const llmc_muon *, llmc_error *);
llmc_status embedding_forward(const llmc_context *, const llmc_embedding *, llmc_error *);
llmc_status embedding_backward(const llmc_context *, const llmc_embedding *, llmc_error *);
llmc_status norm_forward(const llmc_context *, const llmc_norm *, llmc_error *);
llmc_status norm_backward(const llmc_context *, const llmc_norm *, llmc_error *);
llmc_status linear_forward(const llmc_context *, const llmc_linear_forward *, llmc_error *);
llmc_status linear_backward(const llmc_context *, const llmc_linear_backward *, llmc_error *);
llmc_status fp8_cast(const llmc_context *, const llmc_fp8_cast *, llmc_error *);
llmc_status fp8_forward(const llmc_context *, const llmc_fp8_linear *, llmc_error *);
llmc_status fp8_backward(const llmc_context *, const llmc_fp8_linear *, llmc_error *);
llmc_status rope_forward(const llmc_context *, const llmc_rope *, llmc_error *);
llmc_status rope_backward(const llmc_context *, const llmc_rope *, llmc_error *);
llmc_status attention_forward(const llmc_context *, const llmc_attention *, llmc_error *);
llmc_status attention_backward(const llmc_context *, const llmc_attention *, llmc_error *);
llmc_status cross_entropy(const llmc_context *, const llmc_stored_logits *, const llmc_loss *,
                          llmc_error *);
llmc_status linear_cross_entropy(const llmc_context *, const llmc_linear_logits *,
                                 const llmc_loss *, llmc_error *);

llmc_status begin_capture(llmc_device *, void **stream, llmc_error *);
llmc_status end_capture(const llmc_context *, void **graph, llmc_error *);
llmc_status launch_graph(const llmc_context *, void *graph, llmc_error *);
void free_graph(llmc_device *, void *graph);

llmc_status set_mark(const llmc_context *, llmc_mark *, llmc_error *);
llmc_status seconds_between(const llmc_context *, const llmc_mark *from, const llmc_mark *to,
                            double *seconds, llmc_error *);
void free_mark(llmc_device *, llmc_mark *);
void begin_range(const char *name);
void end_range();
double bytes_per_second(llmc_device *);

// Hopper's entries. Each hands the shapes that its kernels do not serve to the portable one above.
llmc_status hopper_muon(const llmc_context *, const llmc_muon *, llmc_error *);
llmc_status hopper_linear_forward(const llmc_context *, const llmc_linear_forward *, llmc_error *);
llmc_status hopper_linear_backward(const llmc_context *, const llmc_linear_backward *,
                                   llmc_error *);
llmc_status hopper_fp8_forward(const llmc_context *, const llmc_fp8_linear *, llmc_error *);
llmc_status hopper_fp8_backward(const llmc_context *, const llmc_fp8_linear *, llmc_error *);
llmc_status hopper_fp8_linear_cross_entropy(const llmc_context *, const llmc_linear_logits *,
                                            const llmc_loss *, llmc_error *);
llmc_status hopper_attention_forward(const llmc_context *, const llmc_attention *, llmc_error *);
llmc_status hopper_attention_backward(const llmc_context *, const llmc_attention *, llmc_error *);
llmc_status hopper_attention_rope_backward(const llmc_context *, const llmc_attention *,
                                           const llmc_rope *, llmc_error *);

// Calls `body` with std::integral_constant<int, 8> where every row allows 16-byte accesses, and
// with 1 otherwise.
template <typename Body, typename... Pointers>
llmc_status with_vector_width(int64_t row_elements, Body body, Pointers... pointers) {
    bool wide = row_elements % 8 == 0 && (is_aligned(pointers, 16) && ...);
    return wide ? body(std::integral_constant<int, 8>{}) : body(std::integral_constant<int, 1>{});
}

// Blocks of 256 threads, a thread for each item.
inline Grid thread_each(int64_t items) { return {unsigned(llmc_ceil_div(items, 256)), 256}; }

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline int position_of(const llmc_positions &positions, int row) {
    int start = positions.document_starts ? positions.document_starts[row] : 0;
    return row % int(positions.length) + int(positions.first) - start;
}

} // namespace llmc
