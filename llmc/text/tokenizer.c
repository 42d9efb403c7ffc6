// Finds a tokenizer's files, and puts the tokenizer together from them.
#include <unistd.h>

#include "llmc/base/file.h"
#include "llmc/io/chat_templates.h"
#include "llmc/io/hub.h"
#include "llmc/io/magic.h"
#include "llmc/text/chat/chat.h"

#define MAIN_FILE "tokenizer.json"
#define CONFIG_FILE "tokenizer_config.json"
#define SPECIAL_FILE "special_tokens_map.json"
#define ADDED_FILE "added_tokens.json"
#define TEMPLATE_FILE "chat_template.jinja"
#define LEGACY_FILE "gpt2_tokenizer.bin"
#define END_OF_TEXT "<|endoftext|>"

enum { MAIN_FILE_MIB = 128, SIDE_FILE_MIB = 16 };

static llmc_named_bytes *add_file(llmc_tokenizer *tokenizer, const char *name) {
    llmc_named_bytes *file = &tokenizer->info.files[tokenizer->info.file_count++];
    file->name = name;
    return file;
}

static llmc_named_bytes *find_file(llmc_tokenizer *tokenizer, const char *name) {
    for (int i = 0; i < tokenizer->info.file_count; i++) {
        if (strcmp(tokenizer->info.files[i].name, name) == 0) return &tokenizer->info.files[i];
    }
    return NULL;
}

// Takes over the buffer, in place of any file of that name.
static llmc_status put_made_file(llmc_tokenizer *tokenizer, const char *name, llmc_buffer *text,
                                 llmc_error *error) {
    llmc_named_bytes *file = find_file(tokenizer, name);
    if (!file) file = add_file(tokenizer, name);
    free(file->bytes);
    *file = (llmc_named_bytes){name, text->bytes, text->size};
    return llmc_buffer_status(text, error);
}

// Leaves the document empty when the tokenizer has no such file.
static llmc_status parse_file(llmc_tokenizer *tokenizer, const char *name,
                              llmc_json_document *document, llmc_error *error) {
    const llmc_named_bytes *file = find_file(tokenizer, name);
    if (!file) return LLMC_OK;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(path, error, "%s", tokenizer->info.name));
    if (file != tokenizer->info.files) {
        LLMC_TRY(llmc_path_parent(path, path, error));
        LLMC_TRY(llmc_path_join(path, path, name, error));
    }
    return llmc_json_parse_file(document, file->bytes, file->length, path, error);
}

static void choose_special_ids(llmc_tokenizer *tokenizer, int32_t eos) {
    // Of a document, and then of a turn.
    static const char *const ENDS[] = {END_OF_TEXT,  "<|end_of_text|>", "<eos>",
                                       "</s>",       "<|im_end|>",      "<|eot_id|>",
                                       "<|eom_id|>", "<end_of_turn>"};
    _Static_assert(LLMC_COUNT(ENDS) + 2 <= LLMC_MAX_END_TOKENS, "a chat template adds up to two");
    for (size_t i = 0; i < LLMC_COUNT(ENDS); i++) {
        llmc_added_token token = llmc_added_by_text(tokenizer, ENDS[i]);
        bool is_html = !token.is_special && strcmp(ENDS[i], "</s>") == 0; // as in Gemma's
        if (token.id >= 0 && !is_html) tokenizer->end_ids[tokenizer->end_count++] = token.id;
    }
    llmc_tokenizer_info *info = &tokenizer->info;
    info->eos = eos < 0 && tokenizer->end_count > 0 ? tokenizer->end_ids[0] : eos;
    // A chat model's EOS ends a turn, but its documents were still parted by an end of text.
    const int32_t delimiters[] = {info->bos, llmc_added_by_text(tokenizer, END_OF_TEXT).id,
                                  llmc_added_by_text(tokenizer, "<|end_of_text|>").id, info->eos};
    for (size_t i = 0; i < LLMC_COUNT(delimiters) && info->delimiter < 0; i++) {
        info->delimiter = delimiters[i];
    }
}

// A config must name the tokenizer's class, or transformers rebuilds the tokenizer as that of the
// model's family. This gives the files one that does.
static llmc_status complete_config(llmc_tokenizer *tokenizer, const llmc_json *config,
                                   llmc_error *error) {
    if (llmc_json_get(config, "tokenizer_class")) return LLMC_OK;
    llmc_buffer text = {0};
    llmc_write_tokenizer_config(tokenizer, config, &text);
    return put_made_file(tokenizer, CONFIG_FILE, &text, error);
}

