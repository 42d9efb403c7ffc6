#include "llmc/cli/profile/profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/buffer.h"
#include "llmc/base/error.h"

// One call.
typedef struct span {
    llmc_mark begin, end;
    llmc_profile_row *row;
} span;

struct llmc_profile {
    llmc_backend table; // first, so that a device's table leads back here
    const llmc_backend *inner;
    llmc_device *device;
    llmc_context context; // of the latest call

    bool in_step;
    int depth;         // of calls: an operation may be made of others
    llmc_buffer spans; // their marks serve step after step
    size_t spans_used;

    int64_t steps_seen;
    llmc_profile_totals totals;
};

static llmc_profile *profile_of(const llmc_context *context) {
    return (llmc_profile *)context->device->backend;
}

static const llmc_backend *inner(const llmc_context *context) { return profile_of(context)->inner; }

static span *span_at(const llmc_profile *profile, size_t index) {
    return (span *)(void *)profile->spans.bytes + index;
}

// ---- Timing a call

// NULL when the table is full.
static llmc_profile_row *count_call(llmc_profile_totals *totals, const llmc_cost *cost) {
    llmc_profile_row *row = totals->rows, *end = row + totals->row_count;
    while (row < end && strcmp(row->cost.name, cost->name) != 0) row++;
    if (row < end) {
        row->cost.flops += cost->flops;
        row->cost.bytes += cost->bytes;
        row->calls++;
    } else if (totals->row_count < LLMC_MAX_PROFILE_ROWS) {
        *row = (llmc_profile_row){*cost, .calls = 1};
        totals->row_count++;
    } else {
        return NULL;
    }
    return row;
}

static llmc_status open_span(llmc_profile *profile, const llmc_cost *cost, llmc_error *error) {
    if (profile->spans_used * sizeof(span) == profile->spans.size) {
        llmc_buffer_append(&profile->spans, &(span){0}, sizeof(span));
        LLMC_TRY(llmc_buffer_status(&profile->spans, error));
    }
    span *opened = span_at(profile, profile->spans_used);
    opened->row = count_call(&profile->totals, cost);
    return profile->inner->set_mark(&profile->context, &opened->begin, error);
}

static llmc_status enter(const llmc_context *context, llmc_cost cost, llmc_error *error) {
    llmc_profile *profile = profile_of(context);
    profile->context = *context;
    if (profile->in_step && profile->depth == 0) LLMC_TRY(open_span(profile, &cost, error));
    profile->depth++;
    if (profile->inner->begin_range) profile->inner->begin_range(cost.name);
    return LLMC_OK;
}

static llmc_status leave(const llmc_context *context, llmc_status status, llmc_error *error) {
    llmc_profile *profile = profile_of(context);
    if (profile->inner->end_range) profile->inner->end_range();
    if (--profile->depth > 0 || !profile->in_step || status != LLMC_OK) return status;
    return profile->inner->set_mark(context, &span_at(profile, profile->spans_used++)->end, error);
}

// ---- The operations of a step

static llmc_status set_bytes(const llmc_context *context, void *to, int value, size_t bytes,
                             llmc_error *error) {
    LLMC_TRY(enter(context, (llmc_cost){"zeroing", .bytes = (double)bytes}, error));
    return leave(context, inner(context)->set_bytes(context, to, value, bytes, error), error);
}

// Those that take one struct: the slot in the table, the struct, and the cost of a call.
// clang-format off
#define OPERATIONS(X) \
    X(sum, llmc_sum, llmc_cost_of_sum(op)) \
    X(convert, llmc_convert, llmc_cost_of_convert(op)) \
    X(nf4_dequantize, llmc_nf4, llmc_cost_of_dequantize(op)) \
    X(adamw, llmc_adamw, llmc_cost_of_adamw(op)) \
    X(muon, llmc_muon, llmc_cost_of_muon(op)) \
    X(embedding_forward, llmc_embedding, llmc_cost_of_embedding(op, LLMC_FORWARD)) \
    X(embedding_backward, llmc_embedding, llmc_cost_of_embedding(op, LLMC_BACKWARD)) \
    X(norm_forward, llmc_norm, llmc_cost_of_norm(op, LLMC_FORWARD)) \
    X(norm_backward, llmc_norm, llmc_cost_of_norm(op, LLMC_BACKWARD)) \
    X(linear_forward, llmc_linear_forward, llmc_cost_of_linear_forward(op)) \
    X(linear_backward, llmc_linear_backward, llmc_cost_of_linear_backward(op)) \
    X(fp8_cast, llmc_fp8_cast, llmc_cost_of_fp8_cast(op)) \
    X(fp8_forward, llmc_fp8_linear, llmc_cost_of_fp8_linear(op, LLMC_FORWARD)) \
    X(fp8_backward, llmc_fp8_linear, llmc_cost_of_fp8_linear(op, LLMC_BACKWARD)) \
    X(rope_forward, llmc_rope, llmc_cost_of_rope(op, LLMC_FORWARD)) \
    X(rope_backward, llmc_rope, llmc_cost_of_rope(op, LLMC_BACKWARD)) \
    X(attention_forward, llmc_attention, llmc_cost_of_attention(op, LLMC_FORWARD)) \
    X(attention_backward, llmc_attention, llmc_cost_of_attention(op, LLMC_BACKWARD))

