// The tables of RoPE (Su et al., 2021). A second one follows the first if the layers with a window
// have a theta of their own.
#include <stdlib.h>

#include "llmc/model/internal.h"

static int table_count(const llmc_config *config) {
    if (!llmc_family_of(config)->rope) return 0;
    return config->window && config->window_rope_theta > 0 ? 2 : 1;
}

static int64_t table_positions(const llmc_model *model) {
    return llmc_max(model->options.length, model->options.decode_length);
}

int64_t llmc_rope_tables_bytes(const llmc_model *model) {
    const llmc_config *config = &model->config;
    return table_count(config) * table_positions(model) * config->head_size * 4;
}

const float *llmc_rotations_of(const llmc_model *model, int64_t layer) {
    const llmc_config *config = &model->config;
    const float *first = model->rope_tables;
    bool takes_second = table_count(config) == 2 && llmc_window_of(config, layer);
    return takes_second ? first + table_positions(model) * config->head_size : first;
}

// Radians for each position.
static double frequency_of(const llmc_config *config, double theta, int64_t pair) {
    return pow(theta, -2.0 * (double)pair / (double)config->head_size);
}

// 0 up to `low`, 1 from `high` on, and a straight line between.
static double ramp(double x, double low, double high) {
    return x <= low ? 0 : x >= high ? 1 : (x - low) / (high - low);
}

// The pair, as a real number, that makes so many turns in the original length.
static double pair_with_turns(const llmc_config *config, double turns) {
    return (double)config->head_size / 2 *
           log((double)config->rope_original_length / (2 * M_PI * turns)) / log(config->rope_theta);
}

// The share of a frequency that scaling leaves as it is. Between the slow pairs and the fast ones,
// Llama 3 blends by their turns, and YaRN (Peng et al., 2023) by their index.
static double unscaled_share(const llmc_config *config, int64_t pair, double frequency) {
    double slow = config->rope_low_frequency_factor, fast = config->rope_high_frequency_factor;
    if (config->rope_scaling == LLMC_ROPE_LINEAR) return 0;
    if (config->rope_scaling == LLMC_ROPE_LLAMA3) {
        return ramp((double)config->rope_original_length * frequency / (2 * M_PI), slow, fast);
    }
    double first = fmax(floor(pair_with_turns(config, fast)), 0);
    double last = fmin(ceil(pair_with_turns(config, slow)), (double)config->head_size - 1);
    return 1 - ramp((double)pair, first, last);
}

// table: [positions, head_size / 2, 2]
static void fill_table(const llmc_model *model, double theta, bool scaled, float *table) {
    const llmc_config *config = &model->config;
    int64_t positions = table_positions(model), pairs = config->head_size / 2;
    bool yarn = scaled && config->rope_scaling == LLMC_ROPE_YARN;
    float length = yarn ? (float)config->rope_attention_factor : 1;
    for (int64_t pair = 0; pair < pairs; pair++) {
        double frequency = frequency_of(config, theta, pair);
        if (scaled) {
            double kept = unscaled_share(config, pair, frequency);
            frequency *= kept + (1 - kept) / config->rope_factor;
        }
        for (int64_t position = 0; position < positions; position++) {
            // Rounded to fp32, as it was when the published checkpoints were trained.
            float angle = (float)position * (float)frequency;
            table[(position * pairs + pair) * 2] = length * cosf(angle);
            table[(position * pairs + pair) * 2 + 1] = length * sinf(angle);
        }
    }
}

llmc_status llmc_upload_rope_tables(llmc_model *model, llmc_error *error) {
    const llmc_config *config = &model->config;
    size_t bytes = (size_t)llmc_rope_tables_bytes(model);
    if (bytes == 0) return LLMC_OK;
    float *tables = malloc(bytes);
    if (!tables) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for RoPE's tables");
    fill_table(model, config->rope_theta, config->rope_factor != 0, tables);
    if (table_count(config) == 2) {
        float *second = tables + table_positions(model) * config->head_size;
        fill_table(model, config->window_rope_theta, false, second);
    }
    llmc_status status =
        model->backend->upload(&model->context, model->rope_tables, tables, bytes, error);
    free(tables);
    return status;
}
