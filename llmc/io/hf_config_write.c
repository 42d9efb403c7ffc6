// config.json, in the spellings of both transformers 4 and 5.
#include <inttypes.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/json.h"

static void put_key(llmc_buffer *out, const char *key) {
    llmc_buffer_printf(out, ",\n  \"%s\": ", key);
}

static void put_integer(llmc_buffer *out, const char *key, int64_t value) {
    put_key(out, key);
    llmc_buffer_printf(out, "%" PRId64, value);
}

static void put_flag(llmc_buffer *out, const char *key, bool value) {
    put_key(out, key);
    llmc_buffer_printf(out, value ? "true" : "false");
}

static void put_string(llmc_buffer *out, const char *key, const char *value) {
    put_key(out, key);
    llmc_json_write_string(out, value, strlen(value));
}

// transformers checks that these are Python floats.
static void put_real(llmc_buffer *out, const char *key, double value) {
    put_key(out, key);
    llmc_json_write_float(out, value);
}

static void put_gpt2(llmc_buffer *out, const llmc_config *config) {
    put_integer(out, "n_positions", config->max_length);
    put_integer(out, "n_layer", config->layers);
    put_integer(out, "n_embd", config->width);
    put_integer(out, "n_head", config->heads);
    put_integer(out, "n_inner", config->mlp_width);
    put_string(out, "activation_function", "gelu_new");
    put_real(out, "layer_norm_epsilon", config->norm_epsilon);
    put_real(out, "attn_pdrop", 0);
    put_real(out, "embd_pdrop", 0);
    put_real(out, "resid_pdrop", 0);
}

static void put_rope(llmc_buffer *out, const char *key, const llmc_config *config) {
    bool is_scaled = config->rope_factor != 0;
    put_key(out, key);
    llmc_buffer_printf(
        out, "{\"rope_type\": \"%s\", \"rope_theta\": ", is_scaled ? "llama3" : "default");
    llmc_json_write_float(out, config->rope_theta);
    if (is_scaled) {
        llmc_buffer_printf(out, ", \"factor\": ");
        llmc_json_write_float(out, config->rope_factor);
        llmc_buffer_printf(out, ", \"low_freq_factor\": ");
        llmc_json_write_float(out, config->rope_low_frequency_factor);
        llmc_buffer_printf(out, ", \"high_freq_factor\": ");
        llmc_json_write_float(out, config->rope_high_frequency_factor);
        llmc_buffer_printf(out, ", \"original_max_position_embeddings\": %" PRId64,
                           config->rope_original_length);
    }
    llmc_buffer_printf(out, "}");
}

static void put_llama(llmc_buffer *out, const llmc_config *config) {
    put_integer(out, "max_position_embeddings", config->max_length);
    put_integer(out, "num_hidden_layers", config->layers);
    put_integer(out, "hidden_size", config->width);
    put_integer(out, "num_attention_heads", config->heads);
    put_integer(out, "num_key_value_heads", config->kv_heads);
    put_integer(out, "head_dim", config->head_size);
    put_integer(out, "intermediate_size", config->mlp_width);
    put_string(out, "hidden_act", "silu");
    put_real(out, "rms_norm_eps", config->norm_epsilon);
    if (config->family != LLMC_FAMILY_QWEN2) put_flag(out, "attention_bias", config->qkv_bias);
    put_real(out, "rope_theta", config->rope_theta);
    if (config->rope_factor != 0) put_rope(out, "rope_scaling", config);
    put_rope(out, "rope_parameters", config);
}

// An absent key would bring transformers' default, which may lie outside the vocabulary.
static void put_tokens(llmc_buffer *out, const char *key, const int32_t *ids, int32_t count,
                       int64_t vocabulary) {
    int32_t valid = 0, written = 0;
    for (int32_t i = 0; i < count; i++) valid += ids[i] >= 0 && ids[i] < vocabulary;
    put_key(out, key);
    if (valid != 1) llmc_buffer_printf(out, valid ? "[" : "null");
    for (int32_t i = 0; i < count; i++) {
        if (ids[i] < 0 || ids[i] >= vocabulary) continue;
        llmc_buffer_printf(out, "%s%" PRId32, written++ ? ", " : "", ids[i]);
    }
    if (valid > 1) llmc_buffer_printf(out, "]");
}

// llmc_config can mix what no class of transformers does.
static bool is_expressible(const llmc_config *c) {
    if (c->family > LLMC_FAMILY_QWEN3 || c->window || c->rope_scaling || c->query_scalar ||
        c->rope_pattern[0]) {
        return false;
    }
    if (c->qk_norm != (c->family == LLMC_FAMILY_QWEN3)) return false;
    if (c->family == LLMC_FAMILY_GPT2) {
        return c->kv_heads == c->heads && c->heads * c->head_size == c->width;
    }
    if (c->family == LLMC_FAMILY_QWEN2) return !c->attention_output_bias;
    return c->qkv_bias == c->attention_output_bias;
}

llmc_status llmc_hf_write_config(const char *path, const llmc_export *model, llmc_error *error) {
    const llmc_config *config = model->config;
    const char *architecture = llmc_family_of(config)->hf_class;
    if (!is_expressible(config)) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: %s has no settings for this model's heads, biases and norms", path,
                         architecture);
    }
    llmc_buffer out = {0};
    llmc_buffer_printf(&out, "{\n  \"architectures\": [\"%s\"]", architecture);
    put_string(&out, "model_type", llmc_family_name(config->family));
    put_integer(&out, "vocab_size", config->vocabulary);
    if (config->family == LLMC_FAMILY_GPT2) {
        put_gpt2(&out, config);
    } else {
        put_llama(&out, config);
    }
    if (config->softcap != 0) put_real(&out, "llmc_logit_softcap", config->softcap);
    put_flag(&out, "tie_word_embeddings", !config->untied_head);
    llmc_special_tokens tokens = model->tokens ? *model->tokens : (llmc_special_tokens){.bos = -1};
    put_tokens(&out, "bos_token_id", &tokens.bos, 1, config->vocabulary);
    put_tokens(&out, "eos_token_id", tokens.eos, tokens.eos_count, config->vocabulary);
    if (tokens.has_pad) put_tokens(&out, "pad_token_id", &tokens.pad, 1, config->vocabulary);
    static const char *const dtypes[] = {"float32", "bfloat16", "float16"};
    put_string(&out, "dtype", dtypes[model->dtype]);
    put_string(&out, "torch_dtype", dtypes[model->dtype]);
    llmc_buffer_printf(&out, "\n}\n");
    return llmc_buffer_save(&out, path, error);
}
