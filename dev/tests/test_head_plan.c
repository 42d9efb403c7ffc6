// How the GPU's linear cross-entropy cuts its work and lays out its workspace. Needs no GPU.
#include "dev/tests/check.h"
#include "llmc/base/dtype.h"
#include "llmc/base/random.h"
#include "llmc/cuda/loss/plan.h"

#define FUSED_LIMIT (1024 * LLMC_MIB)
#define LEAN_LIMIT (128 * LLMC_MIB)
enum { MAX_RANKS = 8 };

// Plans look at addresses, never through them.
static _Alignas(LLMC_ALIGNMENT) char somewhere[LLMC_ALIGNMENT];
// Past any workspace that starts there, and no more aligned than it must be.
// NOLINTNEXTLINE(performance-no-int-to-ptr): no object is that large
static void *far_away(void) { return (void *)((uintptr_t)somewhere + ((uintptr_t)1 << 40) + 16); }

typedef struct shape {
    int64_t rows, vocabulary, width;
} shape;

static const shape BENCHMARKS[] = {
    {65536, 50304, 768}, {32768, 151936, 896}, {16384, 128256, 2048}, {8192, 256000, 2304}};

typedef struct call {
    llmc_device_info info;
    llmc_linear_logits logits;
    llmc_loss loss;
} call;

static call call_of(shape size, llmc_head_mode mode, bool gradients) {
    void *gradient = gradients ? somewhere : NULL;
    call c = {.info = {.kind = LLMC_DEVICE_CUDA, .hopper_kernels = true}, .loss.rows = size.rows};
    c.logits = (llmc_linear_logits){
        .dtype = LLMC_BF16,
        .mode = mode,
        .vocabulary = size.vocabulary,
        .width = size.width,
        .weight = somewhere,
        .dx = gradient,
        .dweight = gradients ? far_away() : NULL,
        .dx_dtype = LLMC_BF16,
        .weight_stride = size.width,
        .dx_stride = size.width,
        .dweight_stride = size.width,
        .workspace_limit = mode == LLMC_HEAD_FUSED && gradients ? FUSED_LIMIT : LEAN_LIMIT,
        .counted_rows_bound = size.rows};
    return c;
}

static llmc_head_plan plan_of(call c) {
    return llmc_head_plan_of(&c.info, &c.logits, &c.loss, NULL);
}

static int64_t swept_classes(const call *c, const llmc_head_sweep *s) {
    return llmc_columns_before(c->logits.vocabulary, s->columns_done);
}

// A sweep for the statistics gives its last tile's.
static int64_t dweight_classes(const call *c, const llmc_head_sweep *s) {
    int64_t classes = swept_classes(c, s);
    if (s->statistics) classes -= llmc_columns_before(classes, s->tile_columns);
    return s->dweight ? classes : 0;
}

// In matmuls over all the logits.
static double matmuls_of(call c) {
    llmc_head_plan plan = plan_of(c);
    int64_t classes = 0;
    for (const llmc_head_sweep *s = plan.sweeps; s < plan.sweeps + plan.sweep_count; s++) {
        classes += (1 + s->dx) * swept_classes(&c, s) + dweight_classes(&c, s);
    }
    CHECK(plan.exponent && plan.bytes <= c.logits.workspace_limit);
    return (double)classes / (double)c.logits.vocabulary;
}

static bool reuses_a_tile(call c) { return matmuls_of(c) > 3 && matmuls_of(c) < 3.95; }

static bool each_call_takes_its_fewest_matmuls_on_the_exponent_path(void) {
    for (size_t i = 0; i < 2 * LLMC_COUNT(BENCHMARKS); i++) {
        call fused = call_of(BENCHMARKS[i / 2], LLMC_HEAD_FUSED, true);
        call lean = call_of(BENCHMARKS[i / 2], LLMC_HEAD_LEAN, true);
        call loss = call_of(BENCHMARKS[i / 2], LLMC_HEAD_FUSED, false);
        fused.info.hopper_kernels = lean.info.hopper_kernels = loss.info.hopper_kernels = i % 2;
        CHECK(matmuls_of(fused) == 3 && reuses_a_tile(lean) && matmuls_of(loss) == 1);
        lean.logits.dweight_dtype = LLMC_BF16;
        CHECK(reuses_a_tile(lean));
        lean.logits.dweight = NULL;
        CHECK(matmuls_of(lean) == 2);

        fused.logits.bias = fused.logits.dbias = (void *)somewhere;
        fused.loss.entropy = fused.loss.accuracy = (void *)somewhere;
        fused.loss.label_smoothing = 0.1f;
        CHECK(matmuls_of(fused) == 3);
        fused.loss.entropy_upstream.values = (void *)somewhere;
        fused.logits.dweight_dtype = LLMC_BF16;
        CHECK(matmuls_of(fused) == 4);
    }
    return true;
}

