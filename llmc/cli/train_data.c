// The data of `llmc train`.
#include <inttypes.h>

#include "llmc/cli/train_job.h"

static llmc_status open_demo_text(llmc_train_job *job, llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    llmc_note("no -e or -i, and llm.c's default files are absent: a small model learns llmc's own "
              "docs and sources");
    if (!inputs->bundle.tokenizer) {
        LLMC_TRY(llmc_tokenizer_create_bytes(&inputs->bundle.tokenizer, error));
    }
    llmc_corpus_options options = {.vocabulary = job->budget.config.vocabulary,
                                   .tokenizer = inputs->bundle.tokenizer};
    return llmc_corpus_from_text("the demo's text", (const char *)llmc_demo_text,
                                 llmc_demo_text_bytes, &options, &job->train_corpus, error);
}

// With -a 1, one corpus is both trained on and validated on.
static llmc_status open_named_corpora(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    const char *train = flags->train_data, *validation = flags->validation_data;
    if (!train && !validation && llmc_is_file(LLMC_DEFAULT_VALIDATION_DATA)) {
        validation = LLMC_DEFAULT_VALIDATION_DATA;
    }
    if (flags->overfit && validation) {
        return llmc_open_data(&job->inputs, validation, &job->train_corpus, error);
    }
    LLMC_REQUIRE(train || llmc_is_file(LLMC_DEFAULT_TRAIN_DATA), error,
                 "-i is needed, since " LLMC_DEFAULT_TRAIN_DATA " is absent");
    LLMC_TRY(llmc_open_data(&job->inputs, train ? train : LLMC_DEFAULT_TRAIN_DATA,
                            &job->train_corpus, error));
    if (!validation) return LLMC_OK;
    return llmc_open_data(&job->inputs, validation, &job->validation_corpus, error);
}

// A micro-batch of every rank.
static int64_t sequences_at_once(const llmc_train_job *job) {
    return job->budget.options.batch * job->budget.options.ranks;
}

static llmc_status open_stream(const llmc_train_job *job, const llmc_corpus *corpus,
                               llmc_order order, llmc_stream **stream, llmc_error *error) {
    llmc_stream_options options = {.order = order,
                                   .length = job->budget.options.length,
                                   .seed = (uint64_t)job->flags.seed,
                                   .group = sequences_at_once(job),
                                   .document_mask = job->flags.document_mask};
    return llmc_stream_open(corpus, &options, stream, error);
}

// How many whole groups of `sequences` one pass over the data holds.
static int64_t groups_in_pass(const llmc_train_job *job, const llmc_corpus *corpus,
                              const llmc_stream *stream, int64_t sequences) {
    llmc_corpus_info info = llmc_corpus_describe(corpus);
    if (info.has_examples) return llmc_stream_describe(stream).epoch_sequences / sequences;
    return info.tokens / (sequences * job->budget.options.length);
}

static llmc_status open_training_stream(llmc_train_job *job, llmc_error *error) {
    llmc_order order = job->flags.overfit ? LLMC_ORDER_GROUPED : LLMC_ORDER_SHUFFLED;
    LLMC_TRY(open_stream(job, job->train_corpus, order, &job->train_stream, error));
    int64_t split = llmc_stream_describe(job->train_stream).split_examples;
    if (split > 0) {
        llmc_note("%" PRId64
                  " examples are longer than -t, so their ends train without their starts",
                  split);
    }
    if (job->schedule.steps >= 0) return LLMC_OK;
    int64_t sequences = llmc_step_sequences(&job->budget);
    job->schedule.steps = groups_in_pass(job, job->train_corpus, job->train_stream, sequences);
    if (job->schedule.steps > 0) return LLMC_OK;
    llmc_corpus_info info = llmc_corpus_describe(job->train_corpus);
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: has %" PRId64 " tokens to train on, and one step takes %" PRId64
                     ": lower -b, -t or -d, or give -x to repeat the data",
                     info.name, info.tokens, llmc_step_tokens(&job->budget));
}

