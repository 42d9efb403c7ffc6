// The linear cross-entropy: the loss of logits = x * weight^T, and its gradients, with the logits
// never held whole. loss/plan.c cuts the call into sweeps over tiles, and chooses the kernels.
//
//     for each chunk of rows:                     x [rows, width]
//         for each tile of the vocabulary:        tile [rows, columns] = x * weight^T
//             add the tile to the rows' statistics
//         finish the rows' losses                 the tile becomes G, the logits' gradient
//         dx = G * weight,  dweight += G^T * x
//
// Where a tile cannot span the vocabulary, a later sweep makes tiles again from the finished rows.
// Chunking the rows is Liger Kernel's idea (Hsu et al., 2024), and making tiles again, or
// filtering them, is Cut Cross-Entropy's (Wijmans et al., 2024).
#include "llmc/cuda/column_sums.cuh"
#include "llmc/cuda/loss/head.cuh"
#include "llmc/cuda/loss/logits.cuh"
#include "llmc/cuda/memory.cuh"
#include "llmc/cuda/operations.cuh"

namespace llmc {
namespace {

template <typename Body>
llmc_status for_chunks(const Head &head, Body body) {
    int64_t all = head.plan.rows, rows = head.sweep.chunk_rows;
    for (int64_t first = 0; first < all; first += rows) {
        LLMC_TRY(body(Chunk{int(first), int(llmc_min(rows, all - first))}));
    }
    return LLMC_OK;
}

// The short tile comes first, so that the last one, which may be kept, is wide.
template <typename Body>
llmc_status for_tiles(const Head &head, Body body) {
    int64_t all = llmc_columns_before(head.rows.columns, head.sweep.columns_done);
    int64_t columns = head.sweep.tile_columns;
    int64_t end = (llmc_round_up(all, LLMC_HEAD_BLOCK) - 1) % columns + 1;
    for (int64_t first = 0; first < all; first = end, end += columns) {
        LLMC_TRY(body(Columns{int(first), int(llmc_min(end, all) - first)}));
    }
    return LLMC_OK;
}

// ---- A tile

llmc_status take_exponents(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    if (head.plan.hopper) return sm90::head_exponents(head, chunk, columns, error);
    return mma_exponents(head, chunk, columns, error);
}

llmc_status run_row_kernel(const Head &head, Chunk chunk, Columns columns, unsigned passes,
                           llmc_error *error) {
    LogitTile tile = {};
    tile.chunk = chunk;
    tile.columns = columns;
    tile.dtype = head.plan.logits_dtype;
    tile.gradient_dtype = head.in.dtype;
    tile.logits = tile.gradient = head.sweep.tile;
    tile.stride = head.sweep.tile_columns;
    tile.gradient_stride = head.gradient().stride;
    tile.bias = head.in.bias;
    return pass_over_logits(&head.context, head.rows, tile, passes, error);
}

llmc_status take_logits(const Head &head, Chunk chunk, Columns columns, unsigned passes,
                        llmc_error *error) {
    LLMC_TRY(cublas_logits(head, chunk, columns, error));
    return run_row_kernel(head, chunk, columns, passes, error);
}

llmc_status add_dbias(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    if (head.plan.exponent) return sum_dbias(head, chunk, columns, error);
    ColumnSums sums = {head.in.dtype, head.sweep.tile, chunk.rows, columns.count,
                       head.gradient().stride};
    sums.out = head.in.dbias + columns.first;
    sums.accumulate = head.in.accumulate || chunk.first > 0;
    sums.scale = &head.plan.list.totals->unscale;
    return column_sums(&head.context, sums, error);
}

// The tile's part of each gradient that the sweep gives.
llmc_status add_gradients(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    if (head.plan.hopper) {
        LLMC_TRY(sm90::head_gradients(head, chunk, columns, error));
    } else {
        LLMC_TRY(cublas_gradients(head, chunk, columns, error));
    }
    if (!head.gives_dweight(columns)) return LLMC_OK;
    if (head.in.dbias) LLMC_TRY(add_dbias(head, chunk, columns, error));
    bool is_last_chunk = chunk.first + chunk.rows == head.plan.rows;
    return head.sweep.dweight_sums && is_last_chunk ? round_dweight(head, columns, error) : LLMC_OK;
}

llmc_status recompute_gradients(const Head &head, Chunk chunk, Columns columns, llmc_error *error) {
    LLMC_TRY(head.plan.exponent ? take_exponents(head, chunk, columns, error)
                                : take_logits(head, chunk, columns, WRITE_GRADIENT, error));
    return add_gradients(head, chunk, columns, error);
}

// ---- A chunk, in the sweep that finds the statistics

llmc_status exponent_chunk(const Head &head, Chunk chunk, llmc_error *error) {
    LLMC_TRY(choose_offsets(head, chunk, error));
    return for_tiles(head, [&](Columns columns) {
        LLMC_TRY(take_exponents(head, chunk, columns, error));
        LLMC_TRY(collect_sums(head, chunk, columns, error));
        if (!head.is_last(columns)) {
            // As FlashAttention makes its output: the sum comes first, and the row's scale after.
            return head.sweep.dx ? add_gradients(head, chunk, columns, error) : LLMC_OK;
        }
        LLMC_TRY(finish_rows(&head.context, head.rows, chunk, error));
        if (!head.keeps_exponents()) return LLMC_OK;
        LLMC_TRY(scale_exponents(head, chunk, columns, error));
        return add_gradients(head, chunk, columns, error);
    });
}

llmc_status logit_chunk(const Head &head, Chunk chunk, llmc_error *error) {
    Columns all = {0, head.rows.columns};
    bool gradients = head.sweep.dx || head.sweep.dweight;
    if (gradients && !head.rows.loss.shards) {
        LLMC_TRY(
            take_logits(head, chunk, all, GATHER_STATISTICS | FINISH_ROWS | WRITE_GRADIENT, error));
        return add_gradients(head, chunk, all, error);
    }
    LLMC_TRY(for_tiles(head, [&](Columns columns) {
        return take_logits(head, chunk, columns, GATHER_STATISTICS, error);
    }));
    LLMC_TRY(finish_rows(&head.context, head.rows, chunk, error));
    if (!gradients) return LLMC_OK;
    LLMC_TRY(run_row_kernel(head, chunk, all, WRITE_GRADIENT, error));
    return add_gradients(head, chunk, all, error);
}

// ---- A sweep

llmc_status sweep_by_chunks(const Head &head, llmc_error *error) {
    return for_chunks(head, [&](Chunk chunk) {
        LLMC_TRY(gather_x(head, chunk, error));
        if (!head.sweep.statistics) {
            LLMC_TRY(for_tiles(head, [&](Columns columns) {
                return recompute_gradients(head, chunk, columns, error);
            }));
        } else if (head.plan.exponent) {
            LLMC_TRY(exponent_chunk(head, chunk, error));
        } else {
            LLMC_TRY(logit_chunk(head, chunk, error));
        }
        return head.sweep.dx_sums ? scatter_dx(head, chunk, error) : LLMC_OK;
    });
}

llmc_status sweep_by_tiles(const Head &head, llmc_error *error) {
    bool one_chunk = head.sweep.chunk_rows >= head.plan.rows;
    return for_tiles(head, [&](Columns columns) {
        return for_chunks(head, [&](Chunk chunk) {
            if (!one_chunk || columns.first == 0) LLMC_TRY(gather_x(head, chunk, error));
            return recompute_gradients(head, chunk, columns, error);
        });
    });
}

// cuBLASLt takes its sizes from the host, so to skip ignored rows the host must wait for their
// number. That idles the GPU for some microseconds, which only a large call makes up for. Ranks may
// be on different paths, and must not differ in their chunks.
llmc_status drop_ignored_rows(const Head &head, int64_t *rows, llmc_error *error) {
    constexpr double LARGE = 0x1p36; // multiplications in one matmul
    const llmc_linear_logits &in = head.in;
    bool uses_cublas = !head.plan.exponent || (!head.plan.hopper && (in.dx || in.dweight));
    if (!uses_cublas || in.counted_rows_bound || head.rows.loss.shards ||
        double(*rows) * double(in.vocabulary) * double(in.width) < LARGE) {
        return LLMC_OK;
    }
    const char *what = "counting the loss's rows";
    cudaStream_t stream = stream_of(&head.context);
    cudaStreamCaptureStatus capture;
    LLMC_TRY(check(cudaStreamIsCapturing(stream, &capture), what, error));
    if (capture != cudaStreamCaptureStatusNone) return LLMC_OK;
    int32_t counted;
    LLMC_TRY(
        download(&head.context, &counted, &head.plan.list.totals->counted, sizeof counted, error));
    *rows = llmc_max(1, counted);
    return LLMC_OK;
}

// What comes between the list of rows and the first sweep.
llmc_status prepare(const Head &head, llmc_error *error) {
    const llmc_head_plan &plan = head.plan;
    if (head.in.dx) LLMC_TRY(zero_uncounted_dx(head, error));
    if (plan.smoothing.row_weights) LLMC_TRY(prepare_smoothing(head, error));
    if (head.rows.loss.reuse_saved) {
        return finish_rows(&head.context, head.rows, {0, int(plan.rows)}, error);
    }
    return plan.largest_bias ? find_largest_bias(head, error) : LLMC_OK;
}

} // namespace

llmc_status linear_cross_entropy(const llmc_context *context, const llmc_linear_logits *logits,
                                 const llmc_loss *loss, llmc_error *error) {
    llmc_head_plan plan =
        llmc_head_plan_of(&context->device->info, logits, loss, context->workspace);
    Rows rows = {*loss, plan.list, plan.range, int(logits->vocabulary)};
    rows.exponents = plan.exponents;
    auto head_of = [&](const llmc_head_sweep &sweep) {
        Head head = {*context, *logits, plan, sweep, rows};
        head.context.workspace = sweep.scratch;
        head.context.workspace_bytes = sweep.scratch_bytes;
        return head;
    };

    LLMC_TRY(list_rows(context, rows, plan.rows, logits->dtype == LLMC_F16, error));
    LLMC_TRY(drop_ignored_rows(head_of(plan.sweeps[0]), &plan.rows, error));
    LLMC_TRY(prepare(head_of(plan.sweeps[0]), error));
    for (int i = 0; i < plan.sweep_count; i++) {
        Head head = head_of(plan.sweeps[i]);
        LLMC_TRY(llmc_columns_are_outer(&head.sweep) ? sweep_by_tiles(head, error)
                                                     : sweep_by_chunks(head, error));
    }
    return reduce_rows(context, rows, error);
}

} // namespace llmc
