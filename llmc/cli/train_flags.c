// The table of a run's settings. A row added here is parsed, shown by --help, stored in
// checkpoints, recalled on resuming, compared between ranks and reported, with nothing more to
// write.
#include "llmc/cli/train_flags.h"

#include <float.h>
#include <string.h>

#include "llmc/api/bundle.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"

#define TEXT(field, what) LLMC_TEXT(llmc_train_flags, field, what)
#define PATH(field) LLMC_PATH(llmc_train_flags, field)
#define PATHS(field) LLMC_PATHS(llmc_train_flags, field)
#define INTEGER(field, least, most) LLMC_INTEGER(llmc_train_flags, field, least, most)
#define COUNT(field, least) INTEGER(field, least, INT32_MAX)
#define NUMBER(field, least, most) LLMC_NUMBER(llmc_train_flags, field, least, most)
#define AMOUNT(field) NUMBER(field, 0, FLT_MAX)
#define CHOICE(field, words) LLMC_CHOICE(llmc_train_flags, field, words)
#define BOOLEAN(field) LLMC_BOOLEAN(llmc_train_flags, field)
#define SWITCH(field) LLMC_SWITCH(llmc_train_flags, field)

static const llmc_option MODEL_AND_DATA[] = {
    {"-e", "--model", TEXT(model, "MODEL"), NULL,
     "d12, gpt3:c768, a preset, a config.json, a folder, a hub name or a .bin", LLMC_OF_FILES},
    {"-i", "--train-data", PATHS(train_data), NULL,
     "token shards, text or JSONL: a file, a folder or a glob; may be repeated", LLMC_OF_FILES},
    {"-j", "--val-data", PATHS(validation_data), NULL,
     "validation data, likewise; without it, a twentieth of -i is held out", LLMC_OF_FILES},
    {NULL, "--encoding", TEXT(encoding, "NAME"), NULL,
     "of text and JSONL, as iconv names it (default UTF-8)"},
    {NULL, "--tokenizer", TEXT(tokenizer, "PATH"), NULL,
     "a tokenizer.json, a folder or a hub name (default: the model's own)", LLMC_OF_FILES},
    {NULL, "--chat-date", TEXT(chat_date, "YYYY-MM-DD"), NULL,
     "for a chat template that writes today's date (default: the run's first day)"},
    {NULL, "--vocab-size", INTEGER(vocabulary, 1, 1 << 24), NULL,
     "from scratch only (default: the model's, or the tokenizer's if larger)"},
    {"-b", "--batch-size", COUNT(batch, 1), "4", "sequences in each rank's micro-batch"},
    {"-t", "--sequence-length", COUNT(length, 1), NULL,
     "tokens in a sequence (default 1024, within the model's context)"},
    {"-d", "--step-tokens", COUNT(step_tokens, -1), "-1",
     "tokens in a step, by gradient accumulation; -1: b * t * ranks"},
    {NULL, "--length-warmup", INTEGER(length_warmup, 0, LLMC_LARGEST_COUNT - 1), "0",
     "train on this many tokens first as shorter sequences, which grow to -t"},
    {NULL, "--document-mask", SWITCH(document_mask), NULL,
     "keep the documents in a sequence from attending to each other"},
    {NULL, "--seed", INTEGER(seed, 0, LLMC_LARGEST_COUNT - 1), "42",
     "seeds the initial weights, the data order and the samples"},
    {"-a", "--overfit", BOOLEAN(overfit), "0",
     "for debugging: train on the same first batch of -j at every step"},
    {0},
};

static const llmc_option LORA[] = {
    {NULL, "--lora-rank", INTEGER(lora_rank, 1, LLMC_MAX_LORA_RANK), NULL,
     "freeze the model, and train an adapter of this rank; 16 is usual"},
    {NULL, "--lora-alpha", NUMBER(lora_alpha, 1e-6, 1e9), NULL,
     "the adapter is scaled by alpha / rank (default: twice the rank)"},
    {NULL, "--lora-targets", TEXT(lora_targets, "LIST"), NULL,
     "what to adapt, such as q_proj,lm_head,layers.3.* (default all-linear)"},
    {0},
};

