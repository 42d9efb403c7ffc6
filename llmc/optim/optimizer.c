#include "llmc/optim/optimizer.h"

#include "llmc/backend.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/newton_schulz.h"

llmc_status llmc_complete_update(llmc_update *update, llmc_error *error) {
    if (!update->has_betas) {
        update->beta1 = 0.9f;
        update->beta2 = 0.95f;
    }
    if (update->epsilon == 0) update->epsilon = 1e-8f;
    if (update->muon_momentum == 0) update->muon_momentum = 0.95f;
    LLMC_REQUIRE(update->step >= 1, error, "update->step is %lld; steps count from 1",
                 (long long)update->step);
    LLMC_REQUIRE(update->beta1 >= 0 && update->beta1 < 1 && update->beta2 >= 0 && update->beta2 < 1,
                 error, "the betas are %g and %g; each must be in [0, 1)", update->beta1,
                 update->beta2);
    LLMC_REQUIRE(update->muon_momentum > 0 && update->muon_momentum < 1, error,
                 "update->muon_momentum is %g; it must be in (0, 1), or 0 for the default",
                 update->muon_momentum);
    const struct {
        const char *name;
        float value;
    } amounts[] = {{"learning_rate", update->learning_rate},
                   {"weight_decay", update->weight_decay},
                   {"epsilon", update->epsilon},
                   {"gradient_clip", update->gradient_clip}};
    for (size_t i = 0; i < LLMC_COUNT(amounts); i++) {
        LLMC_REQUIRE(amounts[i].value >= 0 && isfinite(amounts[i].value), error,
                     "update->%s is %g; it must be finite and at least 0", amounts[i].name,
                     amounts[i].value);
    }
    return LLMC_OK;
}

static uint64_t rounding_key(const llmc_update *update) {
    return llmc_random(llmc_random(update->seed, LLMC_KEY_ROUNDING), (uint64_t)update->step);
}

// ---- AdamW (Loshchilov and Hutter, 2019)

static llmc_status adamw(const llmc_context *context, const llmc_update *update,
                         float gradient_scale, llmc_dtype dtype,
                         const llmc_optimizer_tensor *tensor, llmc_error *error) {
    llmc_adamw op = {
        .dtype = dtype,
        .count = tensor->elements,
        .weights = tensor->weight,
        .master = tensor->master,
        .gradients = tensor->gradient,
        .first_moment = tensor->first_moment,
        .second_moment = tensor->second_moment,
        .learning_rate = update->learning_rate * tensor->rate,
        .beta1 = update->beta1,
        .beta2 = update->beta2,
        .correction1 = (float)(1 - pow(update->beta1, (double)update->step)),
        .correction2 = (float)(1 - pow(update->beta2, (double)update->step)),
        .epsilon = update->epsilon,
        .weight_decay = update->weight_decay * tensor->decay,
        .gradient_scale = gradient_scale,
        .rounding_key = rounding_key(update),
        .first_index = tensor->first_index,
    };
    return context->device->backend->adamw(context, &op, error);
}

// AdamW works element by element, so one launch serves tensors that lie end to end.
static bool continues(const llmc_optimizer_tensor *run, const llmc_optimizer_tensor *next) {
    return next->rows > 0 && !next->muon_rows[0] && next->rate == run->rate &&
           next->decay == run->decay && next->first_index == run->first_index + run->elements &&
           next->gradient == run->gradient + run->elements &&
           next->first_moment == run->first_moment + run->elements &&
           next->second_moment == run->second_moment + run->elements;
}

// ---- Muon (Jordan et al., 2024): momentum, made orthogonal

// A matrix and its transpose share a batch, so a shape has its shorter side first.
typedef struct shape {
    int64_t n, m;
} shape;

static shape shape_of(int64_t rows, int64_t columns) {
    return (shape){llmc_min(rows, columns), llmc_max(rows, columns)};
}

size_t llmc_muon_workspace(llmc_dtype dtype, int64_t count, int64_t rows, int64_t columns) {
    shape own = shape_of(rows, columns);
    count = llmc_min(count, LLMC_MAX_MUON_BATCH);
    return llmc_plan_newton_schulz(dtype, count, own.n, own.m, NULL).bytes;
}

// Parts are numbered through the tensors. One that is absent, or another rank's, has n = 0.
static shape shape_of_part(const llmc_optimizer_tensor *tensors, int64_t part) {
    const llmc_optimizer_tensor *tensor = &tensors[part / LLMC_MAX_MUON_PARTS];
    if (tensor->rows == 0) return (shape){0};
    return shape_of(tensor->muon_rows[part % LLMC_MAX_MUON_PARTS], tensor->info->columns);
}

static int64_t count_parts(const llmc_optimizer_tensor *tensors, int64_t stop, shape wanted) {
    int64_t count = 0;
    for (int64_t part = 0; part < stop; part++) {
        shape own = shape_of_part(tensors, part);
        count += own.n == wanted.n && own.m == wanted.m;
    }
    return count;
}

