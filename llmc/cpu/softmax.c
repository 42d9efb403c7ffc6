// The scaled masked softmax. A row passes through the stack in segments, once to be summed and
// once to be written, so its length is free and it may be overwritten in place.
#include "llmc/cpu/cpu.h"

enum { SEGMENT = 2048 };

typedef struct softmax_row {
    const llmc_cpu_kernels *kernels;
    const llmc_softmax *op;
    int64_t index, head;
    int64_t start;   // of its first element
    int64_t visible; // the keys that the causal mask leaves
    const uint8_t *mask;
} softmax_row;

static softmax_row row_at(const llmc_context *context, const llmc_softmax *op, int64_t index) {
    int64_t query = index % op->queries, head = index / op->queries % op->heads;
    int64_t batch = index / op->queries / op->heads;
    softmax_row row = {.kernels = llmc_kernels_of(context),
                       .op = op,
                       .index = index,
                       .head = head,
                       .start = index * op->keys,
                       .visible = op->keys};
    if (op->causal) row.visible = llmc_max(query + op->keys - op->queries + 1, 0);
    if (op->mask) {
        row.mask = op->mask + batch * op->mask_batch_stride + head * op->mask_head_stride +
                   query * op->mask_query_stride;
    }
    return row;
}

static int64_t segment_length(const softmax_row *row, int64_t first) {
    return llmc_min(SEGMENT, row->visible - first);
}

static void hide(const softmax_row *row, int64_t first, float *values, float filler) {
    if (!row->mask) return;
    const uint8_t *mask = row->mask + first;
    int64_t count = segment_length(row, first);
    for (int64_t i = 0; i < count; i++) values[i] = mask[i] ? filler : values[i];
}

static void read_segment(const softmax_row *row, const void *tensor, int64_t first, float factor,
                         float filler, float *values) {
    llmc_dtype dtype = row->op->dtype;
    int64_t count = segment_length(row, first);
    llmc_widen(row->kernels, llmc_element(tensor, dtype, row->start + first), dtype, count, values);
    llmc_scale(values, count, factor);
    hide(row, first, values, filler);
}

static void write_segment(const softmax_row *row, void *tensor, int64_t first, float *values) {
    llmc_dtype dtype = row->op->dtype;
    hide(row, first, values, 0);
    llmc_narrow(values, segment_length(row, first), llmc_element(tensor, dtype, row->start + first),
                dtype);
}

static void zero_future(const softmax_row *row, void *tensor) {
    llmc_dtype dtype = row->op->dtype;
    llmc_zero(llmc_element(tensor, dtype, row->start + row->visible), dtype,
              row->op->keys - row->visible);
}

static void forward_row(const softmax_row *row) {
    const llmc_softmax *op = row->op;
    float values[SEGMENT], offset = op->offset ? op->offset[row->head] : -INFINITY;
    float row_max = offset;
    double sum = 0;
    for (int64_t first = 0; first < row->visible; first += SEGMENT) {
        int64_t count = segment_length(row, first);
        read_segment(row, op->scores, first, op->scale, -INFINITY, values);
        float new_max = row->kernels->maximum(values, count);
        if (new_max > row_max) sum *= expf(row_max - new_max), row_max = new_max;
        sum += row->kernels->exponentiate(values, count, row_max, NULL);
    }
    double offset_term = offset == -INFINITY ? 0 : expf(offset - row_max);
    sum += offset_term;
    if (op->offset_probabilities) {
        op->offset_probabilities[row->index] = sum == 0 ? 0 : (float)(offset_term / sum);
    }
    for (int64_t first = 0; first < row->visible; first += SEGMENT) {
        int64_t count = segment_length(row, first);
        if (row->visible > SEGMENT) { // a lone segment's exponentials are still at hand
            read_segment(row, op->scores, first, op->scale, -INFINITY, values);
            row->kernels->exponentiate(values, count, row_max, NULL);
        }
        llmc_scale(values, count, sum == 0 ? 0 : (float)(1 / sum));
        write_segment(row, op->probabilities, first, values);
    }
    zero_future(row, op->probabilities);
}

// dscores = scale * p * (dp - sum of p * dp). The offset is an unscaled logit whose dp is 0.
static void backward_row(const softmax_row *row) {
    const llmc_softmax *op = row->op;
    float p[SEGMENT], dp[SEGMENT];
    double sum = 0;
    for (int64_t first = 0; first < row->visible; first += SEGMENT) {
        read_segment(row, op->probabilities, first, 1, 0, p);
        read_segment(row, op->dprobabilities, first, 1, 0, dp);
        sum += row->kernels->dot(p, dp, segment_length(row, first));
    }
    if (op->doffset) op->doffset[row->index] = -op->offset_probabilities[row->index] * (float)sum;
    for (int64_t first = 0; first < row->visible; first += SEGMENT) {
        int64_t count = segment_length(row, first);
        if (row->visible > SEGMENT) {
            read_segment(row, op->probabilities, first, 1, 0, p);
            read_segment(row, op->dprobabilities, first, 1, 0, dp);
        }
        for (int64_t i = 0; i < count; i++) dp[i] = op->scale * p[i] * (dp[i] - (float)sum);
        write_segment(row, op->dscores, first, dp);
    }
    zero_future(row, op->dscores);
}

static void for_each_row(const llmc_context *context, const llmc_softmax *op,
                         void (*visit)(const softmax_row *)) {
    int64_t rows = op->batch * op->heads * op->queries;
#pragma omp parallel for schedule(guided) if (rows * op->keys > LLMC_PARALLEL_ELEMENTS)
    for (int64_t index = 0; index < rows; index++) {
        softmax_row row = row_at(context, op, index);
        visit(&row);
    }
}

llmc_status llmc_cpu_softmax_forward(const llmc_context *context, const llmc_softmax *op,
                                     llmc_error *error) {
    (void)error;
    for_each_row(context, op, forward_row);
    return LLMC_OK;
}

llmc_status llmc_cpu_softmax_backward(const llmc_context *context, const llmc_softmax *op,
                                      llmc_error *error) {
    (void)error;
    for_each_row(context, op, backward_row);
    return LLMC_OK;
}
