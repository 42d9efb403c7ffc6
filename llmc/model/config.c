// Defaults and limits of a model's shape.
#include <math.h>

#include "llmc/backend.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/llmc.h"

// Far above any real model, and low enough that no count of bytes can overflow.
enum { MAX_LAYERS = 1 << 12, MAX_WIDTH = 1 << 19, MAX_HEADS = 1 << 10, MAX_CLASSES = 1 << 24 };
enum { MAX_POSITIONS = 1 << 24 };

static llmc_status check_range(const char *name, int64_t value, int64_t most, llmc_error *error) {
    LLMC_REQUIRE(value >= 1 && value <= most, error,
                 "the model's %s is %lld; it must be from 1 to %lld", name, (long long)value,
                 (long long)most);
    return LLMC_OK;
}

static llmc_status complete_sizes(llmc_config *config, llmc_error *error) {
    LLMC_TRY(check_range("vocabulary", config->vocabulary, MAX_CLASSES, error));
    LLMC_TRY(check_range("longest sequence", config->max_length, MAX_POSITIONS, error));
    LLMC_TRY(check_range("number of layers", config->layers, MAX_LAYERS, error));
    LLMC_TRY(check_range("width", config->width, MAX_WIDTH, error));
    LLMC_TRY(check_range("number of heads", config->heads, MAX_HEADS, error));
    if (!config->head_size) {
        LLMC_REQUIRE(config->width % config->heads == 0, error,
                     "the model's width, %lld, is not a multiple of its %lld heads",
                     (long long)config->width, (long long)config->heads);
        config->head_size = config->width / config->heads;
    }
    if (!config->kv_heads) config->kv_heads = config->heads;
    if (!config->mlp_width) config->mlp_width = 4 * config->width;
    LLMC_TRY(check_range("head size", config->head_size, LLMC_MAX_HEAD_SIZE, error));
    LLMC_TRY(check_range("number of KV heads", config->kv_heads, config->heads, error));
    LLMC_TRY(check_range("MLP width", config->mlp_width, 4 * MAX_WIDTH, error));
    LLMC_REQUIRE(config->heads % config->kv_heads == 0, error,
                 "the model's %lld heads are not a multiple of its %lld KV heads",
                 (long long)config->heads, (long long)config->kv_heads);
    return LLMC_OK;
}

static bool is_positive(double value) { return value > 0 && isfinite(value); }

static llmc_status complete_rope(llmc_config *config, llmc_error *error) {
    if (config->rope_theta == 0) config->rope_theta = 10000;
    LLMC_REQUIRE(config->head_size % 2 == 0, error, "RoPE needs an even head size, not %lld",
                 (long long)config->head_size);
    LLMC_REQUIRE(is_positive(config->rope_theta), error, "RoPE's theta is %g; it must be above 0",
                 config->rope_theta);
    if (config->rope_factor == 0) return LLMC_OK;
    LLMC_REQUIRE(
        is_positive(config->rope_factor) && config->rope_original_length > 0 &&
            is_positive(config->rope_low_frequency_factor) &&
            is_positive(config->rope_high_frequency_factor - config->rope_low_frequency_factor),
        error,
        "RoPE scaling needs a positive factor, original length and low-frequency factor, "
        "and a high-frequency factor above the low one");
    return LLMC_OK;
}

llmc_status llmc_config_complete(llmc_config *config, llmc_error *error) {
    LLMC_REQUIRE(config, error, "config is NULL");
    llmc_config own;
    LLMC_TRY(LLMC_IMPORT(&own, config, error));
    LLMC_REQUIRE(own.family >= LLMC_FAMILY_GPT2 && own.family <= LLMC_FAMILY_QWEN3, error,
                 "unknown model family %d", (int)own.family);
    LLMC_TRY(complete_sizes(&own, error));
    if (own.norm_epsilon == 0) own.norm_epsilon = 1e-5;
    LLMC_REQUIRE(is_positive(own.norm_epsilon), error,
                 "the norm's epsilon is %g; it must be above 0", own.norm_epsilon);

    if (own.family == LLMC_FAMILY_GPT2) {
        LLMC_REQUIRE(!own.qk_norm, error, "GPT-2 has no q/k norm");
        own.qkv_bias = own.attention_output_bias = true;
    } else {
        LLMC_TRY(complete_rope(&own, error));
    }
    own.qkv_bias |= own.family == LLMC_FAMILY_QWEN2;
    own.qk_norm |= own.family == LLMC_FAMILY_QWEN3;
    *config = own;
    return LLMC_OK;
}
