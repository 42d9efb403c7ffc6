// What a --model argument resolves to, and which configs are refused.
#include "dev/tests/scratch.h"
#include "llmc/api/bundle.h"
#include "llmc/base/common.h"
#include "llmc/io/model_source.h"

static llmc_error error;
static llmc_model_source source;

static bool named_shapes_have_the_published_sizes(void) {
    static const struct {
        const char *name;
        int64_t parameters;
    } cases[] = {{"d12", 124439808},          {"gpt2:d48", 1557611200},
                 {"gpt3:c768", 125226240},    {"llama3.2-1b", 1235814400},
                 {"llama3.1-8b", 8030261248}, {"Qwen2.5-0.5B", 494032768},
                 {"smollm2-135m", 134515008}, {"gemma3-1b", 999885952}};
    CHECK(put_text("d12/main.log", "")); // a run folder of the same name
    for (size_t i = 0; i < LLMC_COUNT(cases); i++) {
        CHECK_OK(llmc_source_open(&source, cases[i].name, &error));
        CHECK(!source.has_weights && llmc_parameter_count(&source.config) == cases[i].parameters);
    }
    return true;
}

static bool unknown_names_say_what_to_do(void) {
    CHECK(setenv("HF_HUB_CACHE", "cache", 1) == 0);
    CHECK_FAILS(llmc_source_open(&source, "d13", &error), LLMC_ERROR_ARGUMENT, "d12, d24");
    CHECK_FAILS(llmc_source_open(&source, "gpt3:c1", &error), LLMC_ERROR_ARGUMENT, "llama3.2-1b");
    CHECK_FAILS(llmc_source_open(&source, "a/b", &error), LLMC_ERROR_FILE, "download_model.sh a/b");
    CHECK_FAILS(llmc_source_open(&source, "x.bin", &error), LLMC_ERROR_FILE, "x.bin: cannot open");
    CHECK_FAILS(llmc_source_open(&source, ".", &error), LLMC_ERROR_FILE, "no config.json");
    return true;
}

static bool hub_names_resolve_from_the_cache(void) {
    char checkpoint[LLMC_PATH_BYTES];
    CHECK(realpath("fixtures/../../reference/checkpoints/llama", checkpoint));
    CHECK(put_text("home/hub/models--a--b/refs/main", "c0ffee\n"));
    CHECK_OK(llmc_make_folder("home/hub/models--a--b/snapshots", &error));
    CHECK(symlink(checkpoint, "home/hub/models--a--b/snapshots/c0ffee") == 0);
    CHECK(unsetenv("HF_HUB_CACHE") == 0 && unsetenv("HUGGINGFACE_HUB_CACHE") == 0);
    CHECK(setenv("HF_HOME", "home", 1) == 0);
    CHECK_OK(llmc_source_open(&source, "a/b", &error));
    llmc_source_close(&source);
    return source.has_weights && source.dtype == LLMC_BF16 && source.config.vocabulary == 131;
}

// Later keys win. Quotes are written as apostrophes.
static llmc_status open_config(const char *type, const char *more) {
    char text[1024];
    snprintf(text, sizeof text,
             "\xef\xbb\xbf{'model_type': '%s', 'vocab_size': 99, 'hidden_size': 128, "
             "'num_hidden_layers': 2, 'num_attention_heads': 64, 'intermediate_size': 8,\n%s}",
             type, more);
    for (char *quote; (quote = strchr(text, '\''));) *quote = '"';
    if (!put_text("model/config.json", text)) return LLMC_ERROR_FILE;
    return llmc_source_open(&source, "model/config.json", &error);
}

static bool defaults_are_those_of_transformers(void) {
    const llmc_config *c = &source.config;
    CHECK_OK(open_config("llama", "'rope_scaling': null"));
    CHECK(c->kv_heads == 64 && c->head_size == 2 && c->untied_head && c->norm_epsilon == 1e-6);
    CHECK(c->rope_theta == 10000 && !c->qkv_bias && !source.notice[0]);
    CHECK(source.tokens.bos == 1 && source.tokens.eos[0] == 2 && !source.tokens.has_pad);
    CHECK_OK(open_config("llama", "'bos_token_id': null, 'eos_token_id': null"));
    CHECK(source.tokens.bos == -1 && source.tokens.eos_count == 0);
    CHECK(put_text("bare.json", "{\"model_type\": \"llama\"}"));
    CHECK_OK(llmc_source_open(&source, "bare.json", &error));
    CHECK(llmc_parameter_count(c) == 6738415616); // Llama 2 7B
    CHECK(put_text("bare.json", "{\"model_type\": \"gpt2\"}"));
    CHECK_OK(llmc_source_open(&source, "bare.json", &error));
    CHECK(source.tokens.bos == 50256 && source.tokens.eos[0] == 50256);
    CHECK_OK(open_config("qwen3", "'sliding_window': 4096"));
    CHECK(c->kv_heads == 32 && c->head_size == 128 && c->qk_norm);
    CHECK_OK(open_config("qwen2", "'num_key_value_heads': null, 'attention_bias': true"));
    CHECK(c->kv_heads == 64 && c->qkv_bias && !c->attention_output_bias);
    CHECK_OK(open_config("gpt2", "'n_inner': null, 'n_ctx': 7"));
    CHECK(c->mlp_width == 512 && c->max_length == 1024 && !c->untied_head);
    CHECK(strstr(source.notice, "dropout"));
    return true;
}

