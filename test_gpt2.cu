// Checks whole models: activations, logits, losses, gradients and optimizer steps, tensor by
// tensor. test_gpt2.c compiles this same file as C, so it keeps to what C and C++ share.
//
//     references   each precision and set of kernels against what transformers or llm.c computed
//     options      recomputation, the heads and micro-batches against each other
//     operations   each kernel against plain float64 loops
//     cpu          GPT-2 124M on the GPU against the CPU
//     fp8          small models in FP8 against the CPU, and against themselves when recomputed
//
// A model runs on one batch, and all that it computes goes into a trace (dev/parity/trace.h). A
// check compares two traces, and names the first tensor to depart. See docs/testing.md.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif
#include "dev/parity/checks.h"
#include "dev/tests/ops/cases.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#ifdef __cplusplus
}
#endif

#ifndef IS_GPU
#define IS_GPU true
#endif

#define ZERO(variable) memset(&(variable), 0, sizeof(variable))

typedef struct devices {
    llmc_device *at[2];
    const char *labels[2];
    int count;
} devices;

static llmc_status open_gpu(devices *tested, bool portable, llmc_device_info *info,
                            llmc_error *error) {
    llmc_device_options options;
    ZERO(options);
    options.portable = portable;
    LLMC_TRY(llmc_cuda_open(&options, &tested->at[tested->count], error));
    LLMC_TRY(llmc_device_describe(tested->at[tested->count++], info, error));
    tested->labels[tested->count - 1] = info->hopper_kernels ? "Hopper" : "portable";
    return LLMC_OK;
}

// Hopper has two sets of kernels, and any other device one.
static llmc_status open_devices(devices *tested, const parity_flags *flags, llmc_error *error) {
    if (!IS_GPU) {
        tested->labels[0] = "CPU";
        return llmc_cpu_open(NULL, &tested->at[tested->count++], error);
    }
    llmc_device_info info;
    ZERO(info);
    LLMC_TRY(open_gpu(tested, flags->kernels == ONLY_PORTABLE, &info, error));
    printf("%s\n", info.name);
    if (!info.hopper_kernels || flags->kernels != ALL) return LLMC_OK;
    return open_gpu(tested, true, &info, error);
}

// One run for each precision with each set of kernels.
static void add_runs(parity_suite *suite, const devices *tested, const parity_flags *flags) {
    for (int precision = LLMC_PRECISION_FP32; precision <= LLMC_PRECISION_BF16; precision++) {
        bool is_default = IS_GPU || precision == LLMC_PRECISION_FP32;
        if (flags->precision == ALL ? !is_default : flags->precision != precision) continue;
        for (int i = 0; i < tested->count; i++) {
            trace_run *run = &suite->runs[suite->run_count++];
            snprintf(run->label, sizeof run->label, "%s %s", tested->labels[i],
                     precision == LLMC_PRECISION_FP32 ? "fp32" : "bf16");
            run->device = tested->at[i];
            run->options.precision = (llmc_precision)precision;
            run->options.recompute = (int32_t)flags->recompute;
            run->options.no_master_weights = !flags->master_weights;
        }
    }
}

static llmc_status check_folder(parity_suite *suite, parity_check *check, const char *folder,
                                const char *file, llmc_error *error) {
    char reference[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(reference, folder, file, error));
    return check(suite, folder, reference, error);
}

// Beside the program, or else under the current folder.
static llmc_status find_checkpoints(char *folder, llmc_error *error) {
    static const char place[] = "dev/reference/checkpoints";
    char program[LLMC_PATH_BYTES] = {0};
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) program[0] = '\0';
    LLMC_TRY(llmc_path_parent(folder, program, error));
    LLMC_TRY(llmc_path_join(folder, folder, place, error));
    if (!llmc_is_folder(folder)) LLMC_TRY(llmc_path_format(folder, error, "%s", place));
    if (llmc_is_folder(folder)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: is neither beside this program nor in the current folder", place);
}

