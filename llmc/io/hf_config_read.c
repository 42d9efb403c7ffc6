// config.json, as transformers 4 and 5 write it. An absent key takes transformers' default.
#include <math.h>
#include <stdio.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/json.h"

// ---- Reading values

// Keeps the first complaint, so that fields are read one after another and checked once.
typedef struct reader {
    const char *path;
    const llmc_json *root; // the language model's settings
    llmc_status status;
    llmc_error *error;
} reader;

enum { REQUIRED = -1 };
enum { MAX_MIB = 4 };

const char *const llmc_hf_rope_types[] = {"llama3", "linear", "yarn"};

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

// As `count`, for a key whose null is not its default, and gives 0.
static int64_t size_or_null(reader *r, const char *key, int64_t fallback) {
    return count(r, r->root, key, llmc_json_find(r->root, key) ? 0 : fallback);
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

// Settings in two objects of which the first wins. Either may be NULL.
typedef struct settings {
    const llmc_json *first, *second;
} settings;

static const llmc_json *holder_of(settings both, const char *key) {
    return llmc_json_get(both.first, key) ? both.first : both.second;
}

// ---- The family

static void refuse_family(reader *r, const llmc_json *type) {
    llmc_buffer problem = {0};
    llmc_buffer_printf(&problem, "is not supported: llmc reads");
    for (int i = 0; i < LLMC_FAMILIES; i++) {
        const llmc_family_traits *family = &llmc_families[i];
        llmc_buffer_printf(&problem, "%s %s", i ? "," : "", family->name);
        if (family->vision_name) llmc_buffer_printf(&problem, ", %s", family->vision_name);
    }
    refuse(r, type, problem.failed ? "is not supported" : problem.bytes);
    llmc_buffer_free(&problem);
}

static void read_family(reader *r, llmc_config *config, bool *has_vision_tower) {
    const llmc_json *type = field(r, r->root, "model_type", true);
    if (!type) return;
    for (int i = 0; i < LLMC_FAMILIES; i++) {
        const llmc_family_traits *family = &llmc_families[i];
        config->family = (llmc_family)i;
        *has_vision_tower = family->vision_name && llmc_json_equals(type, family->vision_name);
        if (*has_vision_tower || llmc_json_equals(type, family->name)) return;
    }
    refuse_family(r, type);
}

static void check_architecture(reader *r, const llmc_config *config, bool has_vision_tower) {
    const llmc_family_traits *family = llmc_family_of(config);
    const llmc_json *name = llmc_json_first(llmc_json_get(r->root, "architectures"));
    bool is_known =
        llmc_json_equals(name, has_vision_tower ? family->vision_class : family->hf_class) ||
        llmc_json_equals(name,
                         has_vision_tower ? family->vision_base_class : family->hf_base_class) ||
        (config->family == LLMC_FAMILY_LLAMA && llmc_json_equals(name, "LLaMAForCausalLM"));
    if (name && !is_known) {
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
}

// Moves the reader to the settings of the language model beside a vision tower.
static void enter_text_config(reader *r, const llmc_family_traits *family) {
    const llmc_json *text = field(r, r->root, "text_config", true);
    if (!text) return;
    if (text->type != LLMC_JSON_OBJECT) complain(r, LLMC_ERROR_DATA, text, "must be an object");
    const llmc_json *value = llmc_json_get(text, "model_type");
    if (value && !llmc_json_equals(value, family->name)) {
        refuse(r, value, "of \"text_config\" is not this family's");
    }
    value = llmc_json_get(text, llmc_hf_softcap_key(family));
    if (value) refuse(r, value, "is set, but transformers ignores it beside a vision tower");
    r->root = text;
}

static void check_activation(reader *r, const char *key, llmc_activation activation) {
    const llmc_json *name = llmc_json_get(r->root, key);
    if (!name) return;
    if (activation == LLMC_ACTIVATION_SWIGLU) {
        if (llmc_json_equals(name, "silu") || llmc_json_equals(name, "swish")) return;
        refuse(r, name, "is not supported: llmc computes silu");
    } else if (!llmc_json_equals(name, "gelu_new") && !llmc_json_equals(name, "gelu_fast") &&
               !llmc_json_equals(name, "gelu_pytorch_tanh")) {
        refuse(r, name, "is not supported: llmc computes gelu_new, the tanh form");
    }
}

// ---- GPT-2

static void read_gpt2(reader *r, llmc_config *config) {
    const llmc_json *root = r->root;
    const llmc_hf_config *usual = &llmc_family_of(config)->hf_config;
    config->vocabulary = count(r, root, "vocab_size", usual->vocabulary);
    // transformers takes the other families' keys as aliases.
    config->max_length =
        count(r, root, "max_position_embeddings", count(r, root, "n_positions", usual->max_length));
    config->width = count(r, root, "hidden_size", count(r, root, "n_embd", usual->width));
    config->layers = count(r, root, "num_hidden_layers", count(r, root, "n_layer", usual->layers));
    config->heads = count(r, root, "num_attention_heads", count(r, root, "n_head", usual->heads));
    config->mlp_width = count(r, root, "n_inner", 0);
    config->norm_epsilon = positive(r, root, "layer_norm_epsilon", 1e-5);

    check_activation(r, "activation_function", LLMC_ACTIVATION_GELU);
    require_flag(r, "scale_attn_weights", true);
    require_flag(r, "scale_attn_by_inverse_layer_idx", false);
    const llmc_json *pruned = llmc_json_get(root, "pruned_heads");
    if (llmc_json_first(pruned)) refuse(r, pruned, "is not supported");
}

// ---- RoPE

static const llmc_json *rope_value(settings rope, const char *key) {
    return llmc_json_get(holder_of(rope, key), key);
}

static double rope_number(reader *r, settings rope, const char *key, double fallback) {
    return positive(r, holder_of(rope, key), key, fallback);
}

// NULL if there is no scaling.
static const llmc_json *scaling_of(settings rope) {
    const llmc_json *kind = rope_value(rope, "rope_type");
    if (!kind) kind = rope_value(rope, "type");
    return llmc_json_equals(kind, "default") ? NULL : kind;
}

static void check_full_rotation(reader *r, const llmc_json *object) {
    const llmc_json *share = llmc_json_get(object, "partial_rotary_factor");
    if (share && llmc_json_number(share, 0) != 1) refuse(r, share, "is supported only at 1");
}

// An object of RoPE's settings, or NULL if it is absent or empty.
static const llmc_json *rope_object(reader *r, const llmc_json *parent, const char *key,
                                    bool by_layer_type) {
    const llmc_json *object = llmc_json_get(parent, key);
    if (!object || (llmc_json_is_container(object) && object->length == 0)) return NULL;
    if (object->type != LLMC_JSON_OBJECT) complain(r, LLMC_ERROR_DATA, object, "must be an object");
    for (const llmc_json *item = llmc_json_first(object); item; item = llmc_json_next(item)) {
        if (item->type == LLMC_JSON_NULL || (item->type == LLMC_JSON_OBJECT) == by_layer_type) {
            continue;
        }
        refuse(r, object,
               by_layer_type ? "must be by layer type in this family"
                             : "by layer type is not supported");
    }
    check_full_rotation(r, object);
    return object;
}

static void read_yarn(reader *r, settings rope, llmc_config *config) {
    config->rope_low_frequency_factor = rope_number(r, rope, "beta_slow", 0);
    config->rope_high_frequency_factor = rope_number(r, rope, "beta_fast", 0);
    config->rope_attention_factor = rope_number(r, rope, "attention_factor", 0);
    const llmc_json *value = rope_value(rope, "mscale_all_dim");
    if (llmc_json_number(value, 0) != 0) refuse(r, value, "is not supported");
    value = llmc_json_find(holder_of(rope, "truncate"), "truncate");
    if (value && !llmc_json_bool(value, false)) refuse(r, value, "is supported only if true");
}

static void read_rope_scaling(reader *r, settings rope, llmc_config *config) {
    const llmc_json *kind = scaling_of(rope);
    if (!kind) return;
    for (size_t i = 0; i < LLMC_COUNT(llmc_hf_rope_types); i++) {
        if (llmc_json_equals(kind, llmc_hf_rope_types[i]))
            config->rope_scaling = (llmc_rope_scaling)i;
    }
    if (!llmc_json_equals(kind, llmc_hf_rope_types[config->rope_scaling])) {
        refuse(r, kind,
               "is not supported: llmc computes the RoPE kinds default, linear, llama3 and yarn");
    }
    config->rope_factor = rope_number(r, rope, "factor", REQUIRED);
    if (config->rope_scaling == LLMC_ROPE_LINEAR) return;
    static const char original[] = "original_max_position_embeddings";
    config->rope_original_length = count(
        r, r->root, original, count(r, holder_of(rope, original), original, config->max_length));
    if (config->rope_scaling == LLMC_ROPE_YARN) {
        read_yarn(r, rope, config);
    } else {
        config->rope_low_frequency_factor = rope_number(r, rope, "low_freq_factor", REQUIRED);
        config->rope_high_frequency_factor = rope_number(r, rope, "high_freq_factor", REQUIRED);
    }
}

// transformers 4 has rope_theta and rope_scaling, and 5 has rope_parameters. Where layers with the
// window have their own theta, rope_scaling adds to the others' parameters; elsewhere it replaces
// them.
static void read_rope(reader *r, llmc_config *config) {
    const llmc_family_traits *family = llmc_family_of(config);
    check_full_rotation(r, r->root);
    settings rope = {rope_object(r, r->root, "rope_scaling", false), NULL};
    if (family->window_rope_theta > 0) {
        const llmc_json *by_type = rope_object(r, r->root, "rope_parameters", true);
        rope.second = rope_object(r, by_type, "full_attention", false);
        settings local = {rope_object(r, by_type, "sliding_attention", false), NULL};
        const llmc_json *kind = scaling_of(local);
        if (kind) refuse(r, kind, "of \"sliding_attention\" is not supported");
        config->window_rope_theta =
            rope_number(r, local, "rope_theta", positive(r, r->root, "rope_local_base_freq", 0));
    } else if (!rope.first) {
        rope.second = rope_object(r, r->root, "rope_parameters", false);
    }
    double theta = positive(r, r->root, "rope_theta", family->hf_config.rope_theta);
    config->rope_theta = rope_number(r, rope, "rope_theta", theta);
    read_rope_scaling(r, rope, config);
}

// ---- What differs from layer to layer

// `marks` has a digit for each layer. The pattern is their shortest period.
static void set_pattern(reader *r, char *pattern, const char *marks) {
    size_t layers = strlen(marks), period = 1;
    while (period < layers && memcmp(marks, marks + period, layers - period) != 0) period++;
    if (period <= LLMC_MAX_PATTERN) {
        memcpy(pattern, marks, period);
    } else {
        refuse(r, llmc_json_get(r->root, "num_hidden_layers"),
               "is above 255, so the layers' windows and RoPE must repeat in a shorter pattern");
    }
}

// The first entry of a list that has one for each layer. NULL if there is no such list.
static const llmc_json *layer_list(reader *r, const char *key, int64_t layers) {
    const llmc_json *list = llmc_json_get(r->root, key);
    if (llmc_json_is(list, LLMC_JSON_ARRAY) && list->length >= layers) return llmc_json_first(list);
    if (list) complain(r, LLMC_ERROR_DATA, list, "must be a list with an entry for each layer");
    return NULL;
}

// Despite its name, no_rope_layers holds 1 for a layer that has RoPE.
static void read_rope_pattern(reader *r, llmc_config *config, int64_t usual_interval) {
    const llmc_json *entry = layer_list(r, "no_rope_layers", config->layers);
    int64_t interval = count(r, r->root, "no_rope_layer_interval", usual_interval);
    if (r->status != LLMC_OK) return;
    char marks[LLMC_MAX_LAYERS + 1] = "";
    for (int64_t layer = 0; layer < config->layers; layer++, entry = llmc_json_next(entry)) {
        int64_t has_rope = entry ? llmc_json_integer(entry, -1) : (layer + 1) % interval != 0;
        if (has_rope < 0) {
            complain(r, LLMC_ERROR_DATA, entry, "of \"no_rope_layers\" must be 0 or 1");
        }
        marks[layer] = has_rope ? '1' : '0';
    }
    set_pattern(r, config->rope_pattern, marks);
}

static bool slides_by_rule(reader *r, const llmc_config *config, int64_t layer) {
    switch (llmc_family_of(config)->hf_config.window_rule) {
    case LLMC_WINDOW_BETWEEN_GLOBAL:
        return (layer + 1) % llmc_max(count(r, r->root, "sliding_window_pattern", 6), 1) != 0;
    case LLMC_WINDOW_IN_LATER_LAYERS:
        return layer >= llmc_json_integer(llmc_json_get(r->root, "max_window_layers"), 28);
    case LLMC_WINDOW_WITHOUT_ROPE: return !llmc_has_rope(config, layer);
    default: return true;
    }
}

static void read_window(reader *r, llmc_config *config) {
    const llmc_family_traits *family = llmc_family_of(config);
    bool is_on = llmc_hf_has_window_switch(family) ? flag(r, "use_sliding_window", false)
                                                   : family->hf_config.window_rule;
    if (is_on) config->window = size_or_null(r, "sliding_window", family->hf_config.window);

    const llmc_json *types = llmc_json_get(r->root, "layer_types");
    for (const llmc_json *type = llmc_json_first(types); type; type = llmc_json_next(type)) {
        if (llmc_json_equals(type, "full_attention")) continue;
        if (!llmc_json_equals(type, "sliding_attention") || !family->hf_config.has_layer_types) {
            refuse(r, type, "of \"layer_types\" is not supported");
        } else if (!config->window) {
            refuse(r, type,
                   "of \"layer_types\" has no window: see sliding_window and use_sliding_window");
        }
    }
    if (!config->window || !family->hf_config.has_layer_types) return;
    char marks[LLMC_MAX_LAYERS + 1] = "";
    const llmc_json *type = layer_list(r, "layer_types", config->layers);
    for (int64_t layer = 0; layer < config->layers; layer++, type = llmc_json_next(type)) {
        bool slides =
            type ? llmc_json_equals(type, "sliding_attention") : slides_by_rule(r, config, layer);
        marks[layer] = slides ? '1' : '0';
    }
    set_pattern(r, config->window_pattern, marks);
    if (!strchr(marks, '1')) config->window = 0;
}

// ---- Llama and its relatives

static void read_llama(reader *r, llmc_config *config) {
    // transformers makes the same change.
    if (config->family == LLMC_FAMILY_MISTRAL && llmc_json_get(r->root, "layer_types")) {
        config->family = LLMC_FAMILY_MINISTRAL;
    }
    const llmc_family_traits *family = llmc_family_of(config);
    const llmc_hf_config *usual = &family->hf_config;
    config->vocabulary = size(r, "vocab_size", usual->vocabulary);
    config->max_length = count(r, r->root, "max_position_embeddings", usual->max_length);
    config->width = size(r, "hidden_size", usual->width);
    config->layers = size(r, "num_hidden_layers", usual->layers);
    config->heads = size(r, "num_attention_heads", usual->heads);
    config->kv_heads = size_or_null(r, "num_key_value_heads", usual->kv_heads);
    config->head_size = count(r, r->root, "head_dim", usual->head_size);
    config->mlp_width = size(r, "intermediate_size", usual->mlp_width);
    config->norm_epsilon = positive(r, r->root, "rms_norm_eps", 1e-6);
    if (usual->has_attention_bias) {
        config->qkv_bias = config->attention_output_bias = flag(r, "attention_bias", false);
    }
    if (usual->query_scalar) {
        config->query_scalar = size(r, "query_pre_attn_scalar", usual->query_scalar);
    }

    check_activation(r, llmc_hf_activation_key(family), family->activation);
    require_flag(r, "mlp_bias", false);
    require_flag(r, "use_bidirectional_attention", false);
    const llmc_json *cap = llmc_json_get(r->root, "attn_logit_softcapping");
    if (cap) refuse(r, cap, "is set, and llmc does not cap attention's scores");
    read_rope(r, config);
    if (config->layers > LLMC_MAX_LAYERS) return; // llmc_config_complete will refuse it
    if (usual->no_rope_interval) read_rope_pattern(r, config, usual->no_rope_interval);
    read_window(r, config);
}

// ---- The whole file

static void note_dropout(llmc_model_source *source, const llmc_json *root) {
    static const char *const gpt2_keys[] = {"attn_pdrop", "resid_pdrop", "embd_pdrop"};
    bool is_gpt2 = source->config.family == LLMC_FAMILY_GPT2;
    for (size_t i = 0; i < (is_gpt2 ? LLMC_COUNT(gpt2_keys) : 1); i++) {
        const char *key = is_gpt2 ? gpt2_keys[i] : "attention_dropout";
        double rate = llmc_json_number(llmc_json_get(root, key), is_gpt2 ? 0.1 : 0);
        if (rate == 0) continue;
        size_t used = strlen(source->notice);
        snprintf(source->notice + used, sizeof source->notice - used,
                 "%sthe model's config asks for dropout (%s %g), which llmc does not apply",
                 used ? "; " : "", key, rate);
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

// `outer` is the whole file, whose keys come before those of a text_config.
static llmc_special_tokens read_tokens(const llmc_config *config, const llmc_json *outer,
                                       const llmc_json *text) {
    const llmc_hf_config *usual = &llmc_family_of(config)->hf_config;
    static const char bos[] = "bos_token_id", eos[] = "eos_token_id", pad[] = "pad_token_id";
    settings both = {outer, text};
    llmc_special_tokens tokens = {
        .bos = token_id(config, llmc_json_find(holder_of(both, bos), bos), usual->bos),
        .pad = token_id(config, llmc_json_find(holder_of(both, pad), pad), usual->pad)};
    tokens.has_pad = tokens.pad >= 0;
    read_end_tokens(&tokens, config, holder_of(both, eos), usual->eos);
    return tokens;
}

static llmc_status read_config(llmc_model_source *source, reader *r) {
    llmc_config *config = &source->config;
    const llmc_json *outer = r->root;
    bool *has_vision_tower = &source->base.has_vision_tower;
    *config = (llmc_config){.size = sizeof *config};
    read_family(r, config, has_vision_tower);
    check_architecture(r, config, *has_vision_tower);
    const llmc_family_traits *family = llmc_family_of(config);
    config->untied_head = !flag(r, "tie_word_embeddings", family->hf_config.tied_head);
    if (*has_vision_tower) enter_text_config(r, family);
    require_flag(r, "is_causal", true);
    require_flag(r, "add_cross_attention", false);
    if (config->family == LLMC_FAMILY_GPT2) {
        read_gpt2(r, config);
    } else {
        read_llama(r, config);
    }
    config->softcap = positive(r, r->root, llmc_hf_softcap_key(family), 0);
    LLMC_TRY(r->status);
    llmc_error cause;
    if (llmc_config_complete(config, &cause) != LLMC_OK) {
        return LLMC_FAIL(r->error, LLMC_ERROR_DATA, "%s: %s", r->path, cause.message);
    }
    if (*has_vision_tower) snprintf(source->notice, sizeof source->notice, LLMC_VISION_NOTICE);
    note_dropout(source, r->root);
    source->tokens = read_tokens(config, outer, r->root);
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
