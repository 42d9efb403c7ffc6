// The data of `llmc train`: its files, what is held out of them, and the streams.
#include <inttypes.h>
#include <math.h>

#include "llmc/cli/train_job.h"
#include "llmc/data/format1.h"
#include "llmc/data/selection.h"

// What the checkpoint that the run resumes says of its data, or NULL.
static const char *saved_fingerprint(const llmc_train_job *job) {
    return job->resumes ? job->inputs.bundle.checkpoint.state.fingerprint : NULL;
}

static bool has_saved_data(const llmc_train_job *job) {
    const char *saved = saved_fingerprint(job);
    return saved && llmc_corpus_compare(job->train_corpus, saved, NULL) == LLMC_OK;
}

static bool validates(const llmc_train_job *job) {
    return job->flags.validate_every != 0 && job->flags.validation_batches != 0;
}

// ---- Corpora

static llmc_status open_demo_text(llmc_train_job *job, llmc_corpus_options options,
                                  llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    llmc_note("no -e or -i, and llm.c's default files are absent: a small model learns llmc's own "
              "docs and sources");
    if (!inputs->bundle.tokenizer) {
        LLMC_TRY(llmc_tokenizer_create_bytes(&inputs->bundle.tokenizer, error));
    }
    options.vocabulary = job->budget.config.vocabulary;
    options.tokenizer = inputs->bundle.tokenizer;
    return llmc_corpus_from_text(LLMC_DEMO_TEXT_NAME, (const char *)llmc_demo_text,
                                 llmc_demo_text_bytes, &options, &job->train_corpus, error);
}

static llmc_status open_files(llmc_train_job *job, llmc_corpus_options options, llmc_paths *train,
                              llmc_paths *validation, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    // With -a 1, one corpus is both trained on and validated on: that of -j, if it is given.
    bool overfits_validation = flags->overfit && flags->validation_data.count > 0;
    const llmc_texts *i = overfits_validation ? &flags->validation_data : &flags->train_data;
    const llmc_texts *j = &flags->validation_data;
    LLMC_REQUIRE(i->count > 0, error, "-i is needed, since " LLMC_DEFAULT_TRAIN_DATA " is absent");
    llmc_selection of_i = {i->items, i->count, llmc_print_notice};
    llmc_selection of_j = {j->items, flags->overfit ? 0 : j->count, llmc_print_notice};

    if (options.is_format_1) {
        LLMC_TRY(llmc_format_1_add_files(train, i->items[i->count - 1], error));
        for (int k = 0; k < of_j.count; k++) {
            LLMC_TRY(llmc_format_1_add_files(validation, j->items[k], error));
        }
    } else if (overfits_validation) {
        LLMC_TRY(llmc_select_scored_files(&of_i, train, error));
    } else {
        LLMC_TRY(llmc_select_scored_files(&of_j, validation, error));
        LLMC_TRY(llmc_select_training_files(&of_i, validation, train, error));
    }
    LLMC_TRY(llmc_open_data(&job->inputs, i, train, options, &job->train_corpus, error));
    if (validation->count == 0 || flags->overfit) return LLMC_OK;
    options.companion = job->train_corpus;
    return llmc_open_data(&job->inputs, j, validation, options, &job->validation_corpus, error);
}

static llmc_status open_corpora(llmc_train_job *job, bool is_format_1, llmc_error *error) {
    llmc_corpus_options options = {.encoding = job->flags.encoding, .is_format_1 = is_format_1};
    if (job->flags.is_demo) return open_demo_text(job, options, error);
    llmc_paths train = {.run_folder = job->flags.folder}, validation = train;
    llmc_status status = open_files(job, options, &train, &validation, error);
    llmc_paths_free(&train);
    llmc_paths_free(&validation);
    return status;
}

// A run of checkpoint format 1 reads its data as it always has, until it is given other data.
static llmc_status open_corpora_as_saved(llmc_train_job *job, llmc_error *error) {
    bool is_format_1 = llmc_is_format_1(saved_fingerprint(job));
    LLMC_TRY(open_corpora(job, is_format_1, error));
    if (!is_format_1 || !job->flags.restart_data || has_saved_data(job)) return LLMC_OK;
    llmc_corpus_close(job->train_corpus);
    llmc_corpus_close(job->validation_corpus);
    job->train_corpus = job->validation_corpus = NULL;
    return open_corpora(job, false, error);
}

static llmc_status plan_again(llmc_train_job *job, llmc_error *error) {
    llmc_config config = job->budget.config;
    LLMC_TRY(llmc_make_budget(&job->flags, &config, &job->inputs.device_info, &job->budget, error));
    return llmc_check_fit(&job->budget, error);
}

// A hundred chats fill two steps of the usual size, which is too few to learn much.
// Shorter sequences give a small fine-tune more steps, as long as every example fits.
static int64_t shrink_length(const llmc_train_job *job, int64_t longest) {
    enum { ENOUGH_STEPS = 100 };
    const llmc_train_flags *flags = &job->flags;
    const llmc_model_options *options = &job->budget.options;
    llmc_corpus_info train = llmc_corpus_describe(job->train_corpus);
    bool has_only_examples =
        train.has_only_examples &&
        (!job->validation_corpus || llmc_corpus_describe(job->validation_corpus).has_only_examples);
    bool has_free_steps = flags->schedule.steps < 0 && flags->step_tokens < 0;
    if (!has_only_examples || !has_free_steps || !llmc_job_takes_fine_tuning_defaults(job)) {
        return options->length;
    }
    double tokens = (double)train.tokens * (flags->epochs > 0 ? flags->epochs : 1);
    double enough = tokens / (double)(ENOUGH_STEPS * options->batch * options->ranks);
    int64_t length = llmc_max((int64_t)fmin(enough, (double)options->length), longest - 1);
    return llmc_min(llmc_round_up(length, LLMC_LENGTH_MULTIPLE), options->length);
}

