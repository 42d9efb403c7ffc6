#include "llmc/cli/shape.h"

#define FIELD(name)                                                                                \
    { #name, (double)config->name }

llmc_shape llmc_shape_of(const llmc_config *config) {
    return (llmc_shape){{FIELD(family), FIELD(vocabulary), FIELD(max_length), FIELD(layers),
                         FIELD(width), FIELD(heads), FIELD(kv_heads), FIELD(head_size),
                         FIELD(mlp_width), FIELD(untied_head), FIELD(qkv_bias),
                         FIELD(attention_output_bias), FIELD(qk_norm), FIELD(norm_epsilon),
                         FIELD(rope_theta), FIELD(rope_factor), FIELD(rope_low_frequency_factor),
                         FIELD(rope_high_frequency_factor), FIELD(rope_original_length)}};
}
