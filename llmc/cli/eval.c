// llmc eval: a model's loss and perplexity on every token of some data.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/output.h"
#include "llmc/data/selection.h"

typedef struct settings {
    llmc_use_flags use;
    llmc_texts data;
    const char *encoding, *chat_date;
    int64_t batch, length;
    bool document_mask, json;
} settings;

static const llmc_option OPTIONS[] = {
    {"-i", "--data", LLMC_PATHS(settings, data), NULL,
     "token shards, text or JSONL: a file, a folder or a glob; it may be repeated"},
    {NULL, "--encoding", LLMC_TEXT(settings, encoding, "NAME"), NULL,
     "of text and rows, as iconv names it (default UTF-8)"},
    {NULL, "--chat-date", LLMC_TEXT(settings, chat_date, "YYYY-MM-DD"), NULL, LLMC_CHAT_DATE_HELP},
    {"-b", "--batch-size", LLMC_INTEGER(settings, batch, 1, INT32_MAX), "4", "sequences at a time"},
    {"-t", "--sequence-length", LLMC_INTEGER(settings, length, 1, INT32_MAX), NULL,
     "tokens in a sequence (default 1024 or the longest example, within the model's context)"},
    {NULL, "--document-mask", LLMC_SWITCH(settings, document_mask), NULL,
     "keep documents from attending to each other"},
    {NULL, "--json", LLMC_SWITCH(settings, json), NULL, "print one JSON object"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .usage = "llmc eval --model MODEL --data PATH [FLAGS]",
    .summary = "Prints a model's mean loss and perplexity. Each target in the data counts once.",
    .groups = {{"Model", llmc_use_options, offsetof(settings, use)},
               {"Data", OPTIONS, 0},
               {"Computing", llmc_compute_options, offsetof(settings, use.compute)}}};

typedef struct evaluation {
    llmc_inputs inputs;
    llmc_paths files;
    llmc_corpus *corpus;
    llmc_stream *stream;
} evaluation;

static llmc_status print_score(const settings *s, const llmc_score *score, llmc_error *error) {
    double loss = score->counted_tokens > 0 ? score->loss_sum / (double)score->counted_tokens : 0;
    if (!isfinite(loss)) {
        return LLMC_FAIL(error, LLMC_ERROR_NUMERIC, "%s: its loss is not finite", s->use.model);
    }
    if (!s->json) {
        printf("loss %f | perplexity %.4f | %" PRId64 " tokens\n", loss, exp(loss),
               score->counted_tokens);
        return LLMC_OK;
    }
    llmc_buffer perplexity = {0}; // null if it overflows
    llmc_json_write_number(&perplexity, exp(loss));
    llmc_status status = llmc_buffer_status(&perplexity, error);
    if (status == LLMC_OK) {
        printf("{\"loss\": %.17g, \"perplexity\": %s, \"tokens\": %" PRId64 "}\n", loss,
               perplexity.bytes, score->counted_tokens);
    }
    llmc_buffer_free(&perplexity);
    return status;
}

// Opens the data, and sets the length of a sequence for it.
static llmc_status open_data(const settings *s, evaluation *job, int64_t *length,
                             llmc_error *error) {
    const llmc_config *config = &job->inputs.bundle.checkpoint.source.config;
    LLMC_TRY(llmc_choose_length(config, s->length, length, error));
    llmc_selection selection = {s->data.items, s->data.count, llmc_print_notice};
    LLMC_TRY(llmc_select_scored_files(&selection, &job->files, error));
    llmc_corpus_options reading = {.encoding = s->encoding};
    LLMC_TRY(llmc_open_data(&job->inputs, &s->data, &job->files, reading, &job->corpus, error));
    llmc_corpus_info info = llmc_corpus_describe(job->corpus);
    if (!s->length) *length = llmc_grow_length(config, *length, info.longest_example, 0);
    llmc_stream_options order = {
        .order = LLMC_ORDER_WHOLE, .length = *length, .document_mask = s->document_mask};
    LLMC_TRY(llmc_stream_open(job->corpus, &order, &job->stream, error));
    llmc_note_cut_examples(job->stream, info.name, *length);
    return LLMC_OK;
}

static llmc_status add_batch(evaluation *job, int64_t first, int64_t count, llmc_score *total,
                             llmc_error *error) {
    llmc_batch batch = {.size = sizeof batch};
    llmc_score score = {.size = sizeof score};
    LLMC_TRY(llmc_stream_read(job->stream, first, count, &batch, error));
    LLMC_TRY(llmc_model_evaluate(job->inputs.model, &batch, &score, NULL, error));
    total->loss_sum += score.loss_sum;
    total->counted_tokens += score.counted_tokens;
    return LLMC_OK;
}

static llmc_status evaluate(const settings *s, evaluation *job, llmc_error *error) {
    llmc_model_options options;
    LLMC_REQUIRE(s->data.count > 0, error, "--data is needed");
    LLMC_TRY(llmc_open_trained(&job->inputs, &s->use, &options, error));
    LLMC_TRY(llmc_use_chat_date(job->inputs.bundle.tokenizer, s->chat_date, error));
    LLMC_TRY(open_data(s, job, &options.length, error));
    int64_t sequences = llmc_stream_describe(job->stream).epoch_sequences;
    options.batch = llmc_min(s->batch, sequences);
    LLMC_TRY(llmc_load_trained(&job->inputs, &options, error));

    llmc_score total = {.size = sizeof total};
    llmc_progress progress = {0};
    llmc_status status = LLMC_OK;
    for (int64_t first = 0; first < sequences && status == LLMC_OK; first += options.batch) {
        llmc_progress_show_scoring(&progress, first, sequences);
        status = add_batch(job, first, llmc_min(options.batch, sequences - first), &total, error);
    }
    llmc_progress_clear(&progress);
    return status == LLMC_OK ? print_score(s, &total, error) : status;
}

int llmc_eval_command(int argc, char **argv) {
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    evaluation job = {0};
    llmc_error error;
    llmc_status status = evaluate(&s, &job, &error);
    llmc_paths_free(&job.files);
    llmc_stream_close(job.stream);
    llmc_corpus_close(job.corpus);
    llmc_close_inputs(&job.inputs);
    return llmc_exit_status(status, &error);
}