// The memory was planned for the default -t, before the data was read.
static llmc_status fit_length_to_examples(llmc_train_job *job, llmc_error *error) {
    llmc_train_flags *flags = &job->flags;
    if (flags->length || saved_fingerprint(job)) return LLMC_OK;
    int64_t longest = llmc_corpus_describe(job->train_corpus).longest_example;
    if (job->validation_corpus && validates(job)) {
        longest = llmc_max(longest, llmc_corpus_describe(job->validation_corpus).longest_example);
    }
    const llmc_model_options *options = &job->budget.options;
    int64_t must_divide = llmc_max(flags->step_tokens, 0) / (options->batch * options->ranks);
    int64_t length = llmc_grow_length(&job->budget.config, options->length, longest, must_divide);
    if (length == options->length) length = shrink_length(job, longest);
    if (length == options->length) return LLMC_OK;
    if (length > options->length) {
        llmc_note("-t is %" PRId64 ", since the longest example has %" PRId64 " tokens", length,
                  longest);
    } else {
        llmc_note("-t is %" PRId64 ", so that these few examples give more steps", length);
    }
    flags->length = length;
    return plan_again(job, error);
}

// With examples, the KV cache holds a prompt as well as the sample.
static llmc_status make_room_for_prompts(llmc_train_job *job, llmc_error *error) {
    job->flags.samples_answer = llmc_corpus_describe(job->train_corpus).has_examples;
    return job->flags.samples_answer ? plan_again(job, error) : LLMC_OK;
}

// A resumed run keeps its split whatever its flags, so that what it trained on is never scored.
static llmc_status hold_out(llmc_train_job *job, llmc_error *error) {
    llmc_corpus *held_out = NULL;
    bool is_wanted = validates(job) && !job->validation_corpus && !job->flags.overfit;
    bool keeps_split = has_saved_data(job);
    if (keeps_split) {
        LLMC_TRY(llmc_corpus_split_as_before(job->train_corpus, saved_fingerprint(job), &held_out,
                                             error));
    } else if (is_wanted) {
        LLMC_TRY(
            llmc_corpus_hold_out(job->train_corpus, job->budget.options.length, &held_out, error));
    }
    if (is_wanted && !held_out) {
        llmc_note("%s, so there is no validation without -j",
                  keeps_split ? "this run began with nothing held out"
                              : "there is too little data to hold any out");
    }
    if (job->validation_corpus) {
        llmc_corpus_close(held_out);
    } else {
        job->validation_corpus = held_out;
    }
    return LLMC_OK;
}

// ---- Streams

static llmc_status open_streams(llmc_train_job *job, llmc_error *error) {
    const llmc_model_options *model = &job->budget.options;
    bool overfits = job->flags.overfit;
    llmc_stream_options options = {.order = overfits ? LLMC_ORDER_GROUPED : LLMC_ORDER_SHUFFLED,
                                   .length = model->length,
                                   .seed = (uint64_t)job->flags.seed,
                                   .group = model->batch * model->ranks,
                                   .document_mask = job->flags.document_mask};
    LLMC_TRY(llmc_stream_open(job->train_corpus, &options, &job->train_stream, error));
    llmc_note_cut_examples(job->train_stream, "training data", model->length);

    const llmc_corpus *scored = overfits ? job->train_corpus : job->validation_corpus;
    if (!scored || !validates(job)) return LLMC_OK;
    options.order = LLMC_ORDER_WHOLE;
    LLMC_TRY(llmc_stream_open(scored, &options, &job->validation_stream, error));
    llmc_note_cut_examples(job->validation_stream, "validation data", model->length);
    return LLMC_OK;
}

static llmc_status open_hellaswag(llmc_train_job *job, llmc_error *error) {
    if (!job->flags.hellaswag) return LLMC_OK;
    if (!llmc_is_file(job->flags.hellaswag_data)) {
        llmc_note("-h 1: %s is absent, so HellaSwag is not scored", job->flags.hellaswag_data);
        return LLMC_OK;
    }
    return llmc_hellaswag_load(job->flags.hellaswag_data, job->budget.config.vocabulary,
                               job->budget.options.length, &job->hellaswag, error);
}

llmc_status llmc_job_open_data(llmc_train_job *job, llmc_error *error) {
    llmc_bundle *bundle = &job->inputs.bundle;
    LLMC_TRY(llmc_job_fix_chat_date(job, error));
    LLMC_TRY(open_corpora_as_saved(job, error));
    LLMC_TRY(llmc_open_default_tokenizer(&job->inputs, error));
    if (bundle->tokenizer && !llmc_corpus_suits(job->train_corpus, bundle->tokenizer)) {
        // Only llm.c's file can be wrong by now, and it was opened for the samples alone.
        llmc_tokenizer_destroy(bundle->tokenizer);
        bundle->tokenizer = NULL;
    }
    LLMC_TRY(fit_length_to_examples(job, error));
    LLMC_TRY(make_room_for_prompts(job, error));
    LLMC_TRY(hold_out(job, error));
    LLMC_TRY(open_streams(job, error));
    return open_hellaswag(job, error);
}
