// Runs the operation cases on the CPU, on a GPU, and on a GPU with the portable kernels.
#include "dev/tests/check.h"
#include "dev/tests/ops/cases.h"

static const char USAGE[] =
    "usage: test_ops [--device cpu|cuda|portable]... [--small | --large] [--gpu-shapes]\n"
    "                [--verbose] [--table] [FILTER]...\n"
    "  FILTER        an operation (norm, attention, linear_loss, ...) or a part of a case's name\n"
    "  --small       cases that reach every kernel, for compute-sanitizer\n"
    "  --large       cases that need gigabytes or a thousand runs\n"
    "  --gpu-shapes  give the CPU the shapes that are meant for GPUs too\n"
    "  --verbose     each tensor's error by norm/by worst row (and its tolerance by norm)\n"
    "  --table       each operation's worst error, against float64 and against the CPU\n";

enum { CPU, CUDA, PORTABLE, DEVICES, MAX_FILTERS = 64 };
static const char *const DEVICE_NAMES[DEVICES] = {"cpu", "cuda", "portable"};

typedef struct command {
    op_options options;
    const char *filters[MAX_FILTERS];
    bool devices[DEVICES], devices_named, table;
} command;

static bool choose_device(command *chosen, const char *name) {
    for (int device = 0; name && device < DEVICES; device++) {
        if (strcmp(name, DEVICE_NAMES[device]) != 0) continue;
        chosen->devices[device] = chosen->devices_named = true;
        return true;
    }
    return false;
}

static bool parse(char **words, command *chosen) {
    op_options *options = &chosen->options;
    options->filters = chosen->filters;
    for (; *words; words++) {
        if (strcmp(*words, "--device") == 0) {
            if (!choose_device(chosen, *++words)) return false;
        } else if (strcmp(*words, "--small") == 0) {
            options->list = OP_LIST_SMALL;
        } else if (strcmp(*words, "--large") == 0) {
            options->list = OP_LIST_LARGE;
        } else if (strcmp(*words, "--gpu-shapes") == 0) {
            options->gpu_shapes = true;
        } else if (strcmp(*words, "--verbose") == 0) {
            options->verbose = true;
        } else if (strcmp(*words, "--table") == 0) {
            chosen->table = true;
        } else if (**words == '-' || options->filter_count == MAX_FILTERS) {
            return false;
        } else {
            chosen->filters[options->filter_count++] = *words;
        }
    }
    return true;
}

// Why the list cannot run on this device, or NULL.
static const char *open_device(int which, const command *chosen, llmc_device **device,
                               llmc_error *error) {
    llmc_device_options options = {.size = sizeof options, .portable = which == PORTABLE};
    llmc_device_info info = {.size = sizeof info};
    if (which == CPU && chosen->options.list == OP_LIST_LARGE && !chosen->options.gpu_shapes) {
        return "the large cases are for GPUs";
    }
    if ((which == CPU ? llmc_cpu_open : llmc_cuda_open)(&options, device, error) != LLMC_OK ||
        llmc_device_describe(*device, &info, error) != LLMC_OK) {
        return error->message;
    }
    if (which == CUDA && !info.hopper_kernels && !chosen->devices_named) {
        return "this GPU does not run Hopper's kernels";
    }
    return NULL;
}

static bool run_on(int which, const command *chosen) {
    op_options options = chosen->options;
    options.label = DEVICE_NAMES[which];
    llmc_device *device = NULL;
    llmc_error error;
    const char *obstacle = open_device(which, chosen, &device, &error);
    bool passed = !chosen->devices_named;
    if (obstacle) {
        report_skip(options.label, obstacle);
    } else if (!chosen->table || which == CPU ||
               llmc_cpu_open(NULL, &options.cpu, &error) == LLMC_OK) {
        op_results results;
        passed = op_run_cases(device, &options, &results) && results.cases > 0;
        if (results.device_failed) printf("FAIL %s: the run stopped here\n", options.label);
        if (!results.cases) printf("FAIL %s: no case was run\n", options.label);
        if (chosen->table) op_print_results(&results);
    } else {
        passed = !report_test(error.message, false);
    }
    llmc_device_close(options.cpu);
    llmc_device_close(device);
    return passed;
}

int main(int argc, char **argv) {
    command chosen = {0};
    if (argc < 1 || !parse(argv + 1, &chosen)) {
        fputs(USAGE, stderr);
        return 2;
    }
    int failed = 0;
    for (int device = 0; device < DEVICES; device++) {
        if (!chosen.devices_named || chosen.devices[device]) failed += !run_on(device, &chosen);
    }
    return failed != 0;
}
