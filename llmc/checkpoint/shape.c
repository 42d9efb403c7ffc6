#include "llmc/checkpoint/shape.h"

#include "llmc/base/error.h"
#include "llmc/io/model_source.h"
#include "llmc/model/families.h"

// A field that the model does not use counts as 0, since config.json does not keep it.
#define FIELD_IF(is_used, name)                                                                    \
    { #name, (is_used) ? (double)config->name : 0 }
#define FIELD(name) FIELD_IF(true, name)

// Which layers a pattern marks, however it is spelled: a bit for each, modulo a prime.
static double layers_marked(const llmc_config *config, const char *pattern) {
    int64_t marks = 0;
    for (int64_t layer = 0; layer < config->layers; layer++) {
        marks = (2 * marks + llmc_pattern_has(pattern, layer)) % 1000000007;
    }
    return (double)marks;
}

static double targets_skipped(const llmc_config *config) {
    int64_t marks = 0;
    for (int layer = LLMC_MAX_LORA_LAYERS - 1; layer >= 0; layer--) {
        marks = (256 * marks + config->lora_skipped[layer]) % 1000000007;
    }
    return (double)marks;
}

llmc_shape llmc_shape_of(const llmc_config *config) {
    bool has_rope = llmc_tensor_find(config, LLMC_TENSOR_POSITION_EMBEDDING, 0) < 0;
    bool is_scaled = has_rope && config->rope_factor != 0;
    bool is_blended = is_scaled && config->rope_scaling != LLMC_ROPE_LINEAR;
    double windows = config->window ? layers_marked(config, config->window_pattern) : 0;
    return (llmc_shape){{
        FIELD(family),
        FIELD(vocabulary),
        FIELD(max_length),
        FIELD(layers),
        FIELD(width),
        FIELD(heads),
        FIELD(kv_heads),
        FIELD(head_size),
        FIELD(mlp_width),
        FIELD(untied_head),
        FIELD(qkv_bias),
        FIELD(attention_output_bias),
        FIELD(qk_norm),
        FIELD(norm_epsilon),
        FIELD_IF(has_rope, rope_theta),
        FIELD_IF(has_rope, rope_factor),
        FIELD_IF(is_blended, rope_low_frequency_factor),
        FIELD_IF(is_blended, rope_high_frequency_factor),
        FIELD_IF(is_blended, rope_original_length),
        FIELD(lora_rank),
        FIELD(lora_alpha),
        FIELD(lora_targets),
        {"lora_skipped", targets_skipped(config)},
        FIELD_IF(is_scaled, rope_scaling),
        FIELD_IF(is_scaled && config->rope_scaling == LLMC_ROPE_YARN, rope_attention_factor),
        {"query_scalar", (double)llmc_query_scalar(config)},
        FIELD_IF(windows, window),
        FIELD_IF(windows && has_rope, window_rope_theta),
        {"window_pattern", windows},
        {"rope_pattern", has_rope ? layers_marked(config, config->rope_pattern) : 0},
    }};
}

llmc_status llmc_check_same_shape(const llmc_config *saved, const llmc_config *now,
                                  const char *name, llmc_error *error) {
    if (saved->family != now->family) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: the model has changed: its family was %s, and is now %s", name,
                         llmc_family_name(saved->family), llmc_family_name(now->family));
    }
    llmc_shape before = llmc_shape_of(saved), after = llmc_shape_of(now);
    for (int i = 0; i < LLMC_SHAPE_SETTINGS; i++) {
        if (before.at[i].value == after.at[i].value) continue;
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: the model has changed: its %s was %.10g, and is now %.10g", name,
                         before.at[i].name, before.at[i].value, after.at[i].value);
    }
    return LLMC_OK;
}
