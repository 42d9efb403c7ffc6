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
    return llmc_corpus_from_text(LLMC_DEMO_TEXT_NAME, (const char *)llmc_demo_text,
                                 llmc_demo_text_bytes, &options, &job->train_corpus, error);
}

// With -a 1, one corpus is both trained on and validated on.
static llmc_status open_named_corpora(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    const char *train = flags->train_data.items[0], *validation = flags->validation_data.items[0];
    if (flags->overfit && validation) {
        return llmc_open_data(&job->inputs, validation, &job->train_corpus, error);
    }
    LLMC_REQUIRE(train, error, "-i is needed, since " LLMC_DEFAULT_TRAIN_DATA " is absent");
    LLMC_TRY(llmc_open_data(&job->inputs, train, &job->train_corpus, error));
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

static llmc_status open_training_stream(llmc_train_job *job, llmc_error *error) {
    llmc_order order = job->flags.overfit ? LLMC_ORDER_GROUPED : LLMC_ORDER_SHUFFLED;
    LLMC_TRY(open_stream(job, job->train_corpus, order, &job->train_stream, error));
    int64_t split = llmc_stream_describe(job->train_stream).split_examples;
    if (split > 0) {
        llmc_note("%" PRId64
                  " examples are longer than -t, so their ends train without their starts",
                  split);
    }
    return LLMC_OK;
}

static llmc_status open_validation_stream(llmc_train_job *job, llmc_error *error) {
    const llmc_corpus *corpus = job->flags.overfit ? job->train_corpus : job->validation_corpus;
    if (job->flags.validate_every == 0 || job->flags.validation_batches == 0) return LLMC_OK;
    if (!corpus) {
        llmc_note("there is too little data to hold any out, so there is no validation");
        return LLMC_OK;
    }
    return open_stream(job, corpus, LLMC_ORDER_WHOLE, &job->validation_stream, error);
}

static llmc_status open_hellaswag(llmc_train_job *job, llmc_error *error) {
    if (!job->flags.hellaswag) return LLMC_OK;
    if (!llmc_is_file(job->flags.hellaswag_data)) {
        llmc_note("-h 1: %s is absent, so HellaSwag is not scored", job->flags.hellaswag_data);
        return LLMC_OK;
    }
    LLMC_TRY(llmc_hellaswag_load(job->flags.hellaswag_data, job->budget.config.vocabulary,
                                 job->budget.options.length, &job->hellaswag, error));
    return LLMC_OK;
}

llmc_status llmc_job_open_data(llmc_train_job *job, llmc_error *error) {
    LLMC_TRY(job->flags.is_demo ? open_demo_text(job, error) : open_named_corpora(job, error));
    LLMC_TRY(llmc_open_default_tokenizer(&job->inputs, error));
    if (!job->validation_corpus && !job->flags.overfit) {
        LLMC_TRY(llmc_corpus_hold_out(job->train_corpus, job->budget.options.length,
                                      &job->validation_corpus, error));
    }
    LLMC_TRY(open_training_stream(job, error));
    LLMC_TRY(open_validation_stream(job, error));
    return open_hellaswag(job, error);
}
