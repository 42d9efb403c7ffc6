// config.json, as transformers 4 and 5 write it. An absent key takes transformers' default.
#include <math.h>
#include <stdio.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/json.h"

// Keeps the first complaint, so that fields are read one after another and checked once.
typedef struct reader {
    const char *path;
    const llmc_json *root;
    llmc_status status;
    llmc_error *error;
} reader;

enum { REQUIRED = -1 };
enum { MAX_MIB = 4 };

static void complain(reader *r, llmc_status status, const llmc_json *value, const char *problem) {
    if (r->status != LLMC_OK) return;
    const char *text = llmc_json_string(value, "");
    r->status = LLMC_FAIL(r->error, status, "%s:%u: %s%s%.100s%s %s", r->path, value->line + 1,
                          value->key ? value->key : "the entry", text[0] ? " \"" : "", text,
                          text[0] ? "\"" : "", problem);
}

static void refuse(reader *r, const llmc_json *value, const char *problem) {
    complain(r, LLMC_ERROR_UNSUPPORTED, value, problem);
}

static const llmc_json *field(reader *r, const llmc_json *object, const char *key, bool required) {
    const llmc_json *value = llmc_json_get(object, key);
    if (!value && required && r->status == LLMC_OK) {
        r->status = LLMC_FAIL(r->error, LLMC_ERROR_DATA, "%s: has no \"%s\"", r->path, key);
    }
    return value;
}

static double positive(reader *r, const llmc_json *object, const char *key, double fallback) {
    const llmc_json *value = field(r, object, key, fallback == REQUIRED);
    if (!value) return fallback;
    double number = llmc_json_number(value, 0);
    if (number <= 0) complain(r, LLMC_ERROR_DATA, value, "must be a number above 0");
    return number;
}

static int64_t count(reader *r, const llmc_json *object, const char *key, int64_t fallback) {
    const llmc_json *value = field(r, object, key, fallback == REQUIRED);
    if (!value) return fallback;
    double number = llmc_json_number(value, 0);
    if (number >= 1 && number <= INT32_MAX && number == floor(number)) return (int64_t)number;
    complain(r, LLMC_ERROR_DATA, value, "must be a whole number from 1 to 2147483647");
    return 0;
}

// As `count`, for a key whose null transformers does not accept.
static int64_t size(reader *r, const char *key, int64_t fallback) {
    return count(r, r->root, key, llmc_json_find(r->root, key) ? REQUIRED : fallback);
}

static bool flag(reader *r, const char *key, bool fallback) {
    const llmc_json *value = llmc_json_get(r->root, key);
    if (value && value->type != LLMC_JSON_BOOL) {
        complain(r, LLMC_ERROR_DATA, value, "must be true or false");
    }
    return llmc_json_bool(value, fallback);
}

static void require_flag(reader *r, const char *key, bool wanted) {
    if (flag(r, key, wanted) == wanted) return;
    refuse(r, llmc_json_get(r->root, key),
           wanted ? "is false, which llmc does not compute"
                  : "is true, which llmc does not compute");
}

static void read_family(reader *r, llmc_config *config) {
    const llmc_json *type = field(r, r->root, "model_type", true);
    if (!type) return;
    for (int family = 0; family <= LLMC_FAMILY_QWEN3; family++) {
        config->family = (llmc_family)family;
        if (llmc_json_equals(type, llmc_family_name(config->family))) return;
    }
    refuse(r, type, "is not supported: llmc reads gpt2, llama, qwen2 and qwen3");
}

static void check_architecture(reader *r, llmc_family family) {
    const llmc_json *name = llmc_json_first(llmc_json_get(r->root, "architectures"));
    bool is_early_llama = family == LLMC_FAMILY_LLAMA && llmc_json_equals(name, "LLaMAForCausalLM");
    if (name && !is_early_llama && !llmc_json_equals(name, llmc_families[family].hf_class) &&
        !llmc_json_equals(name, llmc_families[family].hf_base_class)) {
        refuse(r, name, "of \"architectures\" is not this family's causal language model");
    }
    const llmc_json *value = llmc_json_get(r->root, "quantization_config");
    if (value) refuse(r, value, "is set: llmc reads unquantized weights alone");
    value = llmc_json_get(llmc_json_get(r->root, "auto_map"), "AutoModelForCausalLM");
    if (value) refuse(r, value, "in \"auto_map\" is custom code, which llmc does not run");
    value = llmc_json_get(r->root, "transformers_weights");
    if (value && !llmc_json_equals(value, "model.safetensors") &&
        !llmc_json_equals(value, "model.safetensors.index.json")) {
        refuse(r, value, "is not supported: llmc reads model.safetensors, or its index");
    }
    require_flag(r, "is_causal", true);
    require_flag(r, "add_cross_attention", false);
}

