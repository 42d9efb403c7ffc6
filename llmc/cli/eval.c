// llmc eval: a model's loss and perplexity on every token of some data.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/inputs.h"
#include "llmc/data/stream.h"

typedef struct settings {
    llmc_use_flags use;
    const char *data;
    int64_t batch, length;
    bool document_mask, json;
} settings;

static const llmc_option OPTIONS[] = {
    {"-i", "--data", LLMC_TEXT(settings, data, "PATH"), NULL,
     "token shards, text or JSONL: a file, a folder or a glob"},
    {"-b", "--batch-size", LLMC_INTEGER(settings, batch, 1, INT32_MAX), "4", "sequences at a time"},
    {"-t", "--sequence-length", LLMC_INTEGER(settings, length, 1, INT32_MAX), NULL,
     "tokens in a sequence (default 1024, or the model's most)"},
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

static llmc_status evaluate(const settings *s, evaluation *job, llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    llmc_model_options options;
    LLMC_REQUIRE(s->data, error, "--data is needed");
    LLMC_TRY(llmc_open_trained(inputs, &s->use, &options, error));
    LLMC_TRY(llmc_choose_length(&inputs->bundle.checkpoint.source.config, s->length,
                                &options.length, error));
    LLMC_TRY(llmc_open_data(inputs, s->data, &job->corpus, error));
    llmc_stream_options order = {
        .order = LLMC_ORDER_WHOLE, .length = options.length, .document_mask = s->document_mask};
    LLMC_TRY(llmc_stream_open(job->corpus, &order, &job->stream, error));
    int64_t sequences = llmc_stream_describe(job->stream).epoch_sequences;
    options.batch = llmc_min(s->batch, sequences);
    LLMC_TRY(llmc_load_trained(inputs, &options, error));
    llmc_score total = {.size = sizeof total};
    for (int64_t first = 0; first < sequences; first += options.batch) {
        llmc_batch batch = {.size = sizeof batch};
        llmc_score score = {.size = sizeof score};
        int64_t count = llmc_min(options.batch, sequences - first);
        LLMC_TRY(llmc_stream_read(job->stream, first, count, &batch, error));
        LLMC_TRY(llmc_model_evaluate(inputs->model, &batch, &score, NULL, error));
        total.loss_sum += score.loss_sum;
        total.counted_tokens += score.counted_tokens;
    }
    return print_score(s, &total, error);
}

int llmc_eval_command(int argc, char **argv) {
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    evaluation job = {0};
    llmc_error error;
    llmc_status status = evaluate(&s, &job, &error);
    llmc_stream_close(job.stream);
    llmc_corpus_close(job.corpus);
    llmc_close_inputs(&job.inputs);
    return llmc_exit_status(status, &error);
}
