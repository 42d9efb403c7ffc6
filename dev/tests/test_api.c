// The entry points of ops.h: what they refuse, and what a back end is handed.
#include "dev/tests/check.h"
#include "llmc/backend.h"
#include "llmc/base/dtype.h"
#include "llmc/loss_row.h"

// A back end that only records its arguments, so that no pointer is followed.
static struct {
    int calls;
    llmc_loss loss;
    llmc_vocabulary_shards shards;
    llmc_linear_logits linear;
    llmc_stored_logits stored;
    llmc_attention attention;
    llmc_softmax softmax;
} seen;

static llmc_status record(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    seen.calls++;
    return LLMC_OK;
}

static llmc_status record_linear(const llmc_context *context, const llmc_linear_logits *op,
                                 const llmc_loss *loss, llmc_error *error) {
    (void)context, (void)error;
    seen.loss = *loss;
    if (loss->shards) seen.shards = *loss->shards;
    return record(&seen.linear, op, sizeof *op);
}

static llmc_status record_stored(const llmc_context *context, const llmc_stored_logits *op,
                                 const llmc_loss *loss, llmc_error *error) {
    (void)context, (void)error;
    seen.loss = *loss;
    return record(&seen.stored, op, sizeof *op);
}

static llmc_status record_attention(const llmc_context *context, const llmc_attention *op,
                                    llmc_error *error) {
    (void)context, (void)error;
    return record(&seen.attention, op, sizeof *op);
}

static llmc_status record_softmax(const llmc_context *context, const llmc_softmax *op,
                                  llmc_error *error) {
    (void)context, (void)error;
    return record(&seen.softmax, op, sizeof *op);
}

static const llmc_backend recorder = {.linear_cross_entropy = record_linear,
                                      .cross_entropy = record_stored,
                                      .attention_forward = record_attention,
                                      .attention_backward = record_attention,
                                      .softmax_forward = record_softmax,
                                      .softmax_backward = record_softmax};
static llmc_device device = {.backend = &recorder};
static _Alignas(LLMC_ALIGNMENT) char memory[16];
static void *const some = memory, *const odd = memory + 1;

// The arguments of every call, valid until a test changes them.
static llmc_context where;
static llmc_loss loss;
static llmc_linear_logits linear;
static llmc_stored_logits stored;
static llmc_vocabulary_shards shards;
static int64_t bounds[3];
static llmc_attention attention;
static llmc_softmax softmax;
static llmc_error error;

static int failing_gather(void *user, const void *send, void *receive, size_t bytes, void *stream) {
    (void)user, (void)send, (void)receive, (void)bytes, (void)stream;
    return 7;
}

static void reset(void) {
    llmc_heads heads = {.data = some};
    seen.calls = 0;
    where = (llmc_context){.device = &device, .workspace = some, .workspace_bytes = SIZE_MAX};
    loss = (llmc_loss){.size = sizeof loss, .rows = 6, .labels = some};
    linear = (llmc_linear_logits){.vocabulary = 10, .width = 4, .x = some, .weight = some};
    stored = (llmc_stored_logits){.vocabulary = 10, .logits = some};
    bounds[0] = 0, bounds[1] = 10, bounds[2] = 15;
    shards = (llmc_vocabulary_shards){.ranks = 2, .bounds = bounds, .all_gather = failing_gather};
    attention = (llmc_attention){.batch = 2, .query_length = 5, .heads = 6, .head_size = 16};
    attention.q = attention.k = attention.v = attention.out = heads;
    attention.dout = attention.dq = attention.dk = attention.dv = heads;
    softmax = (llmc_softmax){.batch = 2, .heads = 3, .queries = 4, .keys = 5};
    softmax.scores = softmax.probabilities = some;
}

static llmc_status run_linear(void) {
    return llmc_linear_cross_entropy(&where, &linear, &loss, &error);
}
static llmc_status run_stored(void) { return llmc_cross_entropy(&where, &stored, &loss, &error); }
static llmc_status run_forward(void) { return llmc_attention_forward(&where, &attention, &error); }
static llmc_status run_backward(void) {
    return llmc_attention_backward(&where, &attention, &error);
}
static llmc_status run_softmax(void) { return llmc_softmax_forward(&where, &softmax, &error); }

// After the changes, the call is refused with `words` and never reaches the back end.
#define REFUSES(run, words, ...)                                                                   \
    CHECK((reset(), __VA_ARGS__, check_status(run(), LLMC_ERROR_ARGUMENT, &error, (words))) &&     \
          seen.calls == 0)
#define PASSES(run, ...) CHECK((reset(), __VA_ARGS__, check_status(run(), LLMC_OK, &error, NULL)))

