#include "llmc/cli/train_flags.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

#define TEXT(field, what) LLMC_TEXT(llmc_train_flags, field, what)
#define INTEGER(field, least, most) LLMC_INTEGER(llmc_train_flags, field, least, most)
#define COUNT(field, least) INTEGER(field, least, INT32_MAX)
#define NUMBER(field, least, most) LLMC_NUMBER(llmc_train_flags, field, least, most)
#define AMOUNT(field) NUMBER(field, 0, FLT_MAX)
#define CHOICE(field, words) LLMC_CHOICE(llmc_train_flags, field, words)
#define BOOLEAN(field) LLMC_BOOLEAN(llmc_train_flags, field)
#define SWITCH(field) LLMC_SWITCH(llmc_train_flags, field)

static const llmc_option MODEL_AND_DATA[] = {
    {"-e", "--model", TEXT(model, "MODEL"), NULL,
     "d12, gpt3:c768, a preset, a config.json, a folder, a hub name or a .bin"},
    {"-i", "--train-data", TEXT(train_data, "PATH"), NULL,
     "token shards, text or JSONL: a file, a folder or a glob"},
    {"-j", "--val-data", TEXT(validation_data, "PATH"), NULL,
     "likewise; without it, the end of -i is held out"},
    {NULL, "--tokenizer", TEXT(tokenizer, "PATH"), NULL, "in place of the model's own"},
    {NULL, "--vocab-size", INTEGER(vocabulary, 1, 1 << 24), NULL,
     "in place of the shape's own, for a model with no weights yet"},
    {"-b", "--batch-size", COUNT(batch, 1), "4", "sequences in each rank's micro-batch"},
    {"-t", "--sequence-length", COUNT(length, 1), NULL,
     "tokens in a sequence (default 1024, or the model's most)"},
    {"-d", "--step-tokens", COUNT(step_tokens, -1), "-1",
     "tokens in a step, a multiple of b * t * ranks; -1: just that"},
    {NULL, "--document-mask", SWITCH(document_mask), NULL,
     "keep documents from attending to each other"},
    {NULL, "--seed", INTEGER(seed, 0, LLMC_LARGEST_COUNT - 1), "42",
     "of the initial weights, the data order and the samples"},
    {"-a", "--overfit", BOOLEAN(overfit), "0",
     "train on the first step's worth of -j at every step"},
    {0},
};

static const llmc_option OPTIMIZER[] = {
    {"-x", "--steps", COUNT(schedule.steps, -1), "-1", "steps in all; -1: one pass over the data"},
    {"-l", "--learning-rate", AMOUNT(schedule.peak), "3e-4", "at its peak"},
    {"-u", "--warmup-steps", COUNT(schedule.warmup, 0), "0", "steps up to the peak"},
    {"-q", "--final-lr-fraction", AMOUNT(schedule.final_fraction), "1",
     "the last learning rate over the peak"},
    {"-k", "--schedule", CHOICE(schedule_kind, "cosine|linear|constant|wsd"), "cosine",
     "how the learning rate falls"},
    {"-c", "--weight-decay", AMOUNT(weight_decay), "0", "on matrices and embeddings"},
    {NULL, "--beta1", NUMBER(beta1, 0, 0.9999999), "0.9", "AdamW's decay of the first moment"},
    {NULL, "--beta2", NUMBER(beta2, 0, 0.9999999), "0.95", "AdamW's decay of the second moment"},
    {NULL, "--grad-clip", AMOUNT(gradient_clip), "1", "the largest gradient norm; 0: no clipping"},
    {"-sl", "--skip-loss-z", AMOUNT(loss_z_limit), "0",
     "skip an update whose loss has a higher z-score; 0: off"},
    {"-sg", "--skip-grad-z", AMOUNT(gradient_z_limit), "0", "likewise for the gradient's norm"},
    {NULL, "--label-smoothing", NUMBER(label_smoothing, 0, 1), "0", "in the training loss"},
    {NULL, "--z-loss", AMOUNT(z_loss), "0", "the weight of logsumexp squared in the training loss"},
    {0},
};

