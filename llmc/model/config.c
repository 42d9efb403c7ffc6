// Defaults and limits of a model's shape and of its options.
#include "llmc/model/internal.h"

// Far above any real model, and low enough that no count of bytes can overflow.
enum { MAX_WIDTH = 1 << 19, MAX_HEADS = 1 << 10, MAX_CLASSES = 1 << 24 };
enum { MAX_POSITIONS = 1 << 24 };
#define MAX_ACTIVATIONS 0x1p52

static llmc_status check_range(const char *name, int64_t value, int64_t most, llmc_error *error) {
    LLMC_REQUIRE(value >= 1 && value <= most, error,
                 "the model's %s is %lld; it must be from 1 to %lld", name, (long long)value,
                 (long long)most);
    return LLMC_OK;
}

static llmc_status complete_sizes(llmc_config *config, llmc_error *error) {
    LLMC_TRY(check_range("vocabulary", config->vocabulary, MAX_CLASSES, error));
    LLMC_TRY(check_range("longest sequence", config->max_length, MAX_POSITIONS, error));
    LLMC_TRY(check_range("number of layers", config->layers, LLMC_MAX_LAYERS, error));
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

static llmc_status complete_rope_scaling(llmc_config *config, llmc_error *error) {
    double *low = &config->rope_low_frequency_factor, *high = &config->rope_high_frequency_factor;
    LLMC_REQUIRE((unsigned)config->rope_scaling <= LLMC_ROPE_YARN, error, "unknown RoPE scaling %d",
                 (int)config->rope_scaling);
    LLMC_REQUIRE(is_positive(config->rope_factor), error,
                 "RoPE's scaling factor is %g; it must be above 0", config->rope_factor);
    if (config->rope_scaling == LLMC_ROPE_LINEAR) return LLMC_OK;
    if (config->rope_scaling == LLMC_ROPE_YARN) {
        if (*low == 0) *low = 1;
        if (*high == 0) *high = 32;
        if (config->rope_attention_factor == 0) {
            config->rope_attention_factor = 1 + 0.1 * log(fmax(config->rope_factor, 1));
        }
        LLMC_REQUIRE(is_positive(config->rope_attention_factor) && config->rope_theta > 1, error,
                     "YaRN needs a positive attention factor, and a theta above 1");
    }
    LLMC_REQUIRE(config->rope_original_length > 0 && is_positive(*low) && is_positive(*high - *low),
                 error,
                 "RoPE scaling needs a positive original length and low-frequency factor "
                 "(beta_slow), and a high-frequency factor (beta_fast) above that");
    return LLMC_OK;
}

static llmc_status complete_rope(llmc_config *config, llmc_error *error) {
    if (config->rope_theta == 0) config->rope_theta = 10000;
    if (config->window_rope_theta == 0) {
        config->window_rope_theta = llmc_family_of(config)->window_rope_theta;
    }
    LLMC_REQUIRE(config->head_size % 2 == 0, error, "RoPE needs an even head size, not %lld",
                 (long long)config->head_size);
    LLMC_REQUIRE(is_positive(config->rope_theta), error, "RoPE's theta is %g; it must be above 0",
                 config->rope_theta);
    LLMC_REQUIRE(config->window_rope_theta == 0 || is_positive(config->window_rope_theta), error,
                 "the window's RoPE theta is %g; it must be 0 or above", config->window_rope_theta);
    return config->rope_factor == 0 ? LLMC_OK : complete_rope_scaling(config, error);
}

static llmc_status check_pattern(const char *name, const char *pattern, llmc_error *error) {
    LLMC_REQUIRE(memchr(pattern, 0, LLMC_MAX_PATTERN + 1) && !pattern[strspn(pattern, "01")], error,
                 "the model's %s must be a string of 0s and 1s", name);
    return LLMC_OK;
}

static llmc_status check_attention(const llmc_config *config, llmc_error *error) {
    if (config->window) LLMC_TRY(check_range("window", config->window, INT32_MAX, error));
    LLMC_TRY(check_range("query scalar", llmc_query_scalar(config), INT32_MAX, error));
    LLMC_TRY(check_pattern("window_pattern", config->window_pattern, error));
    LLMC_TRY(check_pattern("rope_pattern", config->rope_pattern, error));
    // One kernel does both.
    LLMC_REQUIRE(!config->qk_norm || !strchr(config->rope_pattern, '0'), error,
                 "a model with a q/k norm needs RoPE in every layer");
    return LLMC_OK;
}

llmc_status llmc_config_complete(llmc_config *config, llmc_error *error) {
    LLMC_REQUIRE(config, error, "config is NULL");
    llmc_config own;
    LLMC_TRY(LLMC_IMPORT(&own, config, error));
    LLMC_REQUIRE((unsigned)own.family < LLMC_FAMILIES, error, "unknown model family %d",
                 (int)own.family);
    LLMC_TRY(complete_sizes(&own, error));
    if (own.norm_epsilon == 0) own.norm_epsilon = 1e-5;
    LLMC_REQUIRE(is_positive(own.norm_epsilon), error,
                 "the norm's epsilon is %g; it must be above 0", own.norm_epsilon);
    LLMC_REQUIRE(own.softcap == 0 || is_positive((float)own.softcap), error,
                 "the softcap is %g; it must be 0 or above", own.softcap);

    const llmc_family_traits *family = llmc_family_of(&own);
    own.qkv_bias |= family->qkv_bias;
    own.attention_output_bias |= family->attention_output_bias;
    own.qk_norm |= family->qk_norm;
    LLMC_REQUIRE(family->rope || !own.qk_norm, error, "the %s family has no q/k norm",
                 family->name);
    LLMC_TRY(check_attention(&own, error));
    if (family->rope) LLMC_TRY(complete_rope(&own, error));
    LLMC_TRY(llmc_complete_adapter(&own, error));
    *config = own;
    return LLMC_OK;
}

static llmc_status check_fp8(const llmc_config *config, const llmc_device_info *target,
                             llmc_error *error) {
    int capability = target->compute_capability; // 0 when only the kind of device is known
    if (capability > 0 && capability < 89) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "FP8 needs compute capability 8.9 or more, and %s has %d.%d", target->name,
                         capability / 10, capability % 10);
    }
    if ((config->width | config->mlp_width | llmc_q_width(config) | llmc_qkv_width(config)) % 16) {
        return LLMC_FAIL(
            error, LLMC_ERROR_UNSUPPORTED,
            "FP8 needs the model's, the attention's and the MLP's widths to be multiples of 16");
    }
    return LLMC_OK;
}

