#include "llmc/cli/inputs.h"

#include <inttypes.h>
#include <time.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/utf8.h"
#include "llmc/cli/output.h"
#include "llmc/io/presets.h"
#include "llmc/text/chat/chat.h"
#include "llmc/text/unicode.h"

#define LEGACY_TOKENIZER "gpt2_tokenizer.bin"
#define RECORD_FILE "llmc_tokenizer.json"

enum { DEFAULT_LENGTH = 1024 };

void llmc_close_inputs(llmc_inputs *inputs) {
    llmc_model_destroy(inputs->model);
    llmc_device_close(inputs->device);
    llmc_bundle_clear(&inputs->bundle);
}

llmc_status llmc_choose_length(const llmc_config *config, int64_t asked, int64_t *length,
                               llmc_error *error) {
    LLMC_REQUIRE(asked <= config->max_length, error,
                 "-t is %" PRId64 ", and this model takes at most %" PRId64 " tokens", asked,
                 config->max_length);
    *length = asked ? asked : llmc_min(DEFAULT_LENGTH, config->max_length);
    return LLMC_OK;
}

// ---- A tokenizer and data

llmc_status llmc_open_default_tokenizer(llmc_inputs *inputs, llmc_error *error) {
    bool is_gpt2 = inputs->bundle.checkpoint.source.config.vocabulary == LLMC_GPT2_VOCABULARY;
    if (inputs->bundle.tokenizer || !is_gpt2 || !llmc_is_file(LEGACY_TOKENIZER)) return LLMC_OK;
    return llmc_bundle_open_tokenizer(&inputs->bundle, LEGACY_TOKENIZER, error);
}

// A model that learns from shards alone has no tokenizer to save. It keeps their record of theirs.
llmc_status llmc_keep_tokenizer_record(llmc_inputs *inputs, const llmc_corpus *corpus,
                                       llmc_error *error) {
    llmc_bundle *bundle = &inputs->bundle;
    llmc_tokenizer_record record = llmc_corpus_describe(corpus).tokenizer;
    if (bundle->tokenizer || !record.path) return LLMC_OK;
    const llmc_model_source *source = &bundle->checkpoint.source;
    if (!source->has_weights && record.delimiter >= 0 &&
        record.delimiter < source->config.vocabulary) {
        bundle->tokens.bos = bundle->tokens.eos[0] = record.delimiter;
        bundle->tokens.eos_count = 1;
    }
    char text[96];
    snprintf(text, sizeof text, "{\"vocab_size\": %" PRId64 ", \"hash\": \"%016" PRIx64 "\"}\n",
             record.vocabulary, record.hash);
    return llmc_companions_set(&bundle->companions, RECORD_FILE, text, strlen(text), error);
}

static llmc_status check_tokenizer_record(const llmc_model_source *source,
                                          llmc_tokenizer_record data, llmc_error *error) {
    // An adapter that has no record takes its base's.
    bool has_own = llmc_has_file(source->path, RECORD_FILE);
    const char *folder = has_own ? source->path : source->tokenizer_folder;
    if (!data.path || !*folder || !llmc_has_file(folder, RECORD_FILE)) return LLMC_OK;
    char path[LLMC_PATH_BYTES];
    llmc_json_document kept = {0};
    LLMC_TRY(llmc_path_join(path, folder, RECORD_FILE, error));
    llmc_status status = llmc_json_load(&kept, path, LLMC_MIB, error);
    if (status == LLMC_OK &&
        strtoull(llmc_json_string(llmc_json_get(kept.root, "hash"), ""), NULL, 16) != data.hash) {
        status = LLMC_FAIL(error, LLMC_ERROR_DATA,
                           "%s: was made with another tokenizer, of %" PRId64
                           " tokens, than the shards that %s learned from, of %" PRId64
                           ". Tokenize it again, or give its own with --tokenizer",
                           data.path, data.vocabulary, source->path,
                           llmc_json_integer(llmc_json_get(kept.root, "vocab_size"), 0));
    }
    llmc_json_free(&kept);
    return status;
}

// Small files are done before a bar could be read.
static void show_progress(void *user, int64_t done_bytes, int64_t total_bytes, int64_t tokens) {
    if (llmc_max(done_bytes, total_bytes) < (int64_t)(4 * LLMC_MIB)) return;
    llmc_show_text_progress(user, done_bytes, total_bytes, tokens);
}