typedef struct documents {
    llmc_json_document main, config, special, added;
} documents;

static llmc_status read_documents(llmc_tokenizer *tokenizer, documents *d, llmc_error *error) {
    LLMC_TRY(parse_file(tokenizer, MAIN_FILE, &d->main, error));
    LLMC_TRY(parse_file(tokenizer, CONFIG_FILE, &d->config, error));
    LLMC_TRY(parse_file(tokenizer, SPECIAL_FILE, &d->special, error));
    LLMC_TRY(parse_file(tokenizer, ADDED_FILE, &d->added, error));
    llmc_tokenizer_json json = {d->main.root, d->config.root, d->special.root, d->added.root};
    LLMC_TRY(llmc_read_pipeline(tokenizer, json.main, error));
    LLMC_TRY(llmc_read_tokenizer_settings(tokenizer, json.config, error));
    LLMC_TRY(llmc_read_vocabulary(tokenizer, &json, error));
    if (tokenizer->info.bos >= tokenizer->info.vocabulary) {
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_DATA, error, "%s",
                                  "the post_processor's first token is beyond the vocabulary");
    }
    tokenizer->info.can_encode = true;
    tokenizer->info.pad = llmc_named_token_id(tokenizer, &json, "pad_token");
    choose_special_ids(tokenizer, llmc_named_token_id(tokenizer, &json, "eos_token"));
    LLMC_TRY(llmc_chat_template_load(tokenizer, &json, find_file(tokenizer, TEMPLATE_FILE), error));
    return complete_config(tokenizer, json.config, error);
}

static llmc_status read_json_files(llmc_tokenizer *tokenizer, llmc_error *error) {
    documents d = {0};
    llmc_status status = read_documents(tokenizer, &d, error);
    llmc_json_free(&d.main);
    llmc_json_free(&d.config);
    llmc_json_free(&d.special);
    llmc_json_free(&d.added);
    return status;
}

// Leaves `file` empty if the folder has none of that name.
static llmc_status read_side_file(const char *folder, const char *name, llmc_buffer *file,
                                  llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    if (!llmc_is_file(path)) return LLMC_OK;
    LLMC_TRY(llmc_read_file(path, SIDE_FILE_MIB * LLMC_MIB, &file->bytes, &file->size, error));
    file->capacity = file->size + 1;
    return LLMC_OK;
}

static llmc_status read_side_files(llmc_tokenizer *tokenizer, llmc_error *error) {
    static const char *const NAMES[] = {CONFIG_FILE, TEMPLATE_FILE, SPECIAL_FILE, ADDED_FILE};
    llmc_buffer files[LLMC_COUNT(NAMES)] = {0}, *config = &files[0], *template = &files[1];
    char folder[LLMC_PATH_BYTES];
    llmc_status status = llmc_path_parent(folder, tokenizer->info.name, error);
    for (size_t i = 0; i < LLMC_COUNT(NAMES) && status == LLMC_OK; i++) {
        status = read_side_file(folder, NAMES[i], &files[i], error);
    }
    if (status == LLMC_OK) status = llmc_fold_chat_templates(folder, config, template, error);
    for (size_t i = 0; i < LLMC_COUNT(NAMES); i++) {
        if (!files[i].bytes) continue;
        *add_file(tokenizer, NAMES[i]) =
            (llmc_named_bytes){NAMES[i], files[i].bytes, files[i].size};
    }
    return status;
}

static llmc_status read_files(llmc_tokenizer *tokenizer, llmc_error *error) {
    const char *path = tokenizer->info.name;
    llmc_named_bytes *file = add_file(tokenizer, MAIN_FILE);
    LLMC_TRY(llmc_read_file(path, MAIN_FILE_MIB * LLMC_MIB, &file->bytes, &file->length, error));
    llmc_file_start start = llmc_start_of(file->bytes, file->length);
    if (start.words[0] == LLMC_LEGACY_TOKENIZER_MAGIC) {
        file->name = LEGACY_FILE;
        return llmc_read_legacy_vocabulary(tokenizer, file, error);
    }
    if (file->bytes[strspn(file->bytes, " \t\r\n\xef\xbb\xbf")] != '{') {
        return llmc_refuse_start(path, &start, file->length,
                                 "a tokenizer.json or llm.c's tokenizer file", error);
    }
    if (strcmp(llmc_path_name(path), MAIN_FILE) == 0) LLMC_TRY(read_side_files(tokenizer, error));
    return read_json_files(tokenizer, error);
}

