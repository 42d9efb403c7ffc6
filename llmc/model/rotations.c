// RoPE's table of cosines and sines.
#include <stdlib.h>

#include "llmc/model/model.h"

int64_t llmc_rotated_positions(const llmc_model *model) {
    if (llmc_is_gpt2(&model->config)) return 0;
    return llmc_max(model->options.length, model->options.decode_length);
}

// Radians for each position. Llama 3 slows the pairs that turn only a few times in the original
// context, and blends between those and the fast ones.
static double frequency_of(const llmc_config *config, int64_t pair) {
    double frequency = pow(config->rope_theta, -2.0 * (double)pair / (double)config->head_size);
    if (config->rope_factor == 0) return frequency;
    double turns = (double)config->rope_original_length * frequency / (2 * M_PI);
    double low = config->rope_low_frequency_factor, high = config->rope_high_frequency_factor;
    double fast = fmin(1, fmax(0, (turns - low) / (high - low)));
    return frequency * (fast + (1 - fast) / config->rope_factor);
}

llmc_status llmc_model_upload_rotations(llmc_model *model, llmc_error *error) {
    int64_t positions = llmc_rotated_positions(model), pairs = model->config.head_size / 2;
    if (positions == 0) return LLMC_OK;
    size_t bytes = (size_t)(positions * pairs) * 2 * sizeof(float);
    float *table = malloc(bytes);
    if (!table) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory for RoPE's table");
    for (int64_t pair = 0; pair < pairs; pair++) {
        float frequency = (float)frequency_of(&model->config, pair);
        for (int64_t position = 0; position < positions; position++) {
            // Rounded to fp32, as it was when the published checkpoints were trained.
            float angle = (float)position * frequency;
            table[(position * pairs + pair) * 2] = cosf(angle);
            table[(position * pairs + pair) * 2 + 1] = sinf(angle);
        }
    }
    llmc_status status =
        model->backend->upload(&model->layers, model->rotations, table, bytes, error);
    free(table);
    return status;
}
