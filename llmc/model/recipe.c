// The `fast` recipe. docs/training.md lists what it sets.
//
// Its main idea is scale. Embeddings of 0.02 are soon drowned by what the blocks add to the
// residual stream, and attention is then slow to learn to copy tokens. So the embeddings are large
// and move fast, the blocks start by adding nothing, and a small weight in the final norm brings
// the logits back to their usual size. Those are all weights, so the model's shape stays as it is.
#include "llmc/model/recipe.h"

#include "llmc/model/internal.h"

// The peak rates of a run of TUNED_STEPS steps of TUNED_TOKENS tokens, at any width.
enum { TUNED_STEPS = 600, TUNED_TOKENS = 32768 };
static const double MUON_STEP = 0.03; // the spectral norm of a square matrix's update
static const double EMBEDDING_RATE = 0.25, VECTOR_RATE = 0.02;
static const double DECAY_PER_MUON_STEP = 0.07;
static const double ADAMW_MATRIX_SHARE = 0.25; // of Muon's rate, if AdamW takes its place

enum { MAX_LENGTH_WARMUP_STEPS = 1000 };

static const double EMBEDDING_DEVIATION = 0.1, POSITION_AMPLITUDE = 2;
static const double MATRIX_DEVIATION = 0.55; // over sqrt(width)
static const double FINAL_NORM_SCALE = 20;   // over the width

// What Muon multiplies a square matrix's orthogonal update by, beside the rate.
static double muon_scale(const llmc_config *config) { return 0.2 * sqrt((double)config->width); }

// ---- A run

llmc_recipe_settings llmc_fast_settings(const llmc_config *config, int64_t steps,
                                        int64_t step_tokens) {
    // Smaller steps and longer runs want lower rates, and a longer memory.
    double size = (double)step_tokens / TUNED_TOKENS;
    double length = (double)llmc_max(steps, 1) / TUNED_STEPS;
    double pace = fmin(pow(size, 0.125) * pow(length, -0.25), 1);
    double peak = pace * MUON_STEP / muon_scale(config);
    return (llmc_recipe_settings){
        .schedule = {LLMC_SCHEDULE_TRAPEZOID, peak, .warmup = steps / 50, .steps = steps},
        // Short sequences put more unrelated text in a step, whose gradient is then less noisy.
        .length_warmup = llmc_min(steps * 3 / 5, MAX_LENGTH_WARMUP_STEPS) * step_tokens,
        .weight_decay = DECAY_PER_MUON_STEP * muon_scale(config),
        .beta1 = 0.8,
        .beta2 = 0.99,
        .muon_momentum = fmin(1 - 0.085 * pace, 0.95),
        .gradient_clip = 1};
}

// ---- Tensors

// A family that scales its embedding up needs that much less of it, and more of the final norm.
static double token_scale(const llmc_config *config) {
    return llmc_family_of(config)->scaled_embedding ? sqrt((double)config->width) : 1;
}

static double final_norm_scale(const llmc_config *config) {
    return FINAL_NORM_SCALE / (double)config->width * token_scale(config);
}

// Every other weight is negative. With one sign, a tied head would give each token's own embedding
// the highest logit, and the blocks would first have to learn to erase it.
static double alternating_signs(const llmc_config *config, int64_t row, int64_t column) {
    (void)row;
    return (column % 2 ? -1 : 1) * final_norm_scale(config) - llmc_family_of(config)->norm_offset;
}

// Sines and cosines (Vaswani et al., 2017) in half the columns. One linear map then takes every
// position to the one before, which attention would otherwise learn position by position.
static double sinusoids(const llmc_config *config, int64_t position, int64_t column) {
    double place = (double)(column - column % 2) / ((double)config->width / 2);
    if (place >= 1) return 0;
    double angle = (double)position * pow((double)config->max_length, -place);
    return POSITION_AMPLITUDE * (column % 2 ? cos(angle) : sin(angle));
}

static llmc_tensor_recipe normal(double mean, double deviation, double rate, double decay) {
    return (llmc_tensor_recipe){(float)mean, (float)deviation, (float)rate, (float)decay, NULL};
}

static llmc_tensor_recipe by_formula(llmc_weight_formula *formula, double rate) {
    return (llmc_tensor_recipe){.rate = (float)rate, .formula = formula};
}