static llmc_status check_loss_options(const llmc_model_options *options, llmc_error *error) {
    LLMC_REQUIRE((unsigned)options->head <= LLMC_HEAD_FULL, error,
                 "the head's mode is %d: use LLMC_HEAD_FUSED, _LEAN or _FULL", (int)options->head);
    LLMC_REQUIRE(options->label_smoothing >= 0 && options->label_smoothing <= 1, error,
                 "label_smoothing is %g: it must be from 0 to 1", options->label_smoothing);
    LLMC_REQUIRE(options->z_loss == 0 || is_positive(options->z_loss), error,
                 "z_loss is %g: it must be finite and at least 0", options->z_loss);
    LLMC_REQUIRE(options->softcap == 0 || is_positive(1 / options->softcap), error,
                 "softcap is %g: it must be 0, or a positive number that can be divided by",
                 options->softcap);
    return LLMC_OK;
}

static llmc_status check_fine_tuning(const llmc_model_options *options, const llmc_config *config,
                                     llmc_error *error) {
    LLMC_REQUIRE((unsigned)options->quantize <= LLMC_QUANTIZE_NF4, error, "unknown quantization %d",
                 (int)options->quantize);
    LLMC_REQUIRE(!config->lora_rank || !options->frozen, error,
                 "LoRA freezes the base and trains the adapter, so `frozen` must be NULL");
    bool spans_vocabulary = config->lora_targets & ~(uint32_t)LLMC_LORA_ALL_LINEAR;
    if (spans_vocabulary && options->vocabulary_parallel && options->ranks > 1) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "an adapter on the embedding or the LM head needs the whole vocabulary on "
                         "each rank: leave out --vocab-parallel");
    }
    LLMC_REQUIRE(!config->lora_rank || !options->recipe, error,
                 "the recipe is for pretraining from scratch, and cannot train a LoRA adapter");
    bool trains_in_fp8 = options->precision == LLMC_PRECISION_FP8 && !options->inference_only;
    if (trains_in_fp8 && (config->lora_rank || options->quantize)) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "LoRA and NF4 do not run in FP8: use bf16");
    }
    return LLMC_OK;
}