llmc_status llmc_open_data(llmc_inputs *inputs, const llmc_texts *patterns, llmc_paths *files,
                           llmc_corpus_options options, llmc_corpus **corpus, llmc_error *error) {
    const llmc_model_source *source = &inputs->bundle.checkpoint.source;
    llmc_error name;
    llmc_set_message(&name, "%s%s", patterns->count ? patterns->items[0] : files->paths[0],
                     !patterns->count && files->count > 1 ? ", ..." : "");
    for (int i = 1; i < patterns->count; i++) {
        llmc_set_message(&name, "%s, %s", name.message, patterns->items[i]);
    }
    options.vocabulary = source->config.vocabulary;
    options.tokenizer = inputs->bundle.tokenizer;
    options.progress = show_progress;
    options.user = &(time_t){time(NULL)};
    LLMC_TRY(llmc_corpus_from_files(name.message, files, &options, corpus, error));
    llmc_corpus_info info = llmc_corpus_describe(*corpus);
    if (info.warning) llmc_note("warning: %s", info.warning);
    if (inputs->bundle.tokenizer) return LLMC_OK;
    if (!info.has_text) return check_tokenizer_record(source, info.tokenizer, error);
    if (source->config.vocabulary != LLMC_BYTE_VOCABULARY) {
        LLMC_REQUIRE(!source->has_weights, error,
                     "%s is text, and %s comes with no tokenizer: give --tokenizer", info.name,
                     source->path);
        llmc_note("with no --tokenizer, text is read as bytes, for which --vocab-size %d is enough",
                  LLMC_BYTE_VOCABULARY);
    }
    return llmc_tokenizer_create_bytes(&inputs->bundle.tokenizer, error);
}

int64_t llmc_grow_length(const llmc_config *config, int64_t length, int64_t longest,
                         int64_t must_divide) {
    int64_t needed = longest - 1; // an example's last token is only a target
    if (needed <= length) return length;
    if (!must_divide) {
        return llmc_min(llmc_round_up(needed, LLMC_LENGTH_MULTIPLE), config->max_length);
    }
    int64_t limit = llmc_min(must_divide, config->max_length);
    for (int64_t longer = length + 1; longer <= limit && length < needed; longer++) {
        if (must_divide % longer == 0) length = longer;
    }
    return length;
}

void llmc_note_cut_examples(const llmc_stream *stream, const char *name, int64_t length) {
    int64_t count = llmc_stream_describe(stream).split_examples;
    if (count == 0) return;
    llmc_note("%s: %" PRId64 " %s longer than -t %" PRId64
              " and cut, so that the end is predicted without the start",
              name, count, count == 1 ? "example is" : "examples are", length);
}

llmc_status llmc_use_chat_date(llmc_tokenizer *tokenizer, const char *date, llmc_error *error) {
    LLMC_REQUIRE(!date || llmc_chat_set_date(tokenizer, date), error,
                 "--chat-date is %s; it must be a day, as YYYY-MM-DD", date);
    return LLMC_OK;
}

// ---- A prompt

llmc_status llmc_read_prompt(const char *flag, llmc_buffer *text, llmc_error *error) {
    llmc_buffer_printf(text, "%s", flag ? flag : "");
    if (flag) return llmc_buffer_status(text, error);
    char block[4096];
    for (size_t size; !text->failed && (size = fread(block, 1, sizeof block, stdin)) > 0;) {
        size_t mark = text->size == 0 ? llmc_utf8_bom_length(block, size) : 0;
        llmc_buffer_append(text, block + mark, size - mark);
        if (text->size <= LLMC_MAX_UNCUT_BYTES) continue;
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "standard input: is over the limit of 64 MiB");
    }
    LLMC_TRY(llmc_buffer_status(text, error));
    if (ferror(stdin)) return LLMC_FAIL(error, LLMC_ERROR_FILE, "standard input: cannot be read");
    const char *end = text->bytes + text->size;
    if (llmc_find_invalid_utf8(text->bytes, end) < end || strlen(text->bytes) < text->size) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "standard input: is not UTF-8 text; convert it with iconv");
    }
    if (llmc_ends_with(text->bytes, "\n")) {
        text->size -= llmc_ends_with(text->bytes, "\r\n") ? 2 : 1;
    }
    text->bytes[text->size] = '\0';
    return LLMC_OK;
}

// ---- A trained model

const llmc_option llmc_use_options[] = {
    {"-e", "--model", LLMC_TEXT(llmc_use_flags, model, "MODEL"), NULL,
     "a run folder, a Hugging Face folder or hub name, or an llm.c .bin"},
    {NULL, "--tokenizer", LLMC_TEXT(llmc_use_flags, tokenizer, "PATH"), NULL,
     "in place of the model's own"},
    {0},
};

llmc_status llmc_open_trained(llmc_inputs *inputs, const llmc_use_flags *flags,
                              llmc_model_options *options, llmc_error *error) {
    LLMC_REQUIRE(flags->model, error, "--model is needed");
    llmc_bundle_options files = {sizeof files, flags->tokenizer, llmc_print_notice};
    LLMC_TRY(llmc_bundle_fill(&inputs->bundle, flags->model, &files, error));
    LLMC_REQUIRE(inputs->bundle.checkpoint.source.has_weights, error,
                 "--model %s is a shape with no weights: give a trained model", flags->model);
    LLMC_TRY(llmc_open_device(&flags->compute, &inputs->device, &inputs->device_info, error));
    LLMC_TRY(llmc_start_model_options(&flags->compute, &inputs->device_info,
                                      &inputs->bundle.checkpoint.source.config, options, error));
    options->inference_only = true;
    return LLMC_OK;
}

llmc_status llmc_load_trained(llmc_inputs *inputs, const llmc_model_options *options,
                              llmc_error *error) {
    const llmc_model_source *source = &inputs->bundle.checkpoint.source;
    LLMC_TRY(llmc_model_create(inputs->device, &source->config, options, &inputs->model, error));
    return llmc_model_load(inputs->model, &inputs->bundle, error);
}