static llmc_status check_models(parity_suite *suite, parity_check *check, const parity_flags *flags,
                                llmc_error *error) {
    static const char *const names[] = {"gpt2", "llama", "qwen3", "gemma3"};
    static const char *const muon_names[] = {"gpt2-shallow", "llama", "qwen3"};
    static const char usual[] = "reference.safetensors";
    if (flags->reference) return check(suite, flags->model, flags->reference, error);
    if (flags->model) return check_folder(suite, check, flags->model, usual, error);
    char checkpoints[LLMC_PATH_BYTES], folder[LLMC_PATH_BYTES];
    LLMC_TRY(find_checkpoints(checkpoints, error));
    for (size_t i = 0; i < LLMC_COUNT(names); i++) {
        LLMC_TRY(llmc_path_join(folder, checkpoints, names[i], error));
        LLMC_TRY(check_folder(suite, check, folder, usual, error));
    }
    // Four steps of torch.optim.Muon. The options have no bearing on the optimizer.
    for (size_t i = 0; check == parity_check_reference && i < LLMC_COUNT(muon_names); i++) {
        LLMC_TRY(llmc_path_join(folder, checkpoints, muon_names[i], error));
        LLMC_TRY(check_folder(suite, check, folder, "reference_muon.safetensors", error));
    }
    return LLMC_OK;
}

static void check_operations(parity_suite *suite, const devices *tested) {
    for (int i = 0; i < tested->count; i++) {
        op_options options;
        ZERO(options);
        options.cpu = suite->cpu;
        options.verbose = suite->verbose;
        op_results results;
        printf("\noperations, %s\n", tested->labels[i]);
        bool passed = op_run_cases(tested->at[i], &options, &results);
        op_print_results(&results);
        printf("%s operations, %s\n", passed ? "ok" : "FAIL", tested->labels[i]);
        suite->failures += !passed;
    }
}

static llmc_status run_parts(parity_suite *suite, const devices *tested, const parity_flags *flags,
                             llmc_error *error) {
    static const char stock_model[] = "gpt2_124M.bin", stock_state[] = "gpt2_124M_debug_state.bin";
    // Given a model, "all" is that model against its reference.
    bool all = flags->part == ALL && !flags->model;
    if (flags->part == ALL || flags->part == REFERENCES) {
        LLMC_TRY(check_models(suite, parity_check_reference, flags, error));
        if (!flags->model && llmc_is_file(stock_model) && llmc_is_file(stock_state)) {
            suite->tight = false;
            LLMC_TRY(parity_check_reference(suite, stock_model, stock_state, error));
            suite->tight = true;
        }
    }
    if (all || flags->part == OPTIONS)
        LLMC_TRY(check_models(suite, parity_check_options, flags, error));
    if ((all && IS_GPU) || flags->part == OPERATIONS) check_operations(suite, tested);
    if ((all && IS_GPU) || flags->part == CPU) {
        LLMC_TRY(parity_check_against_cpu(suite, flags->model ? flags->model : "d12", error));
    }
    if ((all && IS_GPU) || flags->part == FP8) LLMC_TRY(parity_check_fp8(suite, error));
    // llm.c's scripts look for this line.
    printf("\noverall okay: %d\n", suite->failures == 0);
    if (suite->failures == 0) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "checks that failed: %d", suite->failures);
}

int main(int argc, char **argv) {
    parity_flags flags;
    ZERO(flags);
    llmc_arguments arguments = parity_parse(IS_GPU, argc, argv, &flags);
    if (arguments.finished) return arguments.exit_status;

    parity_suite suite;
    ZERO(suite);
    suite.tight = !flags.model;
    suite.verbose = flags.verbose;
    devices tested;
    ZERO(tested);
    llmc_error error;
    llmc_status status = llmc_cpu_open(NULL, &suite.cpu, &error);
    if (status == LLMC_OK) status = open_devices(&tested, &flags, &error);
    if (status == LLMC_ERROR_DEVICE && tested.count == 0) {
        printf("skip test_gpt2cu: %s\n", error.message);
    }
    if (status == LLMC_OK) {
        add_runs(&suite, &tested, &flags);
        status = run_parts(&suite, &tested, &flags, &error);
    }
    for (int i = 0; i < tested.count; i++) llmc_device_close(tested.at[i]);
    llmc_device_close(suite.cpu);
    return llmc_exit_status(status, &error);
}
