// llmc tokenize: text and JSONL to token shards or printed ids, and shards back to text.
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/output.h"
#include "llmc/cli/process.h"
#include "llmc/data/selection.h"
#include "llmc/data/store.h"
#include "llmc/text/input.h"

typedef struct settings {
    const char *tokenizer, *out, *encoding, *chat_date;
    bool ids, decode;
    int64_t shard_tokens;
} settings;

static const llmc_option OPTIONS[] = {
    {NULL, "--tokenizer", LLMC_TEXT(settings, tokenizer, "PATH"), NULL,
     "a tokenizer.json, a model's folder or a hub name; without it, each byte is a token"},
    {NULL, "--encoding", LLMC_TEXT(settings, encoding, "NAME"), NULL,
     "of text and rows, as iconv names it (default UTF-8)"},
    {NULL, "--chat-date", LLMC_TEXT(settings, chat_date, "YYYY-MM-DD"), NULL, LLMC_CHAT_DATE_HELP},
    {"-o", "--out", LLMC_TEXT(settings, out, "PREFIX"), NULL,
     "write the shards PREFIX_000000.bin and on, in place of any that exist"},
    {NULL, "--shard-tokens", LLMC_INTEGER(settings, shard_tokens, 1, INT32_MAX), "100000000",
     "the most tokens in one shard"},
    {NULL, "--ids", LLMC_SWITCH(settings, ids), NULL,
     "print each document's ids on a line, with no BOS or EOS"},
    {NULL, "--decode", LLMC_SWITCH(settings, decode), NULL, "print the text that shards hold"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .usage = "llmc tokenize --tokenizer PATH (--out PREFIX | --ids | --decode) INPUT...",
    .summary = "Tokenizes text and JSONL. An INPUT is a file, a folder, a glob, or - for standard "
               "input.",
    .groups = {{"Flags", OPTIONS, 0}},
    .fewest_operands = 1,
    .most_operands = INT_MAX};

static llmc_status check_output(llmc_error *error) {
    if (!ferror(stdout)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "cannot write to standard output");
}

static llmc_status print_ids(void *user, const llmc_token_run *run, llmc_error *error) {
    bool *has_printed = user;
    for (int64_t i = 0; i < run->count; i++) {
        // The digits, from the last to the first. printf would take longer than tokenizing.
        char text[16], *end = text + sizeof text, *at = end;
        for (int32_t id = run->ids[i]; id > 0 || at == end; id /= 10) *--at = (char)('0' + id % 10);
        if (*has_printed) *--at = i == 0 && run->starts_document ? '\n' : ' ';
        while (at < end) putchar_unlocked(*at++);
        *has_printed = true;
    }
    return check_output(error);
}

static llmc_status list_ids(llmc_text_job job, const llmc_paths *files, llmc_error *error) {
    job.bare = true;
    job.sink = print_ids;
    job.sink_user = &(bool){false};
    LLMC_TRY(llmc_tokenize_files(&job, files->paths, files->count, error));
    putchar('\n');
    return LLMC_OK;
}

static llmc_status write_shards(const settings *s, llmc_text_job job, const llmc_paths *files,
                                llmc_error *error) {
    LLMC_REQUIRE(*llmc_path_name(s->out), error,
                 "--out %s: a prefix ends in a name, such as --out %strain", s->out, s->out);
    static llmc_shard_writer writer;
    llmc_abandon_on_signal(&writer.staging);
    job.sink = llmc_shard_write;
    job.sink_user = &writer;
    job.progress = llmc_show_text_progress;
    job.progress_user = &(time_t){time(NULL)};
    llmc_status status =
        llmc_shard_writer_open(&writer, s->out, s->shard_tokens, job.tokenizer, files, error);
    if (status == LLMC_OK) status = llmc_tokenize_files(&job, files->paths, files->count, error);
    LLMC_TRY(llmc_shard_writer_finish(&writer, status, error));
    llmc_print_escaped(stdout, "%" PRId64 " tokens in %" PRId64 " shard%s: %s_*.bin\n",
                       writer.tokens, writer.shards, writer.shards == 1 ? "" : "s", s->out);
    return LLMC_OK;
}

// `found` is empty, and the caller frees it.
static llmc_status add_input(const settings *s, const char *pattern, llmc_paths *found,
                             llmc_paths *files, llmc_error *error) {
    LLMC_TRY(llmc_paths_add(found, pattern, LLMC_FOLDER_TEXT, error));
    LLMC_TRY(llmc_refuse_tables(pattern, found->paths, found->count, error));
    for (int64_t i = 0; i < found->count; i++) {
        llmc_shard shard;
        llmc_shard_header header;
        llmc_shard_inspect(found->paths[i], &shard, &header, NULL);
        LLMC_REQUIRE(shard.kind == LLMC_NOT_A_SHARD, error,
                     "%s: is already a token shard; --decode prints its text", found->paths[i]);
    }
    llmc_selection selection = {&pattern, 1, llmc_print_notice};
    if (s->out) LLMC_TRY(llmc_drop_held_out_files(&selection, found, error));
    for (int64_t i = 0; i < found->count; i++) {
        LLMC_TRY(llmc_paths_append(files, found->paths[i], error));
    }
    return LLMC_OK;
}

static llmc_status encode(const settings *s, const llmc_tokenizer *tokenizer,
                          const llmc_arguments *arguments, llmc_error *error) {
    llmc_paths files = {0};
    llmc_status status = LLMC_OK;
    for (int i = 0; i < arguments->operand_count && status == LLMC_OK; i++) {
        llmc_paths found = {0};
        status = add_input(s, arguments->operands[i], &found, &files, error);
        llmc_paths_free(&found);
    }
    llmc_error warning = {{0}};
    llmc_text_job job = {.tokenizer = tokenizer, .warning = &warning, .encoding = s->encoding};
    if (status == LLMC_OK) {
        status = s->ids ? list_ids(job, &files, error) : write_shards(s, job, &files, error);
    }
    if (warning.message[0]) llmc_note("warning: %s", warning.message);
    llmc_paths_free(&files);
    return status;
}

// A pipe or a file gets the exact bytes, and a terminal no control codes.
static llmc_status print_text(llmc_token_printer *printer, const llmc_corpus *corpus,
                              llmc_error *error) {
    llmc_decoder *decoder = &printer->decoder;
    uint32_t words[LLMC_SCAN_WORDS];
    for (int64_t first = 0; first < corpus->tokens; first += LLMC_SCAN_WORDS) {
        int64_t count = llmc_min(LLMC_SCAN_WORDS, corpus->tokens - first);
        LLMC_TRY(llmc_store_read(corpus->store, first, count, words, error));
        for (int64_t i = 0; i < count; i++) {
            if (words[i] & LLMC_WORD_STARTS_DOCUMENT) decoder->started = false;
            int32_t id = (int32_t)(words[i] & LLMC_WORD_ID);
            if (printer->hides_controls) {
                llmc_print_token(printer, id);
            } else {
                size_t size = llmc_tokenizer_decode(printer->tokenizer, decoder, id);
                fwrite(decoder->text, 1, size, stdout);
            }
        }
        LLMC_TRY(check_output(error));
    }
    return LLMC_OK;
}

static llmc_status decode(const llmc_tokenizer *tokenizer, const llmc_arguments *arguments,
                          llmc_error *error) {
    llmc_corpus_options options = {.vocabulary = llmc_tokenizer_describe(tokenizer)->vocabulary,
                                   .tokenizer = tokenizer};
    llmc_token_printer printer = {tokenizer, .hides_controls = isatty(STDOUT_FILENO)};
    for (int i = 0; i < arguments->operand_count; i++) {
        llmc_corpus *corpus;
        LLMC_TRY(llmc_corpus_open(arguments->operands[i], &options, &corpus, error));
        llmc_status status = print_text(&printer, corpus, error);
        llmc_corpus_close(corpus);
        LLMC_TRY(status);
    }
    if (printer.hides_controls) {
        llmc_finish_tokens(&printer);
    } else {
        fwrite(printer.decoder.text, 1, llmc_decoder_finish(&printer.decoder), stdout);
    }
    return LLMC_OK;
}

static llmc_status run(const settings *s, const llmc_arguments *arguments, llmc_error *error) {
    LLMC_REQUIRE((s->out != NULL) + s->ids + s->decode == 1, error,
                 "give exactly one of --out, --ids and --decode");
    llmc_tokenizer *tokenizer;
    LLMC_TRY(s->tokenizer ? llmc_tokenizer_load(s->tokenizer, &tokenizer, error)
                          : llmc_tokenizer_create_bytes(&tokenizer, error));
    llmc_status status = llmc_use_chat_date(tokenizer, s->chat_date, error);
    if (status == LLMC_OK) {
        status = s->decode ? decode(tokenizer, arguments, error)
                           : encode(s, tokenizer, arguments, error);
    }
    llmc_tokenizer_destroy(tokenizer);
    return status;
}

int llmc_tokenize_command(int argc, char **argv) {
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    llmc_error error;
    return llmc_exit_status(run(&s, &arguments, &error), &error);
}
