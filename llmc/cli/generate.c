// llmc generate: continues a prompt, and prints each token as it comes.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/output.h"
#include "llmc/cli/sampling.h"

// A longer prompt goes through the model in pieces.
enum { LONGEST_PASS = 1024 };

typedef struct settings {
    llmc_use_flags use;
    const char *prompt;
    int64_t most_tokens;
    llmc_sampling_flags sampling;
    bool ids;
} settings;

static const llmc_option OPTIONS[] = {
    {NULL, "--prompt", LLMC_TEXT(settings, prompt, "TEXT"), NULL,
     "the text to continue, or pipe it in; with neither, a document starts"},
    {NULL, "--max-tokens", LLMC_INTEGER(settings, most_tokens, 0, INT32_MAX), "128",
     "the most tokens to add"},
    {NULL, "--ids", LLMC_SWITCH(settings, ids), NULL, "print the new tokens' ids instead of text"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .usage = "llmc generate --model MODEL [--prompt TEXT] [FLAGS]",
    .summary = "Continues a prompt, up to the end token. A terminal shows the prompt too.",
    .groups = {{"Model", llmc_use_options, offsetof(settings, use)},
               {"Text", OPTIONS, 0},
               {"Sampling (default: from all tokens, at a temperature of 1)", llmc_sampling_options,
                offsetof(settings, sampling)},
               {"Computing", llmc_compute_options, offsetof(settings, use.compute)}}};

typedef struct writing {
    llmc_inputs inputs;
    llmc_buffer text;
    llmc_ids prompt;
    int64_t typed_from; // the prompt's first token that is the user's
    llmc_token_printer printer;
} writing;

static bool emit(void *user, int32_t token) {
    writing *job = user;
    bool ends = llmc_bundle_is_end(&job->inputs.bundle, token);
    if (ends && job->printer.tokenizer) return false;
    return llmc_print_token(&job->printer, token) && !ends;
}

static bool has_piped_input(void) {
    struct stat facts;
    return fstat(STDIN_FILENO, &facts) == 0 && (S_ISFIFO(facts.st_mode) || S_ISREG(facts.st_mode));
}

static llmc_status encode_prompt(writing *job, const char *text, llmc_error *error) {
    const llmc_tokenizer *tokenizer = job->inputs.bundle.tokenizer;
    const llmc_tokenizer_info *info = tokenizer ? llmc_tokenizer_describe(tokenizer) : NULL;
    bool has_text = text && *text;
    LLMC_REQUIRE(!has_text || (info && info->can_encode), error,
                 "a prompt needs a tokenizer.json, and %s has none: give --tokenizer",
                 job->inputs.bundle.checkpoint.source.path);
    int32_t first = has_text ? info->bos : llmc_start_token(&job->inputs.bundle);
    if (first >= 0 && !llmc_ids_append(&job->prompt, &first, 1)) {
        return LLMC_NO_MEMORY(error);
    }
    job->typed_from = job->prompt.count;
    if (!has_text) return LLMC_OK;
    return llmc_tokenizer_encode(tokenizer, text, strlen(text), &job->prompt, error);
}

// The decoder reads the prompt either way, since a token's text can depend on what it follows.
static void start_printing(writing *job, bool ids) {
    llmc_token_printer *printer = &job->printer;
    printer->tokenizer = ids ? NULL : job->inputs.bundle.tokenizer;
    printer->hides_controls = isatty(STDOUT_FILENO);
    for (int64_t i = job->typed_from; printer->tokenizer && i < job->prompt.count; i++) {
        if (printer->hides_controls) {
            llmc_print_token(printer, job->prompt.ids[i]);
        } else {
            llmc_tokenizer_decode(printer->tokenizer, &printer->decoder, job->prompt.ids[i]);
        }
    }
}

static llmc_status generate(const settings *s, writing *job, llmc_error *error) {
    llmc_inputs *inputs = &job->inputs;
    llmc_model_options options;
    LLMC_TRY(llmc_open_trained(inputs, &s->use, &options, error));
    LLMC_TRY(llmc_open_default_tokenizer(inputs, error));
    if (s->prompt || has_piped_input()) LLMC_TRY(llmc_read_prompt(s->prompt, &job->text, error));
    LLMC_TRY(encode_prompt(job, job->text.bytes, error));
    if (!inputs->bundle.tokenizer && !s->ids) {
        llmc_note("with no --tokenizer, the output is token ids");
    }

    int64_t context = inputs->bundle.checkpoint.source.config.max_length;
    int64_t length = job->prompt.count;
    LLMC_REQUIRE(length <= context, error,
                 "%s has %" PRId64 " tokens, and this model takes at most %" PRId64,
                 s->prompt ? "--prompt" : "the prompt", length, context);
    int64_t most = llmc_min(s->most_tokens, context - length + 1);
    if (most < s->most_tokens) llmc_note("the model's context ends after %" PRId64 " tokens", most);
    options.length = llmc_min(length, LONGEST_PASS);
    options.decode_length = length + llmc_max(most - 1, 0);
    LLMC_TRY(llmc_load_trained(inputs, &options, error));

    start_printing(job, s->ids);
    llmc_generation generation = llmc_generation_of(&s->sampling);
    generation.prompt = job->prompt.ids;
    generation.prompt_length = length;
    generation.most_tokens = most;
    generation.emit = emit;
    generation.user = job;
    llmc_status status = llmc_generate(inputs->model, &generation, error);
    llmc_finish_tokens(&job->printer);
    return status;
}

int llmc_generate_command(int argc, char **argv) {
    settings s = {.sampling = LLMC_NO_SAMPLING_FLAGS};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    writing job = {0};
    llmc_error error;
    llmc_status status = generate(&s, &job, &error);
    free(job.prompt.ids);
    llmc_buffer_free(&job.text);
    llmc_close_inputs(&job.inputs);
    return llmc_exit_status(status, &error);
}