// Even with no limit to hold it down.
static bool lean_does_not_grow_with_the_vocabulary(void) {
    for (int64_t vocabulary = 1 << 16; vocabulary <= 1 << 24; vocabulary *= 4) {
        for (int hopper = 0; hopper < 2; hopper++) {
            call c = call_of((shape){16384, vocabulary - 3, 2048}, LLMC_HEAD_LEAN, true);
            c.info.hopper_kernels = hopper;
            CHECK(plan_of(c).bytes <= LEAN_LIMIT && plan_of(c).sweeps[0].chunk_rows >= 1024);
            c.logits.workspace_limit = 1024 * FUSED_LIMIT;
            CHECK(plan_of(c).bytes <= 5 * FUSED_LIMIT / 4);
        }
    }
    return true;
}

typedef struct dice {
    uint64_t key, counter;
} dice;

static int64_t below(dice *d, int64_t bound) {
    return (int64_t)(llmc_random(d->key, d->counter++) % (uint64_t)bound);
}

static int64_t any_size(dice *d, int bits) { return 1 + below(d, (int64_t)2 << below(d, bits)); }

static call random_call(dice *d) {
    shape size = {.rows = any_size(d, 17)};
    size.vocabulary = MAX_RANKS + any_size(d, 19);
    size.width = any_size(d, 9);
    if (below(d, 8)) size.width *= 8;
    llmc_head_mode mode = below(d, 2) ? LLMC_HEAD_LEAN : LLMC_HEAD_FUSED;
    call c = call_of(size, mode, below(d, 4));
    c.info.hopper_kernels = below(d, 4);
    if (!below(d, 6)) c.logits.dtype = c.logits.dx_dtype = LLMC_F32;
    if (!below(d, 3)) c.logits.dweight_dtype = c.logits.dtype;
    if (!below(d, 6)) c.logits.dx = NULL;
    if (!below(d, 6)) c.logits.dweight = NULL;
    if (!c.logits.dweight) c.logits.dweight_dtype = LLMC_F32;
    if (!below(d, 6)) c.logits.dweight_stride += 8;
    if (!below(d, 6)) c.logits.accumulate = c.logits.dweight_dtype == LLMC_F32;
    if (!below(d, 6)) c.logits.bias = somewhere;
    if (!below(d, 6)) c.logits.filter_eps = 1e-4f;
    if (!below(d, 6)) c.loss.reuse_saved = true;
    if (!below(d, 6)) c.loss.label_smoothing = 0.1f;
    if (!below(d, 6)) c.loss.entropy = c.loss.accuracy = (void *)somewhere;
    if (!below(d, 6)) c.loss.entropy_upstream.values = (void *)somewhere;
    if (!below(d, 4)) c.logits.counted_rows_bound = 1 + below(d, size.rows);
    if (!below(d, 2)) c.logits.workspace_limit = (size_t)(48 + below(d, 256)) * LLMC_MIB;
    return c;
}

typedef struct span {
    const void *start;
    int64_t bytes; // that the kernels use
} span;

static bool lies_in(span part, span whole) {
    uintptr_t start = (uintptr_t)part.start, first = (uintptr_t)whole.start;
    return start >= first && start + (size_t)part.bytes <= first + (size_t)whole.bytes;
}

static bool spans_lie_apart(const span *spans, size_t count, span workspace, span spare) {
    for (const span *a = spans; a < spans + count; a++) {
        if (!a->start || !a->bytes) continue;
        uintptr_t start = (uintptr_t)a->start, end = start + (size_t)a->bytes;
        CHECK(start % LLMC_ALIGNMENT == 0);
        CHECK(lies_in(*a, workspace) || lies_in(*a, spare));
        for (const span *b = spans; b < a; b++) {
            uintptr_t other = (uintptr_t)b->start;
            CHECK(!b->start || !b->bytes || end <= other || other + (size_t)b->bytes <= start);
        }
    }
    return true;
}

