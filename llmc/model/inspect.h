// A model's intermediate values, for parity checks. They are those of the last
// llmc_model_evaluate, on a model made with recompute 0 and without inference_only.
#ifndef LLMC_MODEL_INSPECT_H
#define LLMC_MODEL_INSPECT_H

#include "llmc/llmc.h"

#ifdef __cplusplus
extern "C" {
#endif

// In the order in which they are made.
typedef enum llmc_probe {
    LLMC_PROBE_BLOCK_INPUT,    // of layer 0, the embedding; `layers` gives the last block's output
    LLMC_PROBE_ATTENTION_NORM, // the norm's output
    LLMC_PROBE_QKV,            // after the q/k norm and RoPE
    LLMC_PROBE_ATTENTION,      // before the output projection
    LLMC_PROBE_MLP_INPUT,      // the residual stream after attention
    LLMC_PROBE_MLP_NORM,
    LLMC_PROBE_MLP_UP, // before the activation
    LLMC_PROBE_MLP_ACTIVATED,
    LLMC_PROBE_FINAL_NORM, // this and the next take no layer
    LLMC_PROBE_LOGITS,
} llmc_probe;

int64_t llmc_probe_width(const llmc_config *config, llmc_probe probe);
// values: [rows, llmc_probe_width]
llmc_status llmc_model_probe(llmc_model *model, llmc_probe probe, int64_t layer, int64_t first_row,
                             int64_t rows, float *values, llmc_error *error);

#ifdef __cplusplus
}
#endif
#endif