static const llmc_option OPTIMIZER[] = {
    {"-x", "--steps", COUNT(schedule.steps, -1), "-1",
     "the run's length in steps; -1: one pass over the data"},
    {NULL, "--epochs", NUMBER(epochs, 1e-9, 1e9), NULL,
     "the run's length in passes over the data, in place of -x"},
    {NULL, "--recipe", CHOICE(recipe, "none|fast"), "none",
     "fast: tuned initial weights, rates and schedule for pretraining, with Muon"},
    {NULL, "--optimizer", CHOICE(optimizer, "adamw|muon"), "adamw",
     "muon: Muon on the blocks' matrices, and AdamW on the rest"},
    {"-l", "--learning-rate", AMOUNT(schedule.peak), "3e-4",
     "the peak rate; trained weights get 2e-5 (LoRA 2e-4), a warm-up and a decay"},
    {"-u", "--warmup-steps", COUNT(schedule.warmup, 0), "0",
     "steps over which the rate rises to its peak"},
    {"-q", "--final-lr-fraction", AMOUNT(schedule.final_fraction), "1",
     "the final rate as a fraction of the peak; 1: no decay"},
    {"-k", "--schedule", CHOICE(schedule_kind, "cosine|linear|constant|wsd|trapezoid"), "cosine",
     "how the learning rate decays"},
    {"-c", "--weight-decay", AMOUNT(weight_decay), "0",
     "decoupled weight decay, on matrices and embeddings"},
    {NULL, "--beta1", NUMBER(beta1, 0, 0.9999999), "0.9", "AdamW's decay of the first moment"},
    {NULL, "--beta2", NUMBER(beta2, 0, 0.9999999), "0.95", "AdamW's decay of the second moment"},
    {NULL, "--muon-momentum", NUMBER(muon_momentum, 1e-9, 0.9999999), "0.95",
     "Muon's decay of its momentum"},
    {NULL, "--grad-clip", AMOUNT(gradient_clip), "1", "clip the gradient to this norm; 0: off"},
    {"-sl", "--skip-loss-z", AMOUNT(loss_z_limit), "0",
     "skip an update if the loss's z-score is above this; 0: off"},
    {"-sg", "--skip-grad-z", AMOUNT(gradient_z_limit), "0",
     "skip an update if the gradient norm's z-score is above this; 0: off"},
    {NULL, "--label-smoothing", NUMBER(label_smoothing, 0, 1), "0",
     "smooth the targets in training, but not in validation"},
    {NULL, "--z-loss", AMOUNT(z_loss), "0", "add X * logsumexp(logits)^2 to the training loss"},
    {0},
};

static const llmc_option CHECKPOINTS[] = {
    {"-o", "--out", TEXT(folder, "FOLDER"), NULL,
     "the run's folder, for logs and checkpoints; the last step is always saved", LLMC_OF_PROCESS},
    {"-n", "--checkpoint-every", COUNT(retention.every, 0), "0",
     "steps between checkpoints; 0: save only at the end"},
    {"-nk", "--checkpoints-keep", COUNT(retention.keep, 0), "0",
     "keep only the newest N checkpoints; 0: keep all"},
    {"-nm", "--major-checkpoint-every", COUNT(retention.major_every, 0), "0",
     "never delete a checkpoint whose step is a multiple of N"},
    {"-y", "--resume", BOOLEAN(resume), "0",
     "resume the run in -o with its own settings; flags override them", LLMC_OF_START},
    {NULL, "--restart-data", SWITCH(restart_data), NULL,
     "let a resumed run change its data, -t or --seed; the data order restarts", LLMC_OF_START},
    {0},
};

static const llmc_option REPORTS[] = {
    {"-v", "--val-every", COUNT(validate_every, 0), "20", "steps between validations; 0: never"},
    {"-m", "--val-batches", COUNT(validation_batches, -1), "20",
     "validate on at most N micro-batches for each rank; -1: all the data"},
    {"-s", "--sample-every", COUNT(sample_every, 0), "20", "steps between samples; 0: never"},
    {"-g", "--sample-length", COUNT(sample_length, 1), "64",
     "tokens in a sample, counting the start token"},
    {"-h", "--hellaswag", BOOLEAN(hellaswag), "0", "score HellaSwag with each validation"},
    {NULL, "--hellaswag-data", PATH(hellaswag_data), "dev/data/hellaswag/hellaswag_val.bin",
     "HellaSwag's file", LLMC_OF_FILES},
    {NULL, "--print-every", COUNT(print_every, 1), "1",
     "print every Nth step; the logs still get every step"},
    {"-lg", "--log-gpu-every", COUNT(memory_every, -1), "-1",
     "print the memory in use every N steps; -1: never"},
    {NULL, "--peak-tflops", AMOUNT(peak_tflops), "0",
     "the GPU's dense bf16 peak, for MFU; 0: look it up by the GPU's name"},
    {NULL, "--profile", SWITCH(profile), NULL, "at the end, print each operation's time in a step",
     LLMC_OF_START},
    {0},
};