// The keys of Gemma 3 4B's file, which leaves the rest to the defaults.
static bool a_text_model_is_read_beside_its_vision_tower(void) {
    CHECK_OK(open_config("gemma3", "'eos_token_id': [1, 106], 'vision_config': {}, 'text_config': "
                                   "{'hidden_size': 2560, 'intermediate_size': 10240, "
                                   "'num_hidden_layers': 34, 'sliding_window': 1024, "
                                   "'rope_scaling': {'factor': 8.0, 'rope_type': 'linear'}}"));
    const llmc_config *c = &source.config;
    CHECK(llmc_parameter_count(c) == 3880263168 && c->rope_scaling == LLMC_ROPE_LINEAR);
    CHECK(c->window == 1024 && strcmp(c->window_pattern, "111110") == 0);
    CHECK(c->rope_theta == 1e6 && c->window_rope_theta == 1e4);
    CHECK(source.tokens.bos == 2 && source.tokens.eos[1] == 106);
    CHECK(strstr(source.notice, "vision tower"));
    return true;
}

static bool windows_are_where_transformers_puts_them(void) {
    const llmc_config *c = &source.config;
    CHECK_OK(open_config("llama", "'sliding_window': 8"));
    CHECK(c->window == 0);
    CHECK_OK(open_config("mistral", "'a': 1"));
    CHECK(c->window == 4096 && !c->window_pattern[0]);
    CHECK_OK(open_config("mistral", "'layer_types': ['full_attention', 'sliding_attention']"));
    CHECK(c->family == LLMC_FAMILY_MINISTRAL && strcmp(c->window_pattern, "01") == 0);
    CHECK_OK(open_config("qwen2", "'use_sliding_window': true"));
    CHECK(c->window == 0); // the first 28 layers have none
    CHECK_FAILS(open_config("smollm3", "'no_rope_layers': [1]"), LLMC_ERROR_DATA, "for each layer");
    return true;
}

static bool both_spellings_of_rope_are_read(void) {
    const llmc_config *c = &source.config;
    CHECK_OK(open_config("llama", "'rope_theta': 5, 'rope_parameters': {'rope_theta': 6}"));
    CHECK(c->rope_theta == 6 && c->rope_factor == 0);
    CHECK_OK(open_config("llama", "'rope_theta': 5, 'rope_parameters': {'rope_theta': 6}, "
                                  "'rope_scaling': {'type': 'llama3', 'factor': 32, "
                                  "'low_freq_factor': 1, 'high_freq_factor': 4.0, "
                                  "'original_max_position_embeddings': 8192}"));
    CHECK(c->rope_theta == 5 && c->rope_factor == 32 && c->rope_original_length == 8192);
    return true;
}

static bool end_tokens_come_from_both_configs(void) {
    CHECK(put_text("model/generation_config.json", "{\"eos_token_id\": [3, 4, 99]}"));
    CHECK_OK(open_config("llama", "'bos_token_id': 1, 'eos_token_id': 4"));
    llmc_bundle *bundle;
    CHECK_OK(llmc_bundle_open("model/config.json", NULL, &bundle, &error));
    CHECK(llmc_bundle_is_end(bundle, 3) && llmc_bundle_is_end(bundle, 4));
    CHECK(!llmc_bundle_is_end(bundle, 1) && !llmc_bundle_is_end(bundle, 99));
    llmc_bundle_close(bundle);
    return true;
}

static bool an_added_end_token_reaches_the_generation_config(void) {
    CHECK(put_text("ends/generation_config.json", "{\"top_p\": 1.0, \"eos_token_id\": 3}"));
    static llmc_bundle bundle;
    CHECK_OK(llmc_companions_read(&bundle.companions, "ends", &error));
    CHECK_OK(llmc_bundle_add_end_token(&bundle, 8, &error));
    CHECK(llmc_bundle_is_end(&bundle, 8));
    CHECK_OK(llmc_companions_write(&bundle.companions, "ends", &error));
    llmc_companions_free(&bundle.companions);
    char *text;
    size_t size;
    CHECK_OK(llmc_read_file("ends/generation_config.json", 100, &text, &size, &error));
    bool same = strcmp(text, "{\n  \"eos_token_id\": [3, 8],\n  \"top_p\": 1.0\n}\n") == 0;
    free(text);
    return same;
}