llmc_status llmc_complete_options(llmc_model_options *options, const llmc_config *config,
                                  const llmc_device_info *target, llmc_error *error) {
    bool gpu = target->kind == LLMC_DEVICE_CUDA;
    if (!options->precision) options->precision = gpu ? LLMC_PRECISION_BF16 : LLMC_PRECISION_FP32;
    if (options->group || !options->ranks) options->ranks = llmc_group_ranks(options->group);
    if (!options->batch) options->batch = 1;
    if (!options->optimizer) {
        options->optimizer = options->recipe ? LLMC_OPTIMIZER_MUON : LLMC_OPTIMIZER_ADAMW;
    }
    if (!options->length) options->length = config->max_length;

    LLMC_REQUIRE(options->precision >= LLMC_PRECISION_FP32 &&
                     options->precision <= LLMC_PRECISION_FP8,
                 error, "unknown precision %d", (int)options->precision);
    if (!gpu && options->precision != LLMC_PRECISION_FP32) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "the CPU computes models in fp32 only");
    }
    if (options->precision == LLMC_PRECISION_FP8) LLMC_TRY(check_fp8(config, target, error));
    LLMC_REQUIRE(options->length > 0 && options->length <= config->max_length, error,
                 "the sequence length is %lld, but this model takes 1 to %lld tokens",
                 (long long)options->length, (long long)config->max_length);
    LLMC_REQUIRE(options->decode_length >= 0 && options->decode_length <= config->max_length, error,
                 "decode_length is %lld, but this model takes at most %lld tokens",
                 (long long)options->decode_length, (long long)config->max_length);
    LLMC_REQUIRE(options->batch > 0 && options->batch <= INT32_MAX / options->length, error,
                 "a batch of %lld x %lld tokens is outside 1 to 2^31 - 1",
                 (long long)options->batch, (long long)options->length);
    LLMC_REQUIRE(options->recompute >= 0 && options->recompute <= LLMC_RECOMPUTE_BLOCKS, error,
                 "the recompute level is %d; it must be 0, 1, 2 or 3", (int)options->recompute);
    LLMC_REQUIRE((unsigned)options->optimizer <= LLMC_OPTIMIZER_MUON, error,
                 "the optimizer is %d: use LLMC_OPTIMIZER_ADAMW or _MUON", (int)options->optimizer);
    LLMC_REQUIRE((unsigned)options->recipe <= LLMC_RECIPE_FAST, error,
                 "the recipe is %d: use LLMC_RECIPE_NONE or _FAST", (int)options->recipe);
    LLMC_REQUIRE(options->ranks > 0 && options->ranks <= LLMC_MAX_RANKS, error,
                 "there are %d ranks; a group has 1 to %d", (int)options->ranks, LLMC_MAX_RANKS);
    LLMC_REQUIRE(!options->vocabulary_parallel || config->vocabulary >= options->ranks, error,
                 "a vocabulary of %lld cannot be split over %d ranks",
                 (long long)config->vocabulary, (int)options->ranks);
    LLMC_TRY(check_loss_options(options, error));
    LLMC_TRY(check_fine_tuning(options, config, error));

    double rows = (double)llmc_max(options->batch * options->length, options->decode_length);
    int64_t row = 4 * config->width + 2 * llmc_qkv_width(config) + 2 * llmc_up_width(config);
    if (rows * (double)(row * config->layers + config->vocabulary) > MAX_ACTIVATIONS) {
        return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "this model and batch need petabytes of memory");
    }
    return LLMC_OK;
}
