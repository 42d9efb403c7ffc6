// Where and how a model is computed: the flags that every command with a model shares.
#ifndef LLMC_CLI_COMPUTE_H
#define LLMC_CLI_COMPUTE_H

#include "llmc/cli/options.h"
#include "llmc/llmc.h"

enum { LLMC_USE_ANY_DEVICE = 0, LLMC_USE_CPU, LLMC_USE_CUDA };

typedef struct llmc_compute_flags {
    int device;    // LLMC_USE_*
    int precision; // an llmc_precision
    int quantize;  // an llmc_quantization
    bool tf32, portable;
    double softcap; // -1: the model's own
    int32_t gpu;    // which one; the launcher decides, and no flag
} llmc_compute_flags;

extern const llmc_option llmc_compute_options[];

// Opens the device and describes it.
llmc_status llmc_open_device(const llmc_compute_flags *flags, llmc_device **device,
                             llmc_device_info *info, llmc_error *error);
const char *llmc_precision_name(llmc_precision precision);
// Starts `options` with the precision that the flags mean on that device. Sets the softcap.
llmc_status llmc_start_model_options(const llmc_compute_flags *flags, const llmc_device_info *info,
                                     llmc_config *config, llmc_model_options *options,
                                     llmc_error *error);
// Of dense bf16 matmuls, in TFLOPS; 0 for a device that is not known.
double llmc_peak_tflops(const char *device_name);

#endif