static bool refuses_a_bad_context(void) {
    REFUSES(run_linear, "context->device", where.device = NULL);
    REFUSES(run_linear, "context->size", where.size = sizeof where - 8);
    REFUSES(run_linear, "context->size", where.size = sizeof where + 8);
    REFUSES(run_linear, "context->workspace_bytes", where.workspace_bytes = 100);
    REFUSES(run_stored, "context->workspace is NULL", where.workspace = NULL);
    REFUSES(run_forward, "aligned to 256", where.workspace = memory + 8);
    CHECK_FAILS(llmc_synchronize(NULL, &error), LLMC_ERROR_ARGUMENT, "context");
    CHECK_FAILS(llmc_upload(&where, some, NULL, 1, &error), LLMC_ERROR_ARGUMENT, "host_from");
    CHECK_FAILS(llmc_download(&where, NULL, some, 1, &error), LLMC_ERROR_ARGUMENT, "host_to");
    CHECK_FAILS(llmc_cross_entropy(&where, &stored, NULL, &error), LLMC_ERROR_ARGUMENT, "loss");
    CHECK(llmc_attention_forward(&where, NULL, NULL) == LLMC_ERROR_ARGUMENT);
    return true;
}

static bool refuses_a_bad_loss(void) {
    REFUSES(run_linear, "loss->rows", loss.rows = -1);
    REFUSES(run_linear, "loss->rows", loss.rows = (int64_t)INT32_MAX + 1);
    REFUSES(run_linear, "loss->labels", loss.labels = NULL);
    REFUSES(run_linear, "loss->labels must be aligned", loss.labels = odd);
    REFUSES(run_linear, "loss->shift", loss.shift = -1);
    REFUSES(run_linear, "sequence_length", loss.sequence_length = 4);
    REFUSES(run_linear, "loss->reduction", loss.reduction = (llmc_reduction)3);
    REFUSES(run_linear, "loss->label_smoothing", loss.label_smoothing = 1.5f);
    REFUSES(run_linear, "loss->label_smoothing", loss.label_smoothing = NAN);
    REFUSES(run_linear, "loss->denominator", loss.denominator = -1);
    REFUSES(run_linear, "loss->z_loss", loss.z_loss = -1);
    REFUSES(run_linear, "loss->softcap", loss.softcap = INFINITY);
    REFUSES(run_linear, "loss->temperature", loss.temperature = -1);
    REFUSES(run_linear, "loss->temperature", loss.temperature = 1e-44f);
    REFUSES(run_linear, "loss->saved", loss.reuse_saved = true);
    REFUSES(run_linear, "loss->saved must be aligned", loss.saved = memory + 8);
    REFUSES(run_linear, "entropy_upstream", loss.entropy_upstream = (llmc_upstream){some, -1});
    return true;
}

static bool refuses_bad_shards(void) {
    REFUSES(run_linear, "shards->ranks", loss.shards = &shards, shards.ranks = 0);
    REFUSES(run_linear, "shards->rank is 2", loss.shards = &shards, shards.rank = 2);
    REFUSES(run_linear, "bounds is NULL", loss.shards = &shards, shards.bounds = NULL);
    REFUSES(run_linear, "start at 0", loss.shards = &shards, bounds[0] = 1);
    REFUSES(run_stored, "empty", loss.shards = &shards, bounds[2] = 10);
    REFUSES(run_stored, "bounds", loss.shards = &shards, bounds[2] = INT64_MAX);
    REFUSES(run_stored, "logits->vocabulary", loss.shards = &shards, shards.rank = 1);
    REFUSES(run_stored, "all_gather", loss.shards = &shards, shards.all_gather = NULL);
    return true;
}

static bool refuses_bad_linear_logits(void) {
    REFUSES(run_linear, "logits->vocabulary", linear.vocabulary = 0);
    REFUSES(run_linear, "too large", linear.vocabulary = INT32_MAX, loss.rows = INT32_MAX);
    REFUSES(run_linear, "logits->width", linear.width = 0);
    REFUSES(run_linear, "logits->dtype", linear.dtype = (llmc_dtype)3);
    REFUSES(run_linear, "logits->mode", linear.mode = (llmc_head_mode)3);
    REFUSES(run_linear, "logits->x is NULL", linear.x = NULL);
    REFUSES(run_linear, "logits->weight must be aligned", linear.weight = odd);
    REFUSES(run_linear, "logits->x_stride", linear.x_stride = 3);
    REFUSES(run_linear, "logits->dweight_stride", linear.dweight_stride = INT64_MAX);
    REFUSES(run_linear, "logits->dx_dtype", linear.dx = some, linear.dx_dtype = LLMC_BF16);
    REFUSES(run_linear, "logits->accumulate", linear.dtype = linear.dweight_dtype = LLMC_BF16,
            linear.dweight = some, linear.accumulate = true);
    REFUSES(run_linear, "logits->filter_eps", linear.filter_eps = -1);
    REFUSES(run_linear, "logits->counted_rows_bound", linear.counted_rows_bound = -1);
    REFUSES(run_linear, "logits->workspace_limit", linear.workspace_limit = 64);
    PASSES(run_linear, linear.workspace_limit = 64, linear.mode = LLMC_HEAD_FULL);
    return true;
}