static bool other_computations_are_refused_by_name(void) {
    static const char *const cases[][3] = {
        {"gemma2", "'a': 1", "config.json:1: model_type \"gemma2\""},
        {"llama", "'architectures': ['LlamaForSequenceClassification']", "SequenceClassification"},
        {"llama", "'rope_scaling': {'rope_type': 'longrope'}",
         "config.json:2: rope_type \"longrope\""},
        {"llama", "'rope_scaling': {'type': 'dynamic'}", "\"dynamic\""},
        {"llama", "'rope_scaling': {'type': 'yarn', 'factor': 2, 'truncate': false}", "truncate"},
        {"llama", "'rope_scaling': {'type': 'yarn', 'factor': 2, 'mscale_all_dim': 1}",
         "mscale_all_dim"},
        {"llama", "'rope_parameters': {'full_attention': {}}", "by layer type"},
        {"llama", "'rope_parameters': {'partial_rotary_factor': 0.5}", "partial_rotary_factor"},
        {"llama", "'quantization_config': {}", "quantization_config"},
        {"llama", "'auto_map': {'AutoModelForCausalLM': 'a.B'}", "custom code"},
        {"llama", "'transformers_weights': 'ema.safetensors'", "ema.safetensors"},
        {"llama", "'mlp_bias': true", "mlp_bias"},
        {"llama", "'hidden_act': 'gelu'", "hidden_act"},
        {"llama", "'layer_types': ['full_attention', 'sliding_attention']", "sliding_attention"},
        {"qwen3", "'layer_types': ['full_attention', 'sliding_attention']", "use_sliding_window"},
        {"qwen3", "'layer_types': ['full_attention', 'chunked_attention']", "chunked_attention"},
        {"gemma3_text", "'attn_logit_softcapping': 50.0", "attn_logit_softcapping"},
        {"gemma3_text", "'use_bidirectional_attention': true", "use_bidirectional_attention"},
        {"gemma3_text", "'hidden_activation': 'gelu'", "hidden_activation"},
        {"gemma3_text", "'rope_parameters': {'rope_theta': 5}", "must be by layer type"},
        {"gemma3_text", "'rope_parameters': {'sliding_attention': {'rope_type': 'linear'}}",
         "sliding_attention"},
        {"gemma3_text", "'num_hidden_layers': 600, 'sliding_window_pattern': 300",
         "shorter pattern"},
        {"gemma3", "'text_config': {'model_type': 'llama'}", "text_config"},
        {"gemma3", "'text_config': {'final_logit_softcapping': 30}", "final_logit_softcapping"},
        {"gpt2", "'activation_function': 'gelu'", "activation_function"},
        {"gpt2", "'scale_attn_weights': false", "scale_attn_weights"},
        {"gpt2", "'scale_attn_by_inverse_layer_idx': true", "inverse_layer_idx"},
        {"gpt2", "'add_cross_attention': true", "add_cross_attention"},
    };
    for (size_t i = 0; i < LLMC_COUNT(cases); i++) {
        CHECK_FAILS(open_config(cases[i][0], cases[i][1]), LLMC_ERROR_UNSUPPORTED, cases[i][2]);
    }
    return true;
}

static bool senseless_configs_are_refused(void) {
    static const char *const cases[][2] = {
        {"'hidden_size': '128'", "hidden_size \"128\" must be a whole number"},
        {"'hidden_size': 1e30", "hidden_size must be"},
        {"'head_dim': 0", "head_dim must be"},
        {"'vocab_size': null", "has no \"vocab_size\""},
        {"'rms_norm_eps': -1", "rms_norm_eps must be"},
        {"'rope_theta': Infinity", "rope_theta must be"},
        {"'tie_word_embeddings': 1", "must be true or false"},
        {"'num_key_value_heads': 5", "config.json: the model's 64 heads"},
        {"'num_hidden_layers': 2000000000", "number of layers"},
        {"'rope_scaling': {'rope_type': 'llama3'}", "has no \"factor\""},
    };
    for (size_t i = 0; i < LLMC_COUNT(cases); i++) {
        CHECK_FAILS(open_config("llama", cases[i][0]), LLMC_ERROR_DATA, cases[i][1]);
    }
    return true;
}

static int tests(void) {
    int failed = RUN(named_shapes_have_the_published_sizes) + RUN(unknown_names_say_what_to_do);
    return failed + RUN(hub_names_resolve_from_the_cache) +
           RUN(defaults_are_those_of_transformers) + RUN(both_spellings_of_rope_are_read) +
           RUN(end_tokens_come_from_both_configs) + RUN(other_computations_are_refused_by_name) +
           RUN(an_added_end_token_reaches_the_generation_config) +
           RUN(a_text_model_is_read_beside_its_vision_tower) +
           RUN(windows_are_where_transformers_puts_them) + RUN(senseless_configs_are_refused);
}

int main(void) { return run_in_scratch_folder(tests); }
