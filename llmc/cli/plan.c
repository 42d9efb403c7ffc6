// llmc plan: the memory of a run, with no GPU and no data.
#include <stdio.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/budget.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/output.h"

static llmc_status describe_target(const llmc_compute_flags *flags, llmc_device_info *target,
                                   llmc_error *error) {
    *target = (llmc_device_info){.size = sizeof *target,
                                 .kind = LLMC_DEVICE_CUDA,
                                 .compute_capability = 90,
                                 .processors = 132,
                                 .hopper_kernels = !flags->portable,
                                 .name = "an H100 80GB",
                                 .total_bytes = 81000 * LLMC_MIB,
                                 .free_bytes = 80400 * LLMC_MIB};
    if (flags->device != LLMC_USE_CPU) return LLMC_OK;
    llmc_device *device = NULL;
    llmc_status status = llmc_open_device(flags, &device, target, error);
    llmc_device_close(device);
    return status;
}

static llmc_status print_json(const llmc_budget *budget, llmc_error *error) {
    llmc_buffer json = {0};
    llmc_write_budget_json(&json, budget);
    llmc_status status = llmc_buffer_status(&json, error);
    if (status == LLMC_OK) puts(json.bytes);
    llmc_buffer_free(&json);
    return status;
}

static llmc_status plan(const llmc_train_flags *flags, llmc_checkpoint *model, llmc_error *error) {
    llmc_device_info target;
    llmc_budget budget;
    LLMC_TRY(describe_target(&flags->compute, &target, error));
    LLMC_TRY(llmc_open_model_to_train(flags, model, error));
    LLMC_TRY(llmc_make_budget(flags, &model->source.config, &target, &budget, error));
    if (flags->json) {
        LLMC_TRY(print_json(&budget, error));
    } else {
        llmc_print_budget(&budget);
    }
    if (llmc_check_fit(&budget, error) != LLMC_OK) llmc_print_notice(error->message);
    return LLMC_OK;
}

int llmc_plan_command(int argc, char **argv) {
    llmc_train_flags flags;
    llmc_arguments arguments =
        llmc_parse_train_flags(LLMC_FOR_PLANNING, LLMC_USE_ANY_DEVICE, argc, argv, &flags);
    if (arguments.finished) return arguments.exit_status;
    llmc_checkpoint model = {0};
    llmc_error error;
    llmc_status status = plan(&flags, &model, &error);
    llmc_checkpoint_close(&model);
    return llmc_exit_status(status, &error);
}
