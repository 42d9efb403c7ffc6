// bin/llmc: finds the subcommand and runs it.
#include <stdio.h>
#include <string.h>

#include "llmc/cli/commands.h"
#include "llmc/cli/options.h"
#include "llmc/cli/output.h"
#include "llmc/cli/process.h"
#include "llmc/llmc.h"

// `llmc train` is train_gpt2.cu, with its main renamed.
#define DEFAULT_DEVICE LLMC_USE_ANY_DEVICE
#define main llmc_train_command
#include "train_gpt2.cu"
#undef main

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} COMMANDS[] = {
    {"train", llmc_train_command, "pretrain or fine-tune a model; with no flags, run a small demo"},
    {"plan", llmc_plan_command, "show the memory that a run would take"},
    {"eval", llmc_eval_command, "measure loss and perplexity"},
    {"generate", llmc_generate_command, "continue a prompt"},
    {"chat", llmc_chat_command, "talk to a model through its chat template"},
    {"tokenize", llmc_tokenize_command, "turn text and JSONL into token shards"},
    {"convert", llmc_convert_command, "rewrite a model as a Hugging Face folder or an llm.c file"},
    {"report", llmc_report_command, "show a run, or compare several, on one HTML page"},
    {0},
};

static void print_usage(FILE *to) {
    fputs("usage: llmc COMMAND [FLAGS]\n\n", to);
    for (const struct command *command = COMMANDS; command->name; command++) {
        fprintf(to, "  %-10s%s\n", command->name, command->summary);
    }
    fputs("\nllmc COMMAND --help lists a command's flags; llmc --version prints the version.\n",
          to);
}

int main(int argc, char **argv) {
    llmc_reserve_standard_streams();
    const char *name = argc > 1 ? argv[1] : "";
    for (const struct command *command = COMMANDS; command->name; command++) {
        if (strcmp(name, command->name) == 0) return command->run(argc - 1, argv + 1);
    }
    if (strcmp(name, "--version") == 0) {
        puts("llmc " LLMC_VERSION);
        return llmc_exit_status(LLMC_OK, NULL);
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return llmc_exit_status(LLMC_OK, NULL);
    }
    if (argc > 1) llmc_note("unknown command \"%s\"", name);
    print_usage(stderr);
    return LLMC_EXIT_WRONG_CALL;
}
