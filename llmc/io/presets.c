#include "llmc/io/presets.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "llmc/base/common.h"

static const struct descriptor {
    const char *name;
    int max_length, layers, width, heads;
} DESCRIPTORS[] = {
    {"d6", 1024, 6, 384, 6},
    {"d12", 1024, 12, 768, 12},
    {"d24", 1024, 24, 1024, 16},
    {"d36", 1024, 36, 1280, 20},
    {"d48", 1024, 48, 1600, 25},
    {"d60", 1024, 60, 1920, 30},
    {"d72", 1024, 72, 2880, 30},
    {"d84", 1024, 84, 3456, 36},
    {"gpt3:c384", 2048, 6, 384, 6},
    {"gpt3:c768", 2048, 12, 768, 12},
    {"gpt3:c1024", 2048, 24, 1024, 16},
    {"gpt3:c1536", 2048, 24, 1536, 16},
    {"gpt3:c2048", 2048, 24, 2048, 16},
    {"gpt3:c2560", 2048, 32, 2560, 32},
    {"gpt3:c4096", 2048, 32, 4096, 32},
    // The GPT-3 paper's 13B model is listed as 5140 wide, but has 40 heads of 128.
    {"gpt3:c5140", 2048, 40, 5120, 40},
    {"gpt3:c12288", 2048, 96, 12288, 96},
};

// clang-format off
static const struct preset {
    const char *name;
    llmc_config config;
    llmc_special_tokens tokens;
} PRESETS[] = {
    {"gemma3-1b",
     {.family = LLMC_FAMILY_GEMMA3, .vocabulary = 262144, .max_length = 32768, .layers = 26,
      .width = 1152, .heads = 4, .kv_heads = 1, .head_size = 256, .mlp_width = 6912,
      .norm_epsilon = 1e-6, .rope_theta = 1e6, .window = 512, .window_pattern = "111110"},
     {.bos = 2, .eos = {1}, .eos_count = 1}},
    {"llama3.2-1b",
     {.family = LLMC_FAMILY_LLAMA, .vocabulary = 128256, .max_length = 131072, .layers = 16,
      .width = 2048, .heads = 32, .kv_heads = 8, .mlp_width = 8192, .norm_epsilon = 1e-5,
      .rope_theta = 5e5, .rope_factor = 32, .rope_low_frequency_factor = 1,
      .rope_high_frequency_factor = 4, .rope_original_length = 8192},
     {.bos = 128000, .eos = {128001}, .eos_count = 1}},
    {"llama3.1-8b",
     {.family = LLMC_FAMILY_LLAMA, .vocabulary = 128256, .max_length = 131072, .layers = 32,
      .width = 4096, .heads = 32, .kv_heads = 8, .mlp_width = 14336, .norm_epsilon = 1e-5,
      .rope_theta = 5e5, .rope_factor = 8, .rope_low_frequency_factor = 1,
      .rope_high_frequency_factor = 4, .rope_original_length = 8192, .untied_head = true},
     {.bos = 128000, .eos = {128001}, .eos_count = 1}},
    {"qwen2.5-0.5b",
     {.family = LLMC_FAMILY_QWEN2, .vocabulary = 151936, .max_length = 32768, .layers = 24,
      .width = 896, .heads = 14, .kv_heads = 2, .mlp_width = 4864, .norm_epsilon = 1e-6,
      .rope_theta = 1e6},
     {.bos = 151643, .eos = {151643}, .eos_count = 1}},
    {"smollm2-135m",
     {.family = LLMC_FAMILY_LLAMA, .vocabulary = 49152, .max_length = 8192, .layers = 30,
      .width = 576, .heads = 9, .kv_heads = 3, .mlp_width = 1536, .norm_epsilon = 1e-5,
      .rope_theta = 1e5},
     {.bos = 0, .eos = {0}, .eos_count = 1}},
};
// clang-format on

static bool find_descriptor(llmc_model_source *source, const char *name) {
    if (strncmp(name, "gpt2:d", 6) == 0) name += 5;
    for (const struct descriptor *d = DESCRIPTORS; d < DESCRIPTORS + LLMC_COUNT(DESCRIPTORS); d++) {
        if (strcmp(name, d->name) != 0) continue;
        source->config = (llmc_config){.size = sizeof source->config,
                                       .vocabulary = LLMC_GPT2_VOCABULARY,
                                       .max_length = d->max_length,
                                       .layers = d->layers,
                                       .width = d->width,
                                       .heads = d->heads};
        source->tokens = LLMC_GPT2_TOKENS;
        if (strcmp(name, "gpt3:c5140") == 0) {
            snprintf(source->notice, sizeof source->notice,
                     "gpt3:c5140 is built 5120 wide, as 40 heads of 128");
        }
        return true;
    }
    return false;
}

static bool find_preset(llmc_model_source *source, const char *name) {
    for (const struct preset *preset = PRESETS; preset < PRESETS + LLMC_COUNT(PRESETS); preset++) {
        if (strcasecmp(name, preset->name) != 0) continue;
        source->config = preset->config;
        source->config.size = sizeof source->config;
        source->tokens = preset->tokens;
        return true;
    }
    return false;
}

bool llmc_find_shape(llmc_model_source *source, const char *name) {
    return find_descriptor(source, name) || find_preset(source, name);
}

void llmc_list_shape_names(llmc_buffer *out) {
    for (size_t i = 0; i < LLMC_COUNT(DESCRIPTORS); i++) {
        llmc_buffer_printf(out, "%s%s", i ? ", " : "", DESCRIPTORS[i].name);
    }
    for (size_t i = 0; i < LLMC_COUNT(PRESETS); i++)
        llmc_buffer_printf(out, ", %s", PRESETS[i].name);
}
