#include "llmc/cli/compute.h"

#include <float.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/output.h"

#ifdef LLMC_DEFAULT_FP32
#define DEFAULT_PRECISION "fp32"
#else
#define DEFAULT_PRECISION "auto"
#endif

const llmc_option llmc_compute_options[] = {
    {NULL, "--device", LLMC_CHOICE(llmc_compute_flags, device, "auto|cpu|cuda"), NULL,
     "auto, the default of bin/llmc, takes a GPU if there is one"},
    {NULL, "--precision", LLMC_CHOICE(llmc_compute_flags, precision, "auto|fp32|bf16|fp8"),
     DEFAULT_PRECISION, "auto is bf16 on a GPU and fp32 on a CPU"},
    {NULL, "--quantize", LLMC_CHOICE(llmc_compute_flags, quantize, "none|nf4"), "none",
     "hold the blocks' matrices in 4 bits; training then needs LoRA (QLoRA)"},
    {"-f", "--tf32", LLMC_BOOLEAN(llmc_compute_flags, tf32), "1",
     "let a GPU's fp32 matmuls use TF32"},
    {NULL, "--portable", LLMC_SWITCH(llmc_compute_flags, portable), NULL,
     "use the kernels for compute capability 8.0 on Hopper too"},
    {NULL, "--softcap", LLMC_NUMBER(llmc_compute_flags, softcap, -1, FLT_MAX), "-1",
     "cap the logits as X * tanh(logit / X); 0: off; -1: the model's own"},
    {0},
};

static llmc_status open_chosen(const llmc_compute_flags *flags, llmc_device **device,
                               llmc_error *error) {
    llmc_device_options options = {.size = sizeof options,
                                   .index = flags->gpu,
                                   .portable = flags->portable,
                                   .tf32 = flags->tf32};
    if (flags->device == LLMC_USE_CPU) return llmc_cpu_open(&options, device, error);
    llmc_status status = llmc_cuda_open(&options, device, error);
    if (status == LLMC_OK || flags->device == LLMC_USE_CUDA) return status;
    llmc_note("using the CPU: %s", error->message);
    return llmc_cpu_open(&options, device, error);
}

llmc_status llmc_open_device(const llmc_compute_flags *flags, llmc_device **device,
                             llmc_device_info *info, llmc_error *error) {
    LLMC_TRY(open_chosen(flags, device, error));
    *info = (llmc_device_info){.size = sizeof *info};
    LLMC_TRY(llmc_device_describe(*device, info, error));
    if (info->compute_capability == 90 && !info->hopper_kernels && !flags->portable) {
        llmc_note("this build lacks Hopper's faster kernels: run make GPU_COMPUTE_CAPABILITY=90");
    }
    return LLMC_OK;
}

const char *llmc_precision_name(llmc_precision precision) {
    static const char *const NAMES[] = {"auto", "fp32", "bf16", "fp8"};
    return NAMES[precision];
}

llmc_status llmc_start_model_options(const llmc_compute_flags *flags, const llmc_device_info *info,
                                     llmc_config *config, llmc_model_options *options,
                                     llmc_error *error) {
    bool is_gpu = info->kind == LLMC_DEVICE_CUDA;
    llmc_precision precision = (llmc_precision)flags->precision;
    if (precision == LLMC_PRECISION_DEFAULT) {
        precision = is_gpu ? LLMC_PRECISION_BF16 : LLMC_PRECISION_FP32;
    }
    LLMC_REQUIRE(is_gpu || precision == LLMC_PRECISION_FP32, error,
                 "--precision %s needs a GPU: the CPU computes in fp32",
                 llmc_precision_name(precision));
    LLMC_REQUIRE(flags->softcap >= 0 || flags->softcap == -1, error,
                 "--softcap is %g, and must be -1, or at least 0", flags->softcap);
    if (flags->softcap >= 0) config->softcap = flags->softcap;
    *options = (llmc_model_options){.size = sizeof *options,
                                    .precision = precision,
                                    .quantize = (llmc_quantization)flags->quantize};
    return LLMC_OK;
}

double llmc_peak_tflops(const char *device_name) {
    // Dense bf16 with fp32 sums, at the boost clock.
    // The first match wins, so a name comes before any that is part of it.
    static const struct {
        const char *name;
        double tflops;
    } PEAKS[] = {
        // clang-format off
        {"MIG", 0}, {"Laptop", 0},
        {"RTX A6000", 154.8}, {"RTX A5500", 136.4}, {"RTX A5000", 111.1}, {"RTX A4500", 94.6},
        {"RTX A4000", 76.7}, {"RTX A2000", 31.9}, {"RTX A", 0}, {"RTX 6000 Ada", 364.2},
        {"B200", 2250}, {"H200 NVL", 835}, {"H200", 989}, {"H100 NVL", 835}, {"H100 PCIe", 756},
        {"H100", 989}, {"A100", 312}, {"A10G", 70}, {"A10", 125}, {"A40", 150}, {"L40S", 362},
        {"L40", 181}, {"L4", 121},
        {"RTX 5090", 209.5}, {"RTX 5080", 112.6}, {"RTX 5070 Ti", 87.9}, {"RTX 5070", 61.7},
        {"RTX 4090", 165.2}, {"RTX 4080 SUPER", 104.4}, {"RTX 4080", 97.5},
        {"RTX 4070 Ti SUPER", 88.2}, {"RTX 4070 Ti", 80.2}, {"RTX 4070 SUPER", 71},
        {"RTX 4070", 58.3}, {"RTX 4060 Ti", 44.1}, {"RTX 4060", 30.2},
        {"RTX 3090 Ti", 80}, {"RTX 3090", 71}, {"RTX 3080 Ti", 68.2}, {"RTX 3080", 59.5},
        {"RTX 3070 Ti", 43.5}, {"RTX 3070", 40.6}, {"RTX 3060 Ti", 32.4}, {"RTX 3060", 25.5},
        // clang-format on
    };
    for (size_t i = 0; i < LLMC_COUNT(PEAKS); i++) {
        if (strstr(device_name, PEAKS[i].name)) return PEAKS[i].tflops;
    }
    return 0;
}