static bool refuses_bad_stored_logits(void) {
    REFUSES(run_stored, "logits->logits is NULL", stored.logits = NULL);
    REFUSES(run_stored, "logits->logits_stride", stored.logits_stride = 9);
    REFUSES(run_stored, "in place", stored.dlogits = some, stored.dlogits_stride = 11);
    REFUSES(run_stored, "excludes loss->labels", stored.soft_labels = some);
    REFUSES(run_stored, "excludes loss->accuracy", stored.soft_labels = some, loss.labels = NULL,
            loss.accuracy = some);
    REFUSES(run_stored, "excludes loss->token_scaling", stored.soft_labels = some,
            loss.labels = NULL, loss.token_scaling = true);
    REFUSES(run_stored, "excludes loss->softcap", stored.probabilities = true, loss.softcap = 1);
    REFUSES(run_stored, "excludes loss->entropy", stored.probabilities = true, loss.entropy = some);
    return true;
}

static bool refuses_bad_attention(void) {
    REFUSES(run_forward, "attention->batch", attention.batch = -1);
    REFUSES(run_forward, "attention->key_length", attention.key_length = 4);
    REFUSES(run_forward, "multiple of kv_heads", attention.kv_heads = 4);
    REFUSES(run_forward, "attention->head_size", attention.head_size = 0);
    REFUSES(run_forward, "attention->scale", attention.scale = -1);
    REFUSES(run_forward, "attention->window", attention.window = -1);
    REFUSES(run_forward, "too large", attention.batch = attention.query_length = INT32_MAX);
    REFUSES(run_forward, "attention->v is NULL", attention.v.data = NULL);
    REFUSES(run_forward, "attention->k: a stride", attention.k.token_stride = -16);
    REFUSES(run_forward, "attention->out is written", attention.out.token_stride = 96);
    REFUSES(run_backward, "attention->log_sum_exp", attention.log_sum_exp = NULL);
    REFUSES(run_backward, "attention->dk is NULL", attention.dk.data = NULL);
    PASSES(run_forward, attention.dk.data = NULL, attention.k.token_stride = 96);
    return true;
}

static bool refuses_a_bad_softmax(void) {
    REFUSES(run_softmax, "softmax->keys", softmax.keys = -1);
    REFUSES(run_softmax, "too large", softmax.batch = INT64_MAX);
    REFUSES(run_softmax, "softmax->scale", softmax.scale = NAN);
    REFUSES(run_softmax, "softmax->mask", softmax.mask = some, softmax.mask_head_stride = -1);
    REFUSES(run_softmax, "softmax->offset is NULL", softmax.offset_probabilities = some);
    REFUSES(run_softmax, "softmax->scores", softmax.scores = NULL);
    CHECK_FAILS(llmc_softmax_backward(&where, &softmax, &error), LLMC_ERROR_ARGUMENT,
                "softmax->dprobabilities");
    return true;
}

static bool fills_in_the_defaults(void) {
    PASSES(run_linear, loss.loss_upstream = (llmc_upstream){some, 1}, loss.shards = &shards);
    CHECK(seen.loss.ignore_index == LLMC_IGNORE_INDEX && seen.loss.temperature == 1);
    CHECK(seen.loss.sequence_length == 6 && seen.loss.loss_upstream.stride == 0);
    CHECK(seen.loss.shards != &shards && seen.shards.size == sizeof shards);
    CHECK(seen.linear.x_stride == 4 && seen.linear.dweight_stride == 4);
    CHECK(seen.linear.workspace_limit == 128 * LLMC_MIB && seen.linear.counted_rows_bound == 0);
    PASSES(run_linear, linear.dbias = some, linear.counted_rows_bound = 9);
    CHECK(seen.linear.workspace_limit == 1024 * LLMC_MIB &&
          llmc_counted_bound(&seen.linear, &seen.loss) == 6);
    PASSES(run_stored, stored.soft_labels = some, loss.labels = NULL);
    CHECK(!seen.loss.labels && seen.stored.soft_labels_stride == 10);
    PASSES(run_forward, attention.key_length = 7, attention.kv_heads = 2);
    CHECK(seen.attention.scale == 0.25f && seen.attention.q.batch_stride == 5 * 6 * 16);
    CHECK(seen.attention.dv.batch_stride == 7 * 2 * 16 && seen.attention.k.token_stride == 32);
    PASSES(run_softmax, softmax.scale = 0);
    CHECK(seen.softmax.scale == 1);
    return true;
}