#define DEFINE_TIMED(slot, type, cost) \
    static llmc_status slot(const llmc_context *context, const type *op, llmc_error *error) { \
        LLMC_TRY(enter(context, cost, error)); \
        return leave(context, inner(context)->slot(context, op, error), error); \
    }
OPERATIONS(DEFINE_TIMED)
#define USE_TIMED(slot, type, cost) if (table->slot) table->slot = slot;
// clang-format on

static llmc_status head(const llmc_context *context, const llmc_linear_logits *logits,
                        const llmc_loss *loss, llmc_error *error) {
    LLMC_TRY(enter(context, llmc_cost_of_head(logits, loss), error));
    return leave(context, inner(context)->linear_cross_entropy(context, logits, loss, error),
                 error);
}

static llmc_status attention_rope_backward(const llmc_context *context, const llmc_attention *op,
                                           const llmc_rope *rope, llmc_error *error) {
    llmc_cost cost = llmc_cost_of_attention(op, LLMC_BACKWARD);
    snprintf(cost.name, sizeof cost.name, "attention backward + rope");
    LLMC_TRY(enter(context, cost, error));
    return leave(context, inner(context)->attention_rope_backward(context, op, rope, error), error);
}

static llmc_status fp8_head(const llmc_context *context, const llmc_linear_logits *logits,
                            const llmc_loss *loss, llmc_error *error) {
    LLMC_TRY(enter(context, llmc_cost_of_fp8_head(logits, loss), error));
    return leave(context, inner(context)->fp8_linear_cross_entropy(context, logits, loss, error),
                 error);
}

static void wrap(llmc_backend *table) {
    table->begin_capture = NULL; // a graph would hide its operations
    table->fork = NULL;          // operations that overlap would each count the other's time
    table->set_bytes = set_bytes;
    table->linear_cross_entropy = head;
    if (table->attention_rope_backward) table->attention_rope_backward = attention_rope_backward;
    if (table->fp8_linear_cross_entropy) table->fp8_linear_cross_entropy = fp8_head;
    OPERATIONS(USE_TIMED)
}

// ---- A profile's life

llmc_status llmc_profile_attach(llmc_device *device, llmc_profile **profile, llmc_error *error) {
    llmc_profile *made = *profile = calloc(1, sizeof *made);
    if (!made) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of memory for a profile");
    made->table = *device->backend;
    made->inner = device->backend;
    made->device = device;
    wrap(&made->table);
    device->backend = &made->table;
    return LLMC_OK;
}

void llmc_profile_detach(llmc_profile *profile) {
    if (!profile) return;
    const llmc_backend *backend = profile->device->backend = profile->inner;
    for (size_t i = 0; backend->free_mark && i < profile->spans.size / sizeof(span); i++) {
        backend->free_mark(profile->device, &span_at(profile, i)->begin);
        backend->free_mark(profile->device, &span_at(profile, i)->end);
    }
    llmc_buffer_free(&profile->spans);
    free(profile);
}

void llmc_profile_begin_step(llmc_profile *profile) {
    if (!profile) return;
    if (profile->steps_seen++ == 1) profile->totals = (llmc_profile_totals){0};
    profile->in_step = true;
    profile->spans_used = 0;
    if (profile->inner->begin_range) profile->inner->begin_range("step");
}

llmc_status llmc_profile_end_step(llmc_profile *profile, double seconds, llmc_error *error) {
    if (!profile) return LLMC_OK;
    if (profile->inner->end_range) profile->inner->end_range();
    profile->in_step = false;
    profile->totals.steps++;
    profile->totals.seconds += seconds;
    for (size_t i = 0; i < profile->spans_used; i++) {
        const span *call = span_at(profile, i);
        double took;
        LLMC_TRY(profile->inner->seconds_between(&profile->context, &call->begin, &call->end, &took,
                                                 error));
        if (call->row) call->row->seconds += took;
    }
    return LLMC_OK;
}

const llmc_profile_totals *llmc_profile_read(const llmc_profile *profile) {
    return &profile->totals;
}