static llmc_status open_validation_stream(llmc_train_job *job, llmc_error *error) {
    const llmc_corpus *corpus = job->flags.overfit ? job->train_corpus : job->validation_corpus;
    if (job->flags.validate_every == 0 || job->flags.validation_batches == 0) return LLMC_OK;
    if (!corpus) {
        llmc_note("there is too little data to hold any out, so there is no validation");
        return LLMC_OK;
    }
    LLMC_TRY(open_stream(job, corpus, LLMC_ORDER_GROUPED, &job->validation_stream, error));
    int64_t all = groups_in_pass(job, corpus, job->validation_stream, sequences_at_once(job));
    int64_t asked = job->flags.validation_batches;
    job->validation_batches = asked > 0 ? asked : llmc_max(all, 1);
    return LLMC_OK;
}

static llmc_status open_hellaswag(llmc_train_job *job, llmc_error *error) {
    if (!job->flags.hellaswag) return LLMC_OK;
    if (!llmc_is_file(LLMC_HELLASWAG_DATA)) {
        llmc_note("-h 1: " LLMC_HELLASWAG_DATA " is absent, so HellaSwag is not scored");
        return LLMC_OK;
    }
    LLMC_TRY(llmc_hellaswag_load(LLMC_HELLASWAG_DATA, job->budget.config.vocabulary,
                                 job->budget.options.length, &job->hellaswag, error));
    return LLMC_OK;
}

llmc_status llmc_job_open_data(llmc_train_job *job, llmc_error *error) {
    LLMC_TRY(llmc_bundle_open_tokenizer(&job->inputs.bundle, job->flags.tokenizer, error));
    LLMC_TRY(job->flags.is_demo ? open_demo_text(job, error) : open_named_corpora(job, error));
    LLMC_TRY(llmc_open_default_tokenizer(&job->inputs, error));
    if (!job->validation_corpus && !job->flags.overfit) {
        LLMC_TRY(llmc_corpus_hold_out(job->train_corpus, &job->validation_corpus, error));
    }
    LLMC_TRY(open_training_stream(job, error));
    LLMC_TRY(open_validation_stream(job, error));
    return open_hellaswag(job, error);
}

// ---- A step's batches. Its sequences are dealt to the ranks in turn, a micro-batch each.

static int64_t first_position(const llmc_train_job *job) {
    return job->flags.overfit ? 0 : job->state.position;
}

int64_t llmc_job_next_position(const llmc_train_job *job) {
    return job->flags.overfit ? 0 : job->state.position + llmc_step_sequences(&job->budget);
}

llmc_status llmc_job_count_targets(const llmc_train_job *job, int64_t *targets, llmc_error *error) {
    return llmc_stream_count_targets(job->train_stream, first_position(job),
                                     llmc_step_sequences(&job->budget), targets, error);
}

// Leaves in job->fetched this rank's part of the sequences that start at `position`.
static llmc_status fetch(llmc_train_job *job, int64_t position, llmc_error *error) {
    if (job->fetched.tokens && job->fetched_position == position) return LLMC_OK;
    llmc_batch batch = job->fetched = (llmc_batch){.size = sizeof batch};
    int64_t sequences = job->budget.options.batch;
    int64_t first = position + llmc_group_rank(job->group) * sequences;
    LLMC_TRY(llmc_stream_read(job->train_stream, first, sequences, &batch, error));
    job->fetched = batch;
    job->fetched_position = position;
    return LLMC_OK;
}

// A rank that cannot read its share goes on with empty batches, since the others wait for its
// gradients, and tells them afterwards.
llmc_status llmc_job_next_batch(llmc_train_job *job, int64_t micro, llmc_batch *batch,
                                llmc_error *error) {
    static const int32_t TOKEN = 0, TARGET = LLMC_IGNORE_INDEX;
    const llmc_batch empty = {sizeof empty, 1, 1, &TOKEN, .targets = &TARGET};
    if (job->read_status == LLMC_OK) {
        job->read_status = fetch(job, first_position(job) + micro * sequences_at_once(job), error);
    }
    *batch = job->read_status == LLMC_OK ? job->fetched : empty;
    return job->group ? LLMC_OK : job->read_status;
}

llmc_status llmc_job_read_ahead(llmc_train_job *job, llmc_error *error) {
    // If this read fails, the next step tries again and says why.
    fetch(job, llmc_job_next_position(job), NULL);
    return llmc_group_agree(job->group, job->read_status, error);
}