static const llmc_option CHECKPOINTS[] = {
    {"-o", "--out", TEXT(folder, "FOLDER"), NULL,
     "for logs and checkpoints; the last step is saved"},
    {"-n", "--checkpoint-every", COUNT(retention.every, 0), "0", "steps; 0: the last alone"},
    {"-nk", "--checkpoints-keep", COUNT(retention.keep, 0), "0", "how many to keep; 0: all"},
    {"-nm", "--major-checkpoint-every", COUNT(retention.major_every, 0), "0",
     "steps; these are always kept"},
    {"-y", "--resume", BOOLEAN(resume), "0", "go on from the newest checkpoint in -o, if any"},
    {NULL, "--restart-data", SWITCH(restart_data), NULL,
     "let a resumed run change its data, -t or --seed, in a new order"},
    {0},
};

static const llmc_option REPORTS[] = {
    {"-v", "--val-every", COUNT(validate_every, 0), "20", "steps between validations; 0: never"},
    {"-m", "--val-batches", COUNT(validation_batches, -1), "20", "micro-batches in each; -1: all"},
    {"-s", "--sample-every", COUNT(sample_every, 0), "20", "steps between samples; 0: never"},
    {"-g", "--sample-length", COUNT(sample_length, 1), "64", "tokens, with the start token"},
    {"-h", "--hellaswag", BOOLEAN(hellaswag), "0", "score " LLMC_HELLASWAG_DATA},
    {NULL, "--print-every", COUNT(print_every, 1), "1",
     "steps between step lines; the logs get all"},
    {"-lg", "--log-gpu-every", COUNT(memory_every, -1), "-1", "steps between lines on memory use"},
    {NULL, "--peak-tflops", AMOUNT(peak_tflops), "0", "for MFU; 0: by the GPU's name"},
    {NULL, "--profile", SWITCH(profile), NULL, "end with a step's time by operation"},
    {0},
};

static const llmc_option MEMORY[] = {
    {"-r", "--recompute", INTEGER(recompute, 0, 3), "1",
     "0: nothing; 1: the MLP's activation; 2: norms too; 3: whole blocks"},
    {NULL, "--head", CHOICE(head, "fused|lean|full"), "fused",
     "logits in chunks, in small recomputed tiles, or whole"},
    {NULL, "--head-workspace", INTEGER(head_workspace, 0, 1 << 20), "0",
     "the head's most MiB; 0: 1024 for fused, 128 for lean"},
    {"-w", "--master-weights", BOOLEAN(master_weights), "1", "keep fp32 weights beside bf16 ones"},
    {0},
};

static const llmc_option COMPATIBILITY[] = {
    {"-ge", "--gelu-fusion", INTEGER(gelu_fusion, 0, 2), "0", "changes nothing"},
    {0},
};

static const llmc_option PLANNING[] = {
    {NULL, "--json", SWITCH(json), NULL, "print one JSON object, with sizes in bytes"},
    {0},
};

// They go before the user's own flags, which therefore win. The sample is as long as a sequence,
// since positions past that are never trained.
static const char *const DEMO_FLAGS[] = {"--batch-size=4",
                                         "--sequence-length=128",
                                         "--recompute=0",
                                         "--steps=1000",
                                         "--learning-rate=4e-3",
                                         "--warmup-steps=30",
                                         "--final-lr-fraction=0.05",
                                         "--val-every=200",
                                         "--val-batches=8",
                                         "--sample-every=1000",
                                         "--sample-length=129",
                                         "--print-every=50"};