static const llmc_option MEMORY[] = {
    {"-r", "--recompute", INTEGER(recompute, 0, 3), "1",
     "activation checkpointing. 1: MLP activations; 2: norms too; 3: blocks"},
    {NULL, "--head", CHOICE(head, "fused|lean|full"), "fused",
     "the LM head's logits: in chunks, in small recomputed tiles, or whole"},
    {NULL, "--head-workspace", INTEGER(head_workspace, 0, 1 << 20), "0",
     "the LM head's memory limit in MiB; 0: 1024 for fused, 128 for lean"},
    {"-w", "--master-weights", BOOLEAN(master_weights), "1",
     "mixed precision: keep fp32 master weights beside the bf16 ones"},
    {NULL, "--offload", CHOICE(offload, "none|optimizer"), "none",
     "keep the master weights and the moments in host memory"},
    {0},
};

static const llmc_option COMPATIBILITY[] = {
    {"-ge", "--gelu-fusion", INTEGER(gelu_fusion, 0, 2), "0", "ignored: GELU is always fused",
     LLMC_OF_PROCESS},
    {0},
};

static const llmc_option PLANNING[] = {
    {NULL, "--gpu-memory", NUMBER(gpu_memory, 1, 1e6), NULL,
     "plan for a card of this many GB, in place of the H100", LLMC_OF_PROCESS},
    {NULL, "--json", SWITCH(json), NULL, "print one JSON object, with sizes in bytes",
     LLMC_OF_PROCESS},
    {0},
};

// The demo's defaults. Its sample is as long as a sequence, since later positions are never
// trained. The rate and its schedule are for --recipe none.
static const char DEMO_WORDS[] = "--model=" LLMC_DEMO_MODEL "\0"
                                 "--sequence-length=128\0"
                                 "--recompute=0\0"
                                 "--steps=1000\0"
                                 "--recipe=fast\0"
                                 "--learning-rate=1.5e-3\0"
                                 "--warmup-steps=100\0"
                                 "--final-lr-fraction=0.05\0"
                                 "--val-every=200\0"
                                 "--val-batches=8\0"
                                 "--sample-every=1000\0"
                                 "--sample-length=129\0"
                                 "--print-every=50";

llmc_syntax llmc_train_syntax(llmc_train_use use) {
    bool plans = use == LLMC_FOR_PLANNING;
    return (llmc_syntax){
        .usage = plans ? "llmc plan [FLAGS]" : "llmc train | train_gpt2cu | train_gpt2 [FLAGS]",
        .summary = plans ? "Shows the memory that `llmc train` would take with the same flags.\n"
                           "It reads no data, and assumes an H100 unless told otherwise."
                         : "Trains a model. With no -e and no -i it takes llm.c's default files,\n"
                           "and where those are absent it runs a small demo.",
        .groups = {{"Model and data", MODEL_AND_DATA, 0},
                   {"LoRA", LORA, 0},
                   {"Optimizer", OPTIMIZER, 0},
                   {"Checkpoints", CHECKPOINTS, 0},
                   {"Reports", REPORTS, 0},
                   {"Memory", MEMORY, 0},
                   {"Computing", llmc_compute_options, offsetof(llmc_train_flags, compute)},
                   {"Many GPUs", llmc_launch_options, offsetof(llmc_train_flags, launch)},
                   {"Accepted from llm.c", COMPATIBILITY, 0},
                   {"Planning", plans ? PLANNING : NULL, 0}}};
}

static llmc_status check(const llmc_train_flags *flags, llmc_error *error) {
    LLMC_REQUIRE(!flags->folder || *flags->folder, error, "-o is empty");
    LLMC_REQUIRE(flags->folder || !flags->retention.every, error,
                 "-n needs -o, a folder to save in");
    LLMC_REQUIRE(flags->folder || !flags->resume, error, "-y 1 needs -o, the run's folder");
    LLMC_REQUIRE(flags->step_tokens != 0, error, "-d is 0, and must be -1 or a multiple of b * t");
    return LLMC_OK;
}

// -x and --epochs are one setting: the later of the two wins, over a stored length too.
static void choose_length(llmc_train_flags *flags) {
    size_t steps = offsetof(llmc_train_flags, schedule.steps);
    size_t epochs = offsetof(llmc_train_flags, epochs);
    int steps_place = llmc_given_place(&flags->given, steps);
    int epochs_place = llmc_given_place(&flags->given, epochs);
    if (steps_place == 0 && epochs_place == 0) return;
    if (steps_place > epochs_place) {
        flags->epochs = 0;
    } else {
        flags->schedule.steps = -1;
    }
    llmc_mark_given(&flags->given, steps);
    llmc_mark_given(&flags->given, epochs);
}