static llmc_muon_matrix matrix_of_part(const llmc_optimizer_tensor *tensors, int64_t part,
                                       llmc_dtype dtype) {
    const llmc_optimizer_tensor *tensor = &tensors[part / LLMC_MAX_MUON_PARTS];
    int64_t index = part % LLMC_MAX_MUON_PARTS, columns = tensor->info->columns, skipped = 0;
    for (int64_t i = 0; i < index; i++) skipped += tensor->muon_rows[i] * columns;
    return (llmc_muon_matrix){.weights = llmc_element(tensor->weight, dtype, skipped),
                              .master = tensor->master ? tensor->master + skipped : NULL,
                              .gradients = tensor->gradient + skipped,
                              .momentum = tensor->first_moment + skipped,
                              .first_index = tensor->first_index + skipped,
                              .tall = tensor->muon_rows[index] > columns};
}

// Streams that take turns at the batches, each with its share of the workspace. One's passes over
// memory then run beside the other's products, and each fills the other's last round of tiles.
typedef struct lane_set {
    llmc_context contexts[2];
    int count, next;
} lane_set;

static llmc_status open_lanes(const llmc_context *context, llmc_dtype dtype,
                              const llmc_optimizer_tensor *tensors, int64_t parts, lane_set *made,
                              llmc_error *error) {
    size_t largest = 0, half = context->workspace_bytes / 2 / LLMC_ALIGNMENT * LLMC_ALIGNMENT;
    for (int64_t part = 0; part < parts; part++) {
        shape own = shape_of_part(tensors, part);
        size_t bytes = own.n ? llmc_muon_workspace(dtype, 1, own.n, own.m) : 0;
        if (bytes > largest) largest = bytes;
    }
    *made = (lane_set){{*context, *context}, .count = 1};
    if (!context->device->backend->fork || largest == 0 || largest > half) return LLMC_OK;
    made->count = 2;
    made->contexts[0].workspace_bytes = made->contexts[1].workspace_bytes = half;
    made->contexts[1].workspace = (char *)context->workspace + half;
    return context->device->backend->fork(context, &made->contexts[1].stream, error);
}

// Updates all the parts of one shape, in as few batches as the workspace allows, and of even sizes.
static llmc_status muon_of_shape(lane_set *lanes, llmc_muon *op, shape own,
                                 const llmc_optimizer_tensor *tensors, int64_t parts,
                                 llmc_error *error) {
    const llmc_context *context = lanes->contexts;
    int64_t left = count_parts(tensors, parts, own), most = llmc_min(left, LLMC_MAX_MUON_BATCH);
    while (most > 1 &&
           llmc_muon_workspace(op->dtype, most, own.n, own.m) > context->workspace_bytes) {
        most--;
    }
    op->rows = own.n;
    op->columns = own.m;
    // This gives the update about the size of AdamW's, so that one rate serves both (Liu et al.,
    // 2025).
    op->update_scale = (float)(0.2 * sqrt((double)own.m));
    for (int64_t part = 0; left > 0; left -= op->count) {
        int64_t batch = llmc_ceil_div(left, llmc_ceil_div(left, most));
        for (op->count = 0; op->count < batch; part++) {
            shape next = shape_of_part(tensors, part);
            if (next.n != own.n || next.m != own.m) continue;
            op->matrices[op->count++] = matrix_of_part(tensors, part, op->dtype);
        }
        context = &lanes->contexts[lanes->next++ % lanes->count];
        LLMC_TRY(context->device->backend->muon(context, op, error));
    }
    return LLMC_OK;
}

static llmc_status muon(const llmc_context *context, llmc_muon *op,
                        const llmc_optimizer_tensor *tensors, int64_t parts, llmc_error *error) {
    lane_set lanes;
    LLMC_TRY(open_lanes(context, op->dtype, tensors, parts, &lanes, error));
    llmc_status status = LLMC_OK;
    for (int64_t part = 0; part < parts && status == LLMC_OK; part++) {
        shape own = shape_of_part(tensors, part);
        bool is_first_of_shape = own.n > 0 && count_parts(tensors, part, own) == 0;
        if (is_first_of_shape) status = muon_of_shape(&lanes, op, own, tensors, parts, error);
    }
    if (lanes.count > 1) LLMC_TRY(context->device->backend->join(context, error));
    return status;
}

// ---- A step

llmc_status llmc_optimizer_step(const llmc_context *context, const llmc_update *update,
                                double gradient_norm, llmc_dtype dtype,
                                const llmc_optimizer_tensor *tensors, int64_t count,
                                llmc_error *error) {
    double clip = update->gradient_clip;
    float gradient_scale = clip > 0 && gradient_norm > clip ? (float)(clip / gradient_norm) : 1;
    for (int64_t i = 0; i < count; i++) {
        llmc_optimizer_tensor run = tensors[i];
        if (run.rows == 0 || run.muon_rows[0]) continue;
        while (i + 1 < count && continues(&run, &tensors[i + 1])) {
            run.elements += tensors[++i].elements;
        }
        LLMC_TRY(adamw(context, update, gradient_scale, dtype, &run, error));
    }

    llmc_muon op = {.dtype = dtype,
                    .learning_rate = update->learning_rate,
                    .beta = update->muon_momentum,
                    .weight_decay = update->weight_decay,
                    .gradient_scale = gradient_scale,
                    .rounding_key = rounding_key(update)};
    return muon(context, &op, tensors, count * LLMC_MAX_MUON_PARTS, error);
}
