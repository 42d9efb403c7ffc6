// The subcommands of bin/llmc, one file each. argv[0] is the subcommand's name, and the result is
// the exit status. Results go to standard output, progress and errors to standard error.
#ifndef LLMC_CLI_COMMANDS_H
#define LLMC_CLI_COMMANDS_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

int llmc_train_command(int argc, char **argv);
int llmc_plan_command(int argc, char **argv);
int llmc_eval_command(int argc, char **argv);
int llmc_generate_command(int argc, char **argv);
int llmc_tokenize_command(int argc, char **argv);
int llmc_convert_command(int argc, char **argv);
int llmc_report_command(int argc, char **argv);

// llmc_train_command with another default for --device.
int llmc_train_on(llmc_device_kind device, int argc, char **argv);

#ifdef __cplusplus
}
#endif
#endif
