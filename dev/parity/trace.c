#include "dev/parity/trace.h"

#include <stdio.h>
#include <stdlib.h>

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"

const char *trace_kind_name(trace_kind kind) {
    static const char *const names[] = {"activation", "output",        "loss",
                                        "gradient",   "gradient_norm", "update"};
    return names[kind];
}

llmc_status trace_allocate_batch(trace *t, int64_t sequences, int64_t length, llmc_error *error) {
    int32_t *tokens = t->owned_tokens = calloc((size_t)(2 * sequences * length), sizeof *tokens);
    if (!tokens) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    t->task.batch = (llmc_batch){sizeof(llmc_batch), sequences, length, tokens,
                                 .targets = tokens + sequences * length};
    return LLMC_OK;
}

// The upper half of a Lehmer generator's range is positive.
static float *make_signs(void) {
    float *signs = malloc(TRACE_SIGN_PERIOD * sizeof *signs);
    uint64_t state = 1;
    for (int i = 0; signs && i < TRACE_SIGN_PERIOD; i++) {
        state = state * 48271 % 2147483647;
        signs[i] = state >> 30 ? 1.0f : -1.0f;
    }
    return signs;
}

llmc_status trace_add(trace *t, trace_kind kind, const char *name, int64_t count,
                      trace_entry **entry, llmc_error *error) {
    if (!t->signs) t->signs = make_signs();
    trace_entry *entries = realloc(t->entries, (size_t)(t->count + 1) * sizeof *entries);
    if (entries) t->entries = entries;
    if (!entries || !t->signs) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    trace_entry *added = *entry = &entries[t->count++];
    *added = (trace_entry){.kind = kind, .buckets = llmc_min(count, t->task.buckets)};
    snprintf(added->name, sizeof added->name, "%s.%s", trace_kind_name(kind), name);
    added->fold = calloc((size_t)added->buckets, sizeof *added->fold);
    return added->fold ? LLMC_OK : LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
}

void trace_fold(const trace *t, trace_entry *entry, const float *values, int64_t first,
                int64_t count) {
    for (int64_t at = first, end = first + count; at < end;) {
        int64_t bucket = at % entry->buckets, phase = at % TRACE_SIGN_PERIOD;
        int64_t run =
            llmc_min(end - at, llmc_min(entry->buckets - bucket, TRACE_SIGN_PERIOD - phase));
        double *fold = entry->fold + bucket;
        const float *signs = t->signs + phase;
        uint64_t checksum = 0;
        for (int64_t i = 0; i < run; i++) {
            fold[i] += values[i] * signs[i];
            checksum += (uint64_t)llmc_float_bits(values[i]) * (uint32_t)(2 * (at + i) + 1);
        }
        entry->checksum += checksum;
        values += run;
        at += run;
    }
}

llmc_status trace_add_step(trace *t, trace_kind kind, int64_t step, double value,
                           llmc_error *error) {
    char name[32];
    snprintf(name, sizeof name, "step.%d", (int)step);
    trace_entry *entry;
    LLMC_TRY(trace_add(t, kind, name, 1, &entry, error));
    entry->fold[0] = value * t->signs[0];
    memcpy(&entry->checksum, &value, sizeof value);
    return LLMC_OK;
}

static llmc_status fold_into_last(void *user, const float *values, int64_t first, int64_t count,
                                  llmc_error *error) {
    (void)error;
    trace *t = user;
    trace_fold(t, &t->entries[t->count - 1], values, first, count);
    return LLMC_OK;
}

llmc_status trace_add_tensor(trace *t, trace_kind kind, const char *name, llmc_tensor_reader reader,
                             int64_t tensor, int64_t count, llmc_error *error) {
    trace_entry *entry;
    LLMC_TRY(trace_add(t, kind, name, count, &entry, error));
    return llmc_stream_tensor(reader, tensor, 0, count, fold_into_last, t, error);
}

llmc_status trace_add_tensors(trace *t, trace_kind kind, const llmc_config *config,
                              llmc_tensor_reader reader, llmc_error *error) {
    // Tensors are numbered: embeddings, head and final norm, then the blocks.
    int64_t total = llmc_tensor_count(config);
    int64_t embeddings = llmc_tensor_find(config, LLMC_TENSOR_POSITION_EMBEDDING, 0) < 0 ? 1 : 2;
    int64_t outside = llmc_tensor_find(config, LLMC_TENSOR_ATTENTION_NORM_WEIGHT, 0);
    for (int64_t i = embeddings; i < total + embeddings; i++) {
        int64_t tensor = i < outside ? i : i < total ? total - 1 - (i - outside) : i - total;
        llmc_tensor_info info = {0};
        LLMC_TRY(llmc_tensor_describe(config, tensor, &info, error));
        LLMC_TRY(
            trace_add_tensor(t, kind, info.name, reader, tensor, info.rows * info.columns, error));
    }
    return LLMC_OK;
}

const trace_entry *trace_find(const trace *t, const char *name) {
    for (int64_t i = 0; i < t->count; i++) {
        if (strcmp(t->entries[i].name, name) == 0) return &t->entries[i];
    }
    return NULL;
}

void trace_free(trace *t) {
    for (int64_t i = 0; i < t->count; i++) free(t->entries[i].fold);
    free(t->entries);
    free(t->signs);
    free(t->owned_tokens);
    *t = (trace){0};
}