llmc_arguments llmc_parse_train_flags(llmc_train_use use, int device, int argc, char **argv,
                                      llmc_train_flags *flags) {
    llmc_syntax syntax = llmc_train_syntax(use);
    *flags = (llmc_train_flags){.compute.device = device,
                                .launch = {.ranks = -1, .rank = -1, .gpus_per_node = -1}};
    llmc_arguments arguments = llmc_parse_arguments(&syntax, argc, argv, flags);
    if (arguments.finished) return arguments;
    flags->given = arguments.given;
    // To run train_gpt2 or train_gpt2cu is to choose a device.
    if (device != LLMC_USE_ANY_DEVICE) {
        llmc_mark_given(&flags->given, offsetof(llmc_train_flags, compute.device));
    }
    choose_length(flags);
    llmc_error error;
    llmc_status status = check(flags, &error);
    arguments.finished = status != LLMC_OK;
    if (arguments.finished) arguments.exit_status = llmc_exit_status(status, &error);
    return arguments;
}

// ---- What the command line left out

// The CPU computes in fp32 alone, so a stored device or precision gives way to a given one.
static void reconcile_device(llmc_train_flags *flags) {
    llmc_compute_flags *compute = &flags->compute;
    if (compute->device != LLMC_USE_CPU || compute->precision <= LLMC_PRECISION_FP32) return;
    if (!LLMC_IS_GIVEN(flags, compute.precision)) {
        compute->precision = LLMC_PRECISION_DEFAULT;
    } else if (!LLMC_IS_GIVEN(flags, compute.device)) {
        compute->device = LLMC_USE_ANY_DEVICE;
    }
}

llmc_status llmc_recall_train_flags(llmc_train_flags *flags, const llmc_buffer *stored,
                                    llmc_error *error) {
    llmc_syntax syntax = llmc_train_syntax(LLMC_FOR_TRAINING);
    if (llmc_read_words(&syntax, stored->bytes, stored->size, &flags->given, flags, error) ||
        check(flags, error)) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: in its stored settings, %s", flags->folder,
                         error->message);
    }
    reconcile_device(flags);
    flags->schedule.kind = (llmc_schedule_kind)flags->schedule_kind;
    return LLMC_OK;
}

static const char *if_present(const char *path) { return llmc_is_file(path) ? path : NULL; }

static llmc_status take_default_files(llmc_train_flags *flags, llmc_error *error) {
    const char *model = if_present("gpt2_124M_bf16.bin");
    if (!model) model = if_present("gpt2_124M.bin");
    const char *train = if_present(LLMC_DEFAULT_TRAIN_DATA);
    const char *validation = if_present(LLMC_DEFAULT_VALIDATION_DATA);
    bool names_data = flags->train_data.count || flags->validation_data.count;
    flags->is_demo = !flags->model && !names_data && !(model && train);
    if (flags->is_demo) {
        llmc_syntax syntax = llmc_train_syntax(LLMC_FOR_TRAINING);
        return llmc_read_words(&syntax, DEMO_WORDS, sizeof DEMO_WORDS, &flags->given, flags, error);
    }
    if (!flags->model) flags->model = model;
    if (!names_data && validation) flags->validation_data = (llmc_texts){{validation}, 1};
    if (!flags->train_data.count && train) flags->train_data = (llmc_texts){{train}, 1};
    return LLMC_OK;
}

static bool has_word(const llmc_buffer *words, const char *word) {
    for (size_t at = 0; at < words->size; at += strlen(words->bytes + at) + 1) {
        if (strcmp(words->bytes + at, word) == 0) return true;
    }
    return false;
}

llmc_status llmc_complete_train_flags(llmc_train_flags *flags, const llmc_buffer *stored,
                                      llmc_error *error) {
    if (stored->size) {
        LLMC_TRY(llmc_recall_train_flags(flags, stored, error));
        flags->is_demo = !flags->train_data.count && !flags->validation_data.count;
    } else {
        LLMC_TRY(take_default_files(flags, error));
    }
    flags->schedule.kind = (llmc_schedule_kind)flags->schedule_kind;
    flags->starts_recipe = flags->recipe && !has_word(stored, "--recipe=fast");
    if (flags->starts_recipe && !LLMC_IS_GIVEN(flags, optimizer)) {
        flags->optimizer = LLMC_USE_MUON;
    }
    return LLMC_OK;
}