static void read_gpt2(reader *r, llmc_config *config) {
    const llmc_json *root = r->root;
    config->vocabulary = count(r, root, "vocab_size", 50257);
    // transformers takes the other families' keys as aliases.
    config->max_length =
        count(r, root, "max_position_embeddings", count(r, root, "n_positions", 1024));
    config->width = count(r, root, "hidden_size", count(r, root, "n_embd", 768));
    config->layers = count(r, root, "num_hidden_layers", count(r, root, "n_layer", 12));
    config->heads = count(r, root, "num_attention_heads", count(r, root, "n_head", 12));
    config->mlp_width = count(r, root, "n_inner", 0);
    config->norm_epsilon = positive(r, root, "layer_norm_epsilon", 1e-5);
    config->untied_head = !flag(r, "tie_word_embeddings", true);

    const llmc_json *activation = llmc_json_get(root, "activation_function");
    if (activation && !llmc_json_equals(activation, "gelu_new") &&
        !llmc_json_equals(activation, "gelu_fast") &&
        !llmc_json_equals(activation, "gelu_pytorch_tanh")) {
        refuse(r, activation, "is not supported: llmc computes gelu_new, the tanh form");
    }
    require_flag(r, "scale_attn_weights", true);
    require_flag(r, "scale_attn_by_inverse_layer_idx", false);
    const llmc_json *pruned = llmc_json_get(root, "pruned_heads");
    if (llmc_json_first(pruned)) refuse(r, pruned, "is not supported");
}

static void check_full_rotation(reader *r, const llmc_json *object) {
    const llmc_json *share = llmc_json_get(object, "partial_rotary_factor");
    if (share && llmc_json_number(share, 0) != 1) refuse(r, share, "is supported only at 1");
}

static void read_rope(reader *r, llmc_config *config) {
    const llmc_json *rope = llmc_json_get(r->root, "rope_scaling");
    if (!rope || (llmc_json_is_container(rope) && rope->length == 0)) {
        rope = llmc_json_get(r->root, "rope_parameters");
    }
    if (rope && rope->type != LLMC_JSON_OBJECT) {
        complain(r, LLMC_ERROR_DATA, rope, "must be an object");
    }
    for (const llmc_json *item = llmc_json_first(rope); item; item = llmc_json_next(item)) {
        if (item->type == LLMC_JSON_OBJECT) refuse(r, rope, "by layer type is not supported");
    }
    check_full_rotation(r, r->root);
    check_full_rotation(r, rope);
    config->rope_theta = positive(r, rope, "rope_theta", positive(r, r->root, "rope_theta", 1e4));

    const llmc_json *kind = llmc_json_get(rope, "rope_type");
    if (!kind) kind = llmc_json_get(rope, "type");
    if (!kind || llmc_json_equals(kind, "default")) return;
    if (!llmc_json_equals(kind, "llama3")) {
        refuse(r, kind, "is not supported: llmc computes the RoPE kinds default and llama3");
    }
    config->rope_factor = positive(r, rope, "factor", REQUIRED);
    config->rope_low_frequency_factor = positive(r, rope, "low_freq_factor", REQUIRED);
    config->rope_high_frequency_factor = positive(r, rope, "high_freq_factor", REQUIRED);
    static const char original[] = "original_max_position_embeddings";
    config->rope_original_length =
        count(r, r->root, original, count(r, rope, original, config->max_length));
}

static void check_full_attention(reader *r, const llmc_config *config) {
    const llmc_json *types = llmc_json_get(r->root, "layer_types");
    for (const llmc_json *type = llmc_json_first(types); type; type = llmc_json_next(type)) {
        if (!llmc_json_equals(type, "full_attention")) {
            refuse(r, type, "of \"layer_types\" is not supported");
        }
    }
    // Without layer_types, the layers from max_window_layers on slide.
    int64_t first_sliding = llmc_json_integer(llmc_json_get(r->root, "max_window_layers"), 28);
    if (!types && first_sliding < config->layers) require_flag(r, "use_sliding_window", false);
}

static void read_llama(reader *r, llmc_config *config) {
    const llmc_json *root = r->root;
    bool is_qwen = config->family != LLMC_FAMILY_LLAMA;
    config->vocabulary = size(r, "vocab_size", is_qwen ? 151936 : 32000);
    config->max_length = count(r, root, "max_position_embeddings", is_qwen ? 32768 : 2048);
    config->width = size(r, "hidden_size", 4096);
    config->layers = size(r, "num_hidden_layers", 32);
    config->heads = size(r, "num_attention_heads", 32);
    bool takes_32 = is_qwen && !llmc_json_find(root, "num_key_value_heads"); // null means heads
    config->kv_heads = count(r, root, "num_key_value_heads", takes_32 ? 32 : 0);
    config->head_size = count(r, root, "head_dim", config->family == LLMC_FAMILY_QWEN3 ? 128 : 0);
    config->mlp_width = size(r, "intermediate_size", is_qwen ? 22016 : 11008);
    config->norm_epsilon = positive(r, root, "rms_norm_eps", 1e-6);
    config->untied_head = !flag(r, "tie_word_embeddings", false);
    if (config->family != LLMC_FAMILY_QWEN2) {
        config->qkv_bias = config->attention_output_bias = flag(r, "attention_bias", false);
    }

    const llmc_json *activation = llmc_json_get(root, "hidden_act");
    if (activation && !llmc_json_equals(activation, "silu") &&
        !llmc_json_equals(activation, "swish")) {
        refuse(r, activation, "is not supported: llmc computes silu");
    }
    require_flag(r, "mlp_bias", false);
    check_full_attention(r, config);
    read_rope(r, config);
}

