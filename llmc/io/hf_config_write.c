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

static void write_member(llmc_buffer *out, const char *key, double value) {
    llmc_buffer_printf(out, ", \"%s\": ", key);
    llmc_json_write_float(out, value);
}

// `scaled` is the config if these layers take its scaling, and otherwise NULL.
static void write_rope(llmc_buffer *out, double theta, const llmc_config *scaled) {
    llmc_buffer_printf(out, "{\"rope_type\": \"%s\"",
                       scaled ? llmc_hf_rope_types[scaled->rope_scaling] : "default");
    write_member(out, "rope_theta", theta);
    if (scaled) write_member(out, "factor", scaled->rope_factor);
    if (scaled && scaled->rope_scaling != LLMC_ROPE_LINEAR) {
        bool yarn = scaled->rope_scaling == LLMC_ROPE_YARN;
        write_member(out, yarn ? "beta_slow" : "low_freq_factor",
                     scaled->rope_low_frequency_factor);
        write_member(out, yarn ? "beta_fast" : "high_freq_factor",
                     scaled->rope_high_frequency_factor);
        if (yarn) write_member(out, "attention_factor", scaled->rope_attention_factor);
        llmc_buffer_printf(out, ", \"original_max_position_embeddings\": %" PRId64,
                           scaled->rope_original_length);
    }
    llmc_buffer_printf(out, "}");
}

static void put_rope(llmc_buffer *out, const llmc_config *config) {
    const llmc_config *scaled = config->rope_factor != 0 ? config : NULL;
    bool by_layer_type = llmc_family_of(config)->window_rope_theta > 0;
    put_real(out, "rope_theta", config->rope_theta);
    if (by_layer_type) put_real(out, "rope_local_base_freq", config->window_rope_theta);
    if (scaled) {
        put_key(out, "rope_scaling");
        write_rope(out, config->rope_theta, scaled);
    }
    put_key(out, "rope_parameters");
    if (by_layer_type) llmc_buffer_printf(out, "{\"full_attention\": ");
    write_rope(out, config->rope_theta, scaled);
    if (!by_layer_type) return;
    llmc_buffer_printf(out, ", \"sliding_attention\": ");
    write_rope(out, config->window_rope_theta, NULL);
    llmc_buffer_printf(out, "}");
}

// A list with one of two values for each layer.
static void put_pattern(llmc_buffer *out, const char *key, const char *pattern, int64_t layers,
                        const char *if_zero, const char *if_one) {
    put_key(out, key);
    for (int64_t layer = 0; layer < layers; layer++) {
        llmc_buffer_printf(out, "%s%s", layer ? ", " : "[",
                           llmc_pattern_has(pattern, layer) ? if_one : if_zero);
    }
    llmc_buffer_printf(out, "]");
}

static void put_window(llmc_buffer *out, const llmc_config *config) {
    const llmc_family_traits *family = llmc_family_of(config);
    if (llmc_hf_has_window_switch(family)) {
        if (!config->window) return;
        put_flag(out, "use_sliding_window", true);
    }
    if (config->window) put_integer(out, "sliding_window", config->window);
    if (family->hf_config.has_layer_types) { // these classes need a window, even if none is used
        put_pattern(out, "layer_types", config->window ? config->window_pattern : "0",
                    config->layers, "\"full_attention\"", "\"sliding_attention\"");
    } else if (family->hf_config.window_rule && !config->window) {
        put_key(out, "sliding_window");
        llmc_buffer_printf(out, "null");
    }
}

static void put_llama(llmc_buffer *out, const llmc_config *config) {
    const llmc_family_traits *family = llmc_family_of(config);
    put_integer(out, "max_position_embeddings", config->max_length);
    put_integer(out, "num_hidden_layers", config->layers);
    put_integer(out, "hidden_size", config->width);
    put_integer(out, "num_attention_heads", config->heads);
    put_integer(out, "num_key_value_heads", config->kv_heads);
    put_integer(out, "head_dim", config->head_size);
    put_integer(out, "intermediate_size", config->mlp_width);
    put_string(out, llmc_hf_activation_key(family),
               family->activation == LLMC_ACTIVATION_SWIGLU ? "silu" : "gelu_pytorch_tanh");
    put_real(out, "rms_norm_eps", config->norm_epsilon);
    if (family->hf_config.has_attention_bias) put_flag(out, "attention_bias", config->qkv_bias);
    if (family->hf_config.query_scalar) {
        put_integer(out, "query_pre_attn_scalar", llmc_query_scalar(config));
    }
    if (family->hf_config.no_rope_interval) {
        put_pattern(out, "no_rope_layers", config->rope_pattern, config->layers, "0", "1");
    }
    put_window(out, config);
    put_rope(out, config);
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
static const char *inexpressible_part(const llmc_config *c) {
    const llmc_family_traits *family = llmc_family_of(c);
    const llmc_hf_config *keys = &family->hf_config;
    if (!family->rope && (c->kv_heads != c->heads || c->heads * c->head_size != c->width)) {
        return "heads";
    }
    if (keys->has_attention_bias ? c->qkv_bias != c->attention_output_bias
                                 : c->qkv_bias != family->qkv_bias ||
                                       c->attention_output_bias != family->attention_output_bias) {
        return "biases";
    }
    if (c->qk_norm != family->qk_norm) return "q/k norm";
    if (!keys->query_scalar && llmc_query_scalar(c) != c->head_size) return "query_scalar";
    if (family->rope && !keys->no_rope_interval && strchr(c->rope_pattern, '0'))
        return "rope_pattern";
    if (!c->window) return NULL;
    if (!keys->window_rule) return "window";
    if (!keys->has_layer_types && strchr(c->window_pattern, '0')) return "window_pattern";
    return c->window_rope_theta > 0 && family->window_rope_theta == 0 ? "window_rope_theta" : NULL;
}

llmc_status llmc_hf_write_config(const char *path, const llmc_export *model, llmc_error *error) {
    const llmc_config *config = model->config;
    const char *architecture = llmc_family_of(config)->hf_class;
    const char *part = inexpressible_part(config);
    if (part) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: %s has no settings for this model's %s", path, architecture, part);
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
    if (config->softcap != 0) {
        put_real(&out, llmc_hf_softcap_key(llmc_family_of(config)), config->softcap);
    }
    put_flag(&out, "tie_word_embeddings", !config->untied_head);
    llmc_special_tokens tokens = model->tokens ? *model->tokens : (llmc_special_tokens){.bos = -1};
    put_tokens(&out, "bos_token_id", &tokens.bos, 1, config->vocabulary);
    put_tokens(&out, "eos_token_id", tokens.eos, tokens.eos_count, config->vocabulary);
    put_tokens(&out, "pad_token_id", &tokens.pad, tokens.has_pad, config->vocabulary);
    static const char *const dtypes[] = {"float32", "bfloat16", "float16"};
    put_string(&out, "dtype", dtypes[model->dtype]);
    put_string(&out, "torch_dtype", dtypes[model->dtype]);
    // With no version, AutoTokenizer takes a large vocabulary for Mistral's, and warns of its
    // regex.
    put_string(&out, "transformers_version", "5.0.0");
    llmc_buffer_printf(&out, "\n}\n");
    return llmc_buffer_save(&out, path, error);
}