static llmc_tensor_recipe fast_recipe(const llmc_config *config, llmc_optimizer optimizer,
                                      llmc_tensor_role role) {
    const llmc_family_traits *family = llmc_family_of(config);
    double per_matrix_rate = muon_scale(config) / MUON_STEP;
    double matrix = optimizer == LLMC_OPTIMIZER_MUON ? 1 : ADAMW_MATRIX_SHARE;
    double vector = VECTOR_RATE * per_matrix_rate;
    double embedding = EMBEDDING_RATE * per_matrix_rate / token_scale(config);
    double deviation = MATRIX_DEVIATION / sqrt((double)config->width);

    switch (role) {
    case LLMC_TENSOR_TOKEN_EMBEDDING:
    case LLMC_TENSOR_HEAD: // they shrink by as much in a step as the blocks' matrices do
        return normal(0, EMBEDDING_DEVIATION / token_scale(config), embedding, 1 / embedding);
    case LLMC_TENSOR_POSITION_EMBEDDING: return by_formula(sinusoids, vector);
    case LLMC_TENSOR_FINAL_NORM_WEIGHT:
        return by_formula(alternating_signs, vector * final_norm_scale(config));
    case LLMC_TENSOR_FINAL_NORM_BIAS: return normal(0, 0, vector * final_norm_scale(config), 0);
    case LLMC_TENSOR_QKV_WEIGHT:
    case LLMC_TENSOR_MLP_UP_WEIGHT: return normal(0, deviation, matrix, 1);
    // A branch starts at zero: by its last matrix, or by the norm after that if there is one.
    case LLMC_TENSOR_ATTENTION_OUT_WEIGHT:
    case LLMC_TENSOR_MLP_DOWN_WEIGHT:
        return normal(0, family->sandwich_norms ? deviation : 0, matrix, 1);
    case LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT:
    case LLMC_TENSOR_MLP_OUT_NORM_WEIGHT: return normal(-family->norm_offset, 0, vector, 0);
    default: return normal(llmc_role_of(config, role).mean, 0, vector, 0);
    }
}

llmc_tensor_recipe llmc_recipe_of(const llmc_config *config, const llmc_model_options *options,
                                  const llmc_tensor_info *info) {
    if (options->recipe) return fast_recipe(config, options->optimizer, info->role);
    llmc_role usual = llmc_role_of(config, info->role);
    bool is_residual =
        info->role == LLMC_TENSOR_ATTENTION_OUT_WEIGHT || info->role == LLMC_TENSOR_MLP_DOWN_WEIGHT;
    // transformers scales down the residual projections of GPT-2 alone. In the other families,
    // that start suits Muon better, and the smaller one AdamW.
    if (options->optimizer == LLMC_OPTIMIZER_MUON && config->family != LLMC_FAMILY_GPT2 &&
        is_residual) {
        usual.deviation = llmc_role_of(config, LLMC_TENSOR_QKV_WEIGHT).deviation;
    }
    return normal(usual.mean, usual.deviation, 1, info->is_matrix);
}

// ---- The C API

llmc_status llmc_recipe_update(const llmc_model *model, int64_t step, int64_t steps,
                               int64_t step_tokens, llmc_update *update, llmc_error *error) {
    LLMC_REQUIRE(model && update, error, "model or update is NULL");
    LLMC_TRY(LLMC_CHECK_SIZE(update, error));
    LLMC_REQUIRE(model->options.recipe, error, "this model was made with no recipe in its options");
    LLMC_REQUIRE(step >= 1 && step <= steps, error, "step is %lld; it must be from 1 to %lld",
                 (long long)step, (long long)steps);
    LLMC_REQUIRE(step_tokens >= 1, error, "step_tokens is %lld; it must be at least 1",
                 (long long)step_tokens);
    llmc_recipe_settings fast = llmc_fast_settings(&model->config, steps, step_tokens);
    *update = (llmc_update){.size = sizeof *update,
                            .step = step,
                            .learning_rate = llmc_learning_rate(&fast.schedule, step - 1),
                            .weight_decay = (float)fast.weight_decay,
                            .beta1 = (float)fast.beta1,
                            .beta2 = (float)fast.beta2,
                            .has_betas = true,
                            .gradient_clip = (float)fast.gradient_clip,
                            .muon_momentum = (float)fast.muon_momentum};
    return LLMC_OK;
}
