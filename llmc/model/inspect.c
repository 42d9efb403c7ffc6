#include "llmc/model/inspect.h"

#include "llmc/model/model.h"

int64_t llmc_probe_width(const llmc_config *config, llmc_probe probe) {
    switch (probe) {
    case LLMC_PROBE_QKV: return llmc_qkv_width(config);
    case LLMC_PROBE_ATTENTION: return llmc_q_width(config);
    case LLMC_PROBE_MLP_UP: return llmc_up_width(config);
    case LLMC_PROBE_MLP_ACTIVATED: return config->mlp_width;
    case LLMC_PROBE_LOGITS: return config->vocabulary;
    default: return config->width;
    }
}

static llmc_status probe_logits(llmc_model *model, int64_t first_row, int64_t rows, float *values,
                                llmc_error *error) {
    void *staging;
    size_t bytes = (size_t)(rows * model->config.vocabulary) * sizeof(float);
    LLMC_TRY(model->backend->allocate(model->layers.device, bytes, &staging, error));
    llmc_status status = llmc_head_logits(model, first_row, rows, staging, values, error);
    model->backend->free(model->layers.device, staging);
    return status;
}

llmc_status llmc_model_probe(llmc_model *model, llmc_probe probe, int64_t layer, int64_t first_row,
                             int64_t rows, float *values, llmc_error *error) {
    LLMC_REQUIRE(first_row >= 0 && rows > 0 && rows <= model->pass.rows - first_row, error,
                 "the last batch has %lld rows", (long long)model->pass.rows);
    if (probe == LLMC_PROBE_LOGITS) return probe_logits(model, first_row, rows, values, error);
    LLMC_REQUIRE(model->options.recompute == 0 && !model->options.inference_only, error,
                 "only a model with recompute level 0 keeps its activations");
    int64_t layers = model->config.layers;
    if (probe == LLMC_PROBE_FINAL_NORM) layer = layers;
    LLMC_REQUIRE(layer >= 0 && layer <= layers, error, "there is no layer %lld", (long long)layer);

    const llmc_block *block = &model->blocks[layer];
    const void *buffers[] = {block->input,     block->attention_norm, block->qkv,
                             block->attention, block->mlp_input,      block->mlp_norm,
                             block->up,        block->activated,      block->attention_norm};
    LLMC_REQUIRE(buffers[probe], error, "there is no layer %lld", (long long)layer);
    int64_t width = llmc_probe_width(&model->config, probe);
    return llmc_model_download(model, llmc_element(buffers[probe], model->dtype, first_row * width),
                               model->dtype, rows * width, values, error);
}