static bool takes_empty_shapes(void) {
    PASSES(run_linear, loss.rows = 0, loss.labels = NULL, linear.x = NULL);
    CHECK(seen.calls == 1 && seen.loss.labels && seen.loss.sequence_length == 1);
    PASSES(run_backward, attention.query_length = 0, attention.q.data = NULL);
    CHECK(seen.calls == 0);
    PASSES(run_softmax, softmax.keys = 0, softmax.scores = NULL);
    CHECK(seen.calls == 0);
    return true;
}

static bool sizes_without_a_back_end(void) {
    llmc_device planned = {0};
    size_t small, large;
    reset();
    loss.rows = 4096;
    linear = (llmc_linear_logits){.dtype = LLMC_BF16, .mode = LLMC_HEAD_LEAN, .vocabulary = 32000};
    linear.width = 2048, linear.dx = linear.dweight = odd, linear.dweight_dtype = LLMC_BF16;
    CHECK_OK(llmc_linear_cross_entropy_workspace(&planned, &linear, &loss, &small, &error));
    linear.vocabulary = 1000000;
    CHECK_OK(llmc_linear_cross_entropy_workspace(&planned, &linear, &loss, &large, &error));
    CHECK(small > 0 && small == large && large <= 128 * LLMC_MIB);
    CHECK_FAILS(llmc_attention_workspace(&planned, &attention, NULL, &error), LLMC_ERROR_ARGUMENT,
                "bytes");
    return true;
}

static bool reports_data_errors(llmc_device *cpu) {
    static _Alignas(LLMC_ALIGNMENT) char workspace[1 << 14];
    static const float zeros[60];
    static int64_t labels[6] = {0, 9, LLMC_IGNORE_INDEX, 10, 1, 2};
    reset();
    where = (llmc_context){.device = cpu, .workspace = workspace};
    where.workspace_bytes = sizeof workspace;
    loss.labels = labels, stored.logits = linear.x = linear.weight = zeros;
    CHECK_FAILS(run_stored(), LLMC_ERROR_DATA, "label 10 at index 3");
    labels[3] = -1;
    CHECK_FAILS(run_linear(), LLMC_ERROR_DATA, "label -1 at index 3");
    labels[3] = 3, linear.counted_rows_bound = 4;
    CHECK_FAILS(run_linear(), LLMC_ERROR_ARGUMENT, "5 rows are not ignored");
    loss.shards = &shards;
    CHECK_FAILS(run_stored(), LLMC_ERROR_DEVICE, "all_gather returned 7");
    void *block = some;
    CHECK_FAILS(llmc_device_allocate(cpu, SIZE_MAX, &block, &error), LLMC_ERROR_MEMORY, "bytes");
    return block == NULL;
}

static bool cpu_reports_data_errors(void) {
    llmc_device *cpu;
    CHECK_OK(llmc_cpu_open(NULL, &cpu, &error));
    bool passed = reports_data_errors(cpu);
    llmc_device_close(cpu);
    return passed;
}

static bool scales_a_gradient(void) {
    llmc_context cpu = {.size = sizeof cpu};
    CHECK_OK(llmc_cpu_open(NULL, &cpu.device, &error));
    float gradient[] = {1, -2}, upstream = 1.5f;
    uint16_t rounded[2];
    llmc_scaling scaling = {.size = sizeof scaling,
                            .count = 2,
                            .out_dtype = LLMC_BF16,
                            .gradient = gradient,
                            .upstream = &upstream,
                            .out = rounded};
    CHECK_OK(llmc_scale_gradient(&cpu, &scaling, &error));
    CHECK(rounded[0] == llmc_to_bf16(1.5f) && rounded[1] == llmc_to_bf16(-3));
    scaling.out = gradient;
    CHECK_FAILS(llmc_scale_gradient(&cpu, &scaling, &error), LLMC_ERROR_ARGUMENT, "out_dtype");
    scaling.out_dtype = LLMC_F32;
    CHECK_OK(llmc_scale_gradient(&cpu, &scaling, &error));
    scaling.upstream = NULL;
    CHECK_FAILS(llmc_scale_gradient(&cpu, &scaling, &error), LLMC_ERROR_ARGUMENT, "upstream");
    llmc_device_close(cpu.device);
    return gradient[0] == 1.5f && gradient[1] == -3;
}

int main(void) {
    int failed = RUN(refuses_a_bad_context) + RUN(refuses_a_bad_loss) + RUN(refuses_bad_shards) +
                 RUN(refuses_bad_linear_logits) + RUN(refuses_bad_stored_logits) +
                 RUN(refuses_bad_attention) + RUN(refuses_a_bad_softmax) +
                 RUN(fills_in_the_defaults) + RUN(takes_empty_shapes) +
                 RUN(sizes_without_a_back_end) + RUN(cpu_reports_data_errors) +
                 RUN(scales_a_gradient);
    return failed != 0;
}