static void note_dropout(llmc_model_source *source, const llmc_json *root) {
    static const char *const gpt2_keys[] = {"attn_pdrop", "resid_pdrop", "embd_pdrop"};
    bool is_gpt2 = source->config.family == LLMC_FAMILY_GPT2;
    for (size_t i = 0; i < (is_gpt2 ? LLMC_COUNT(gpt2_keys) : 1); i++) {
        const char *key = is_gpt2 ? gpt2_keys[i] : "attention_dropout";
        double rate = llmc_json_number(llmc_json_get(root, key), is_gpt2 ? 0.1 : 0);
        if (rate == 0) continue;
        snprintf(source->notice, sizeof source->notice,
                 "the model's config asks for dropout (%s %g), which llmc does not apply", key,
                 rate);
        return;
    }
}

// -1 for null, and for an id outside the vocabulary.
static int32_t token_id(const llmc_config *config, const llmc_json *value, int64_t if_absent) {
    int64_t id = value ? llmc_json_integer(value, -1) : if_absent;
    return id >= 0 && id < config->vocabulary ? (int32_t)id : -1;
}

// eos_token_id is one id or a list.
static void read_end_tokens(llmc_special_tokens *tokens, const llmc_config *config,
                            const llmc_json *root, int64_t if_absent) {
    const llmc_json *ends = llmc_json_find(root, "eos_token_id");
    llmc_add_end_token(tokens, token_id(config, ends, if_absent));
    for (const llmc_json *end = llmc_json_first(ends); end; end = llmc_json_next(end)) {
        llmc_add_end_token(tokens, token_id(config, end, -1));
    }
}

static llmc_special_tokens read_tokens(const llmc_config *config, const llmc_json *root) {
    int64_t default_bos = -1, default_eos = -1;
    if (config->family == LLMC_FAMILY_GPT2) {
        default_bos = default_eos = 50256;
    } else if (config->family == LLMC_FAMILY_LLAMA) {
        default_bos = 1;
        default_eos = 2;
    }
    llmc_special_tokens tokens = {
        .bos = token_id(config, llmc_json_find(root, "bos_token_id"), default_bos),
        .pad = token_id(config, llmc_json_find(root, "pad_token_id"), -1)};
    tokens.has_pad = tokens.pad >= 0;
    read_end_tokens(&tokens, config, root, default_eos);
    return tokens;
}

static llmc_status read_config(llmc_model_source *source, reader *r) {
    llmc_config *config = &source->config;
    *config = (llmc_config){.size = sizeof *config};
    read_family(r, config);
    check_architecture(r, config->family);
    if (config->family == LLMC_FAMILY_GPT2) {
        read_gpt2(r, config);
    } else {
        read_llama(r, config);
    }
    config->softcap = positive(r, r->root, "llmc_logit_softcap", 0);
    LLMC_TRY(r->status);
    llmc_error cause;
    if (llmc_config_complete(config, &cause) != LLMC_OK) {
        return LLMC_FAIL(r->error, LLMC_ERROR_DATA, "%s: %s", r->path, cause.message);
    }
    note_dropout(source, r->root);
    source->tokens = read_tokens(config, r->root);
    return LLMC_OK;
}

llmc_status llmc_hf_read_config(llmc_model_source *source, const char *path, llmc_error *error) {
    llmc_json_document document = {0};
    llmc_status status = llmc_json_load(&document, path, MAX_MIB * LLMC_MIB, error);
    if (status == LLMC_OK) {
        status = read_config(source, &(reader){path, document.root, LLMC_OK, error});
    }
    llmc_json_free(&document);
    return status;
}

llmc_status llmc_hf_read_generation_config(llmc_model_source *source, const char *path,
                                           llmc_error *error) {
    llmc_json_document document = {0};
    llmc_status status = llmc_json_load(&document, path, MAX_MIB * LLMC_MIB, error);
    if (status == LLMC_OK) {
        read_end_tokens(&source->generation_tokens, &source->config, document.root, -1);
    }
    llmc_json_free(&document);
    return status;
}