static bool sweep_is_sound(const call *c, const llmc_head_plan *p, const llmc_head_sweep *s) {
    int64_t rows = s->chunk_rows, columns = s->tile_columns, all = c->loss.rows;
    CHECK(rows > 0 && rows % LLMC_HEAD_BLOCK == 0 && columns > 0 && columns % LLMC_HEAD_BLOCK == 0);
    bool keeps_whole_rows = s->statistics && (s->dweight || s->dx) && !p->exponent;
    CHECK(!keeps_whole_rows || columns >= c->logits.vocabulary);
    bool by_tile = s->statistics || llmc_columns_are_outer(s) || rows >= p->rows;
    int64_t classes = llmc_min(by_tile ? columns : INT64_MAX, c->logits.vocabulary);

    int64_t sums = rows * columns / p->summed_columns * 4, width = c->logits.width;
    int64_t statistics = s->statistics * rows * (int64_t)sizeof(llmc_row_statistics);
    const span spans[] = {
        {p->list.totals, sizeof *p->list.totals},
        {p->list.source, all * 4},
        {p->list.label, all * 4},
        {p->list.loss, all * 4},
        {p->list.correct, all * 4},
        {p->list.gradient, all * (int64_t)sizeof *p->list.gradient},
        {p->list.statistics, statistics},
        {p->list.gathered, p->range.ranks * statistics},
        {p->exponents, p->rows * (int64_t)sizeof *p->exponents},
        {p->largest_bias, 4},
        {p->smoothing.row_weights, all * 4},
        {p->smoothing.weight_sum, (width + 1) * 4},
        {p->smoothing.x_sum, (width + 1) * 4},
        {s->x, rows * p->x_pitch * (int64_t)llmc_dtype_bytes(c->logits.dtype)},
        {s->tile, rows * columns * (int64_t)llmc_dtype_bytes(p->logits_dtype)},
        {s->block_sums, sums},
        {s->block_moments, sums},
        {s->best, rows * 8},
        {s->dx_sums, rows * p->x_pitch * 4},
        {s->dweight_sums, classes * p->x_pitch * 4},
        {s->live_blocks, (llmc_filter_size(rows, columns) + llmc_filter_size(columns, rows)) * 4},
        {s->scratch, (int64_t)s->scratch_bytes},
    };
    // The rows of dweight that a later sweep overwrites.
    span spare = {c->logits.dweight, 0};
    if (s->statistics && !c->logits.accumulate && c->logits.dweight_stride == width) {
        spare.bytes = (c->logits.vocabulary - dweight_classes(c, s)) * width * 2;
    }
    return spans_lie_apart(spans, LLMC_COUNT(spans), (span){somewhere, (int64_t)p->bytes}, spare);
}

// Each thing that is wanted comes from exactly one sweep.
static bool is_laid_out_soundly(call c) {
    llmc_head_plan p = llmc_head_plan_of(&c.info, &c.logits, &c.loss, somewhere);
    CHECK(p.bytes == plan_of(c).bytes && p.bytes <= c.logits.workspace_limit);
    int64_t statistics = 0, dx = 0, dweight = 0;
    for (const llmc_head_sweep *s = p.sweeps; s < p.sweeps + p.sweep_count; s++) {
        CHECK(sweep_is_sound(&c, &p, s));
        statistics += s->statistics, dx += s->dx, dweight += dweight_classes(&c, s);
    }
    CHECK(statistics == !c.loss.reuse_saved && statistics == p.sweeps[0].statistics);
    CHECK(dx == (c.logits.dx != NULL) && dweight == (c.logits.dweight ? c.logits.vocabulary : 0));
    return true;
}

static bool ranks_agree(call c, dice *d) {
    int64_t bounds[MAX_RANKS + 1] = {0};
    llmc_vocabulary_shards shards = {.ranks = 2 + (int32_t)below(d, MAX_RANKS - 1),
                                     .bounds = bounds};
    for (int rank = 0; rank < shards.ranks; rank++) {
        bounds[rank + 1] = bounds[rank] + 1 + below(d, c.logits.vocabulary);
    }
    c.loss.shards = &shards;
    int64_t misaligned = below(d, shards.ranks), chunk_rows = 0;
    for (shards.rank = 0; shards.rank < shards.ranks; shards.rank++) {
        c.logits.vocabulary = bounds[shards.rank + 1] - bounds[shards.rank];
        c.logits.weight = somewhere + (shards.rank == misaligned ? 4 : 0);
        llmc_head_plan plan = plan_of(c);
        if (shards.rank == 0) chunk_rows = plan.sweeps[0].chunk_rows;
        CHECK(c.loss.reuse_saved || plan.sweeps[0].chunk_rows == chunk_rows);
        CHECK(shards.rank != misaligned || !plan.exponent);
        CHECK(is_laid_out_soundly(c));
    }
    return true;
}

static bool holds_for_random_calls(bool sharded) {
    int failures = 0;
    for (uint64_t seed = 0; seed < 4000 && failures < 4; seed++) {
        dice d = {seed, 0};
        call c = random_call(&d);
        if (sharded ? ranks_agree(c, &d) : is_laid_out_soundly(c)) continue;
        printf("  seed %d: %lld x %lld x %lld in mode %d and %zu MiB\n", (int)seed,
               (long long)c.loss.rows, (long long)c.logits.vocabulary, (long long)c.logits.width,
               (int)c.logits.mode, c.logits.workspace_limit / LLMC_MIB);
        failures++;
    }
    return !failures;
}

static bool buffers_lie_apart_within_the_limit(void) { return holds_for_random_calls(false); }
static bool uneven_and_misaligned_shards_cut_the_rows_alike(void) {
    return holds_for_random_calls(true);
}

int main(void) {
    int failed = RUN(each_call_takes_its_fewest_matmuls_on_the_exponent_path);
    failed += RUN(lean_does_not_grow_with_the_vocabulary) + RUN(buffers_lie_apart_within_the_limit);
    return failed + RUN(uneven_and_misaligned_shards_cut_the_rows_alike) != 0;
}