static llmc_status make_byte_files(llmc_tokenizer *tokenizer, llmc_error *error) {
    static const char BYTE_LEVEL[] = "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, "
                                     "\"trim_offsets\": false, \"use_regex\": true}";
    llmc_buffer text = {0};
    llmc_buffer_printf(&text,
                       "{\"version\": \"1.0\",\n\"added_tokens\": [{\"id\": 256, \"content\": "
                       "\"" END_OF_TEXT "\", \"single_word\": false, \"lstrip\": false, "
                       "\"rstrip\": false, \"normalized\": false, \"special\": true}],\n"
                       "\"pre_tokenizer\": %s,\n\"decoder\": %s,\n"
                       "\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {",
                       BYTE_LEVEL, BYTE_LEVEL);
    for (int byte = 0; byte < 256; byte++) {
        llmc_buffer_printf(&text, "\"\\u%04x\": %d, ", llmc_byte_character((uint8_t)byte), byte);
    }
    llmc_buffer_printf(&text, "\"" END_OF_TEXT "\": 256}}}\n");
    LLMC_TRY(put_made_file(tokenizer, MAIN_FILE, &text, error));
    return read_json_files(tokenizer, error);
}

static llmc_status create(const char *name, llmc_status (*fill)(llmc_tokenizer *, llmc_error *),
                          llmc_tokenizer **tokenizer, llmc_error *error) {
    llmc_tokenizer *made = calloc(1, sizeof *made);
    if (!made) return LLMC_NO_MEMORY(error);
    made->info = (llmc_tokenizer_info){
        .name = strdup(name), .bos = -1, .eos = -1, .pad = -1, .delimiter = -1};
    llmc_status status = made->info.name ? fill(made, error) : LLMC_NO_MEMORY(error);
    if (status == LLMC_OK) {
        *tokenizer = made;
    } else {
        llmc_tokenizer_destroy(made);
    }
    return status;
}

static bool find_in_folder(const char *folder, char *path) {
    return (llmc_path_join(path, folder, MAIN_FILE, NULL) == LLMC_OK && llmc_is_file(path)) ||
           (llmc_path_join(path, folder, LEGACY_FILE, NULL) == LLMC_OK && llmc_is_file(path));
}

llmc_status llmc_resolve_tokenizer(char *path, const char *name, llmc_error *error) {
    if (access(name, F_OK) == 0 || !llmc_is_hub_name(name) || llmc_ends_with(name, ".json") ||
        llmc_ends_with(name, ".bin")) {
        return llmc_path_format(path, error, "%s", name);
    }
    LLMC_TRY(llmc_find_in_hub_cache(path, name, error));
    if (path[0]) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: is not a file, a folder, or a model in the hub cache; to "
                     "download a model, run: data/download_model.sh %s",
                     name, name);
}

llmc_status llmc_tokenizer_load(const char *path, llmc_tokenizer **tokenizer, llmc_error *error) {
    LLMC_REQUIRE(path && tokenizer, error, "path or tokenizer is NULL");
    *tokenizer = NULL;
    char found[LLMC_PATH_BYTES], inside[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_resolve_tokenizer(found, path, error));
    if (!llmc_is_folder(found)) return create(found, read_files, tokenizer, error);
    if (find_in_folder(found, inside)) return create(inside, read_files, tokenizer, error);
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: holds no " MAIN_FILE "; transformers writes one with "
                     "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
                     found);
}

llmc_status llmc_tokenizer_create_bytes(llmc_tokenizer **tokenizer, llmc_error *error) {
    *tokenizer = NULL;
    return create("the built-in byte tokenizer", make_byte_files, tokenizer, error);
}

void llmc_tokenizer_destroy(llmc_tokenizer *tokenizer) {
    if (!tokenizer) return;
    for (int i = 0; i < tokenizer->info.file_count; i++) free(tokenizer->info.files[i].bytes);
    free(tokenizer->info.name);
    llmc_bpe_free(&tokenizer->bpe);
    llmc_buffer_free(&tokenizer->raw_added.nodes);
    llmc_buffer_free(&tokenizer->normalized_added.nodes);
    llmc_buffer_free(&tokenizer->all_added.nodes);
    llmc_chat_template_free(tokenizer->chat);
    free(tokenizer);
}

const llmc_tokenizer_info *llmc_tokenizer_describe(const llmc_tokenizer *tokenizer) {
    return &tokenizer->info;
}
