// The subcommands of bin/llmc. argv[0] is the subcommand's name, and the result is
// the exit status. Results go to standard output, progress and errors to standard error.
#ifndef LLMC_CLI_COMMANDS_H
#define LLMC_CLI_COMMANDS_H

int llmc_train_command(int argc, char **argv);
int llmc_plan_command(int argc, char **argv);
int llmc_eval_command(int argc, char **argv);
int llmc_generate_command(int argc, char **argv);
int llmc_chat_command(int argc, char **argv);
int llmc_tokenize_command(int argc, char **argv);
int llmc_convert_command(int argc, char **argv);
int llmc_report_command(int argc, char **argv);

#endif
