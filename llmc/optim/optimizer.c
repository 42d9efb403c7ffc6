#include "llmc/optim/optimizer.h"

#include "llmc/backend.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/base/random.h"

llmc_status llmc_complete_update(llmc_update *update, llmc_error *error) {
    if (!update->has_betas) {
        update->beta1 = 0.9f;
        update->beta2 = 0.95f;
    }
    if (update->epsilon == 0) update->epsilon = 1e-8f;
    LLMC_REQUIRE(update->step >= 1, error, "update->step is %lld; steps count from 1",
                 (long long)update->step);
    LLMC_REQUIRE(update->beta1 >= 0 && update->beta1 < 1 && update->beta2 >= 0 && update->beta2 < 1,
                 error, "the betas are %g and %g; each must be in [0, 1)", update->beta1,
                 update->beta2);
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

// AdamW (Loshchilov and Hutter, 2019). Matrices alone take weight decay.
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
        .learning_rate = update->learning_rate,
        .beta1 = update->beta1,
        .beta2 = update->beta2,
        .correction1 = (float)(1 - pow(update->beta1, (double)update->step)),
        .correction2 = (float)(1 - pow(update->beta2, (double)update->step)),
        .epsilon = update->epsilon,
        .weight_decay = tensor->info->is_matrix ? update->weight_decay : 0,
        .gradient_scale = gradient_scale,
        .rounding_key =
            llmc_random(llmc_random(update->seed, LLMC_KEY_ROUNDING), (uint64_t)update->step),
        .first_index = tensor->first_index,
    };
    return context->device->backend->adamw(context, &op, error);
}

// AdamW works element by element, so one launch serves tensors that lie end to end.
static bool continues(const llmc_optimizer_tensor *run, const llmc_optimizer_tensor *next) {
    return next->rows > 0 && next->info->is_matrix == run->info->is_matrix &&
           next->first_index == run->first_index + run->elements &&
           next->gradient == run->gradient + run->elements &&
           next->first_moment == run->first_moment + run->elements;
}

llmc_status llmc_optimizer_step(const llmc_context *context, const llmc_update *update,
                                double gradient_norm, llmc_dtype dtype,
                                const llmc_optimizer_tensor *tensors, int64_t count,
                                llmc_error *error) {
    double clip = update->gradient_clip;
    float gradient_scale = clip > 0 && gradient_norm > clip ? (float)(clip / gradient_norm) : 1;
    for (int64_t i = 0; i < count; i++) {
        llmc_optimizer_tensor run = tensors[i];
        if (run.rows == 0) continue;
        while (i + 1 < count && continues(&run, &tensors[i + 1])) {
            run.elements += tensors[++i].elements;
        }
        LLMC_TRY(adamw(context, update, gradient_scale, dtype, &run, error));
    }
    return LLMC_OK;
}