static llmc_syntax syntax_for(llmc_train_use use) {
    bool plans = use == LLMC_FOR_PLANNING;
    return (llmc_syntax){
        .usage = plans ? "llmc plan [FLAGS]" : "llmc train | train_gpt2cu | train_gpt2 [FLAGS]",
        .summary = plans ? "Shows the memory that `llmc train` would take with the same flags.\n"
                           "It reads no data, and assumes an H100 unless --device is cpu."
                         : "Trains a model. With no -e and no -i it takes llm.c's default files,\n"
                           "and where those are absent it runs a small demo.",
        .groups = {{"Model and data", MODEL_AND_DATA, 0},
                   {"Optimizer", OPTIMIZER, 0},
                   {"Checkpoints", CHECKPOINTS, 0},
                   {"Reports", REPORTS, 0},
                   {"Memory", MEMORY, 0},
                   {"Computing", llmc_compute_options, offsetof(llmc_train_flags, compute)},
                   {"Many GPUs", llmc_launch_options, offsetof(llmc_train_flags, launch)},
                   {"Accepted from llm.c", COMPATIBILITY, 0},
                   {"Planning", plans ? PLANNING : NULL, 0}}};
}

const char *llmc_default_model(void) {
    static const char *const FILES[] = {"gpt2_124M_bf16.bin", "gpt2_124M.bin"};
    for (size_t i = 0; i < LLMC_COUNT(FILES); i++) {
        if (llmc_is_file(FILES[i])) return FILES[i];
    }
    return NULL;
}

static llmc_status check(const llmc_train_flags *flags, llmc_error *error) {
    LLMC_REQUIRE(!flags->folder || *flags->folder, error, "-o is empty");
    LLMC_REQUIRE(flags->folder || !flags->retention.every, error,
                 "-n needs -o, a folder to save in");
    LLMC_REQUIRE(flags->folder || !flags->resume, error, "-y 1 needs -o, the run's folder");
    LLMC_REQUIRE(flags->step_tokens != 0, error, "-d is 0, and must be -1 or a multiple of b * t");
    return LLMC_OK;
}

static llmc_arguments refuse(llmc_status status, const llmc_error *error) {
    return (llmc_arguments){.finished = true, .exit_status = llmc_exit_status(status, error)};
}

static llmc_arguments parse_as_demo(const llmc_syntax *syntax, int argc, char **argv,
                                    llmc_train_flags *flags) {
    size_t added = LLMC_COUNT(DEMO_FLAGS);
    char **words = (char **)calloc((size_t)argc + added, sizeof *words);
    if (!words) return refuse(LLMC_ERROR_MEMORY, &(llmc_error){"out of memory"});
    memcpy((void *)(words + 1), (const void *)DEMO_FLAGS, sizeof DEMO_FLAGS);
    memcpy((void *)(words + 1 + added), (void *)(argv + 1), (size_t)(argc - 1) * sizeof *words);
    llmc_arguments arguments = llmc_parse_arguments(syntax, argc + (int)added, words, flags);
    free((void *)words);
    arguments.operands = NULL;
    flags->is_demo = true;
    return arguments;
}

llmc_arguments llmc_parse_train_flags(llmc_train_use use, int device, int argc, char **argv,
                                      llmc_train_flags *flags) {
    llmc_syntax syntax = syntax_for(use);
    *flags = (llmc_train_flags){.compute.device = device,
                                .launch = {.ranks = -1, .rank = -1, .gpus_per_node = -1}};
    llmc_arguments arguments = llmc_parse_arguments(&syntax, argc, argv, flags);
    if (arguments.finished) return arguments;
    bool names_nothing = !flags->model && !flags->train_data && !flags->validation_data;
    if (names_nothing && !(llmc_default_model() && llmc_is_file(LLMC_DEFAULT_TRAIN_DATA))) {
        arguments = parse_as_demo(&syntax, argc, argv, flags);
        if (arguments.finished) return arguments;
    }
    flags->schedule.kind = (llmc_schedule_kind)flags->schedule_kind;
    llmc_error error;
    llmc_status status = check(flags, &error);
    return status == LLMC_OK ? arguments : refuse(status, &error);
}
