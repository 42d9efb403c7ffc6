// The command line of test_gpt2 and test_gpt2cu.
#include "dev/parity/parity.h"

#include <stdio.h>
#include <unistd.h>

#include "dev/parity/checks.h"
#include "dev/tests/ops/cases.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/options.h"

enum { ALL, REFERENCES, OPTIONS, OPERATIONS, CPU };
enum { ONLY_FP32 = LLMC_PRECISION_FP32, ONLY_BF16 = LLMC_PRECISION_BF16 };
enum { ONLY_BEST = 1, ONLY_PORTABLE };

typedef struct settings {
    int part, precision, kernels;
    int64_t recompute, gelu_fusion;
    bool master_weights, verbose;
    const char *model, *reference;
} settings;

static const llmc_option FLAGS[] = {
    {NULL, "--only", LLMC_CHOICE(settings, part, "all|references|options|operations|cpu"), "all",
     "one part alone"},
    {NULL, "--precision", LLMC_CHOICE(settings, precision, "all|fp32|bf16"), "all",
     "of the models; bf16 needs a GPU"},
    {NULL, "--kernels", LLMC_CHOICE(settings, kernels, "all|best|portable"), "all",
     "on Hopper, its own kernels or the portable ones"},
    {NULL, "--verbose", LLMC_SWITCH(settings, verbose), NULL, "a row for every layer and step"},
    {"-r", "--recompute", LLMC_INTEGER(settings, recompute, 0, 3), "0",
     "above 0, activations are not compared"},
    {"-w", "--master-weights", LLMC_BOOLEAN(settings, master_weights), "1", "as in training"},
    {"-ge", "--gelu-fusion", LLMC_INTEGER(settings, gelu_fusion, 0, 2), "0", "llm.c's; no effect"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .summary = "Checks activations, losses, gradients and optimizer steps. The parts:\n"
               "  references  the small checkpoints in dev/reference/, and llm.c's gpt2_124M.bin\n"
               "              if it is in the current folder with gpt2_124M_debug_state.bin\n"
               "  options     recomputation, heads and micro-batches against each other\n"
               "  operations  each operation against float64 and the CPU (by default, on a GPU)\n"
               "  cpu         GPT-2 124M, or MODEL, against the CPU (likewise)\n"
               "Given a MODEL, it checks that against REFERENCE: an llm.c debug state, or a file\n"
               "from dev/reference/make_reference.py, by default MODEL/reference.safetensors.",
    .groups = {{"Flags", FLAGS, 0}},
    .most_operands = 2,
};

typedef struct devices {
    llmc_device *at[2];
    const char *labels[2];
    int count;
} devices;

// Hopper has two sets of kernels, and any other card one.
static llmc_status open_gpus(devices *gpus, const settings *s, llmc_error *error) {
    llmc_device_options options = {.size = sizeof options, .portable = s->kernels == ONLY_PORTABLE};
    for (bool more = true; more; options.portable = true) {
        llmc_device_info info = {0};
        LLMC_TRY(llmc_cuda_open(&options, &gpus->at[gpus->count], error));
        LLMC_TRY(llmc_device_describe(gpus->at[gpus->count++], &info, error));
        gpus->labels[gpus->count - 1] = info.hopper_kernels ? "Hopper" : "portable";
        if (gpus->count == 1) printf("%s\n", info.name);
        more = info.hopper_kernels && s->kernels == ALL && gpus->count == 1;
    }
    return LLMC_OK;
}

static void add_runs(parity_suite *suite, const devices *tested, const settings *s, bool is_gpu) {
    for (int precision = ONLY_FP32; precision <= ONLY_BF16; precision++) {
        bool is_wanted =
            s->precision == ALL ? is_gpu || precision == ONLY_FP32 : s->precision == precision;
        for (int i = 0; is_wanted && i < tested->count; i++) {
            trace_run *run = &suite->runs[suite->run_count++];
            snprintf(run->label, sizeof run->label, "%s %s", tested->labels[i],
                     precision == ONLY_FP32 ? "fp32" : "bf16");
            run->device = tested->at[i];
            run->options = (llmc_model_options){.precision = (llmc_precision)precision,
                                                .recompute = (int32_t)s->recompute,
                                                .no_master_weights = !s->master_weights};
        }
    }
}

static llmc_status check_folder(parity_suite *suite, parity_check *check, const char *folder,
                                llmc_error *error) {
    char reference[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(reference, folder, "reference.safetensors", error));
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

static llmc_status check_models(parity_suite *suite, parity_check *check, const settings *s,
                                llmc_error *error) {
    static const char *const names[] = {"gpt2", "llama", "qwen3"};
    if (s->reference) return check(suite, s->model, s->reference, error);
    if (s->model) return check_folder(suite, check, s->model, error);
    char checkpoints[LLMC_PATH_BYTES], folder[LLMC_PATH_BYTES];
    LLMC_TRY(find_checkpoints(checkpoints, error));
    for (size_t i = 0; i < LLMC_COUNT(names); i++) {
        LLMC_TRY(llmc_path_join(folder, checkpoints, names[i], error));
        LLMC_TRY(check_folder(suite, check, folder, error));
    }
    return LLMC_OK;
}

static void check_operations(parity_suite *suite, const devices *tested) {
    for (int i = 0; i < tested->count; i++) {
        op_options options = {.cpu = suite->cpu, .verbose = suite->verbose};
        op_results results;
        printf("\noperations, %s\n", tested->labels[i]);
        bool passed = op_run_cases(tested->at[i], &options, &results);
        op_print_results(&results);
        printf("%s operations, %s\n", passed ? "ok" : "FAIL", tested->labels[i]);
        suite->failures += !passed;
    }
}

static llmc_status run_parts(parity_suite *suite, const devices *tested, const settings *s,
                             bool is_gpu, llmc_error *error) {
    static const char stock_model[] = "gpt2_124M.bin", stock_state[] = "gpt2_124M_debug_state.bin";
    // Given a model, "all" is that model against its reference.
    bool all = s->part == ALL && !s->model;
    if (s->part == ALL || s->part == REFERENCES) {
        LLMC_TRY(check_models(suite, parity_check_reference, s, error));
        if (!s->model && llmc_is_file(stock_model) && llmc_is_file(stock_state)) {
            suite->tight = false;
            LLMC_TRY(parity_check_reference(suite, stock_model, stock_state, error));
            suite->tight = true;
        }
    }
    if (all || s->part == OPTIONS) LLMC_TRY(check_models(suite, parity_check_options, s, error));
    if ((all && is_gpu) || s->part == OPERATIONS) check_operations(suite, tested);
    if ((all && is_gpu) || s->part == CPU) {
        LLMC_TRY(parity_check_against_cpu(suite, s->model ? s->model : "d12", error));
    }
    // llm.c's scripts look for this line.
    printf("\noverall okay: %d\n", suite->failures == 0);
    if (suite->failures == 0) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "checks that failed: %d", suite->failures);
}

int parity_main(llmc_device_kind kind, int argc, char **argv) {
    bool is_gpu = kind == LLMC_DEVICE_CUDA;
    llmc_syntax syntax = SYNTAX;
    syntax.usage = is_gpu ? "test_gpt2cu [FLAGS] [MODEL [REFERENCE]]"
                          : "test_gpt2 [FLAGS] [MODEL [REFERENCE]]";
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&syntax, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    if (arguments.operand_count > 0) s.model = arguments.operands[0];
    if (arguments.operand_count > 1) s.reference = arguments.operands[1];

    llmc_error error;
    parity_suite suite = {.tight = !s.model, .verbose = s.verbose};
    devices gpus = {0};
    llmc_status status = llmc_cpu_open(NULL, &suite.cpu, &error);
    if (status == LLMC_OK && is_gpu) status = open_gpus(&gpus, &s, &error);
    if (status == LLMC_ERROR_DEVICE && gpus.count == 0)
        printf("skip test_gpt2cu: %s\n", error.message);
    if (status == LLMC_OK) {
        devices tested = is_gpu ? gpus : (devices){{suite.cpu}, {"CPU"}, 1};
        add_runs(&suite, &tested, &s, is_gpu);
        status = run_parts(&suite, &tested, &s, is_gpu, &error);
    }
    for (int i = 0; i < gpus.count; i++) llmc_device_close(gpus.at[i]);
    llmc_device_close(suite.cpu);
    return llmc_exit_status(status, &error);
}
