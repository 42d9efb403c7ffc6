// The tokenizer against ids from the tokenizers library, its decoding, and files that it refuses.
// With a folder as its argument, it writes the byte tokenizer there instead.
#include "dev/tests/scratch.h"
#include "llmc/base/common.h"
#include "llmc/io/json.h"
#include "llmc/text/tokenizer.h"

#define BYTE_LEVEL "{\"pre_tokenizer\": {\"type\": \"ByteLevel\"}, "

static llmc_error error;
static const char *const FAMILIES[] = {"gpt2",   "smollm2",          "llama3", "qwen",
                                       "llama2", "llama2-metaspace", "tekken", "gemma"};

static char *read_fixture(const char *name, const char *extension) {
    char path[256], *bytes;
    size_t size;
    snprintf(path, sizeof path, TEXT_FIXTURES "%s.%s", name, extension);
    llmc_read_file(path, LLMC_MIB, &bytes, &size, &error);
    return bytes;
}

static bool for_each_family(bool (*check)(const llmc_tokenizer *, const char *family)) {
    for (size_t i = 0; i < LLMC_COUNT(FAMILIES); i++) {
        char path[256];
        snprintf(path, sizeof path, TEXT_FIXTURES "%s.json", FAMILIES[i]);
        llmc_tokenizer *tokenizer;
        CHECK_OK(llmc_tokenizer_load(path, &tokenizer, &error));
        bool passed = check(tokenizer, FAMILIES[i]);
        llmc_tokenizer_destroy(tokenizer);
        if (!passed) printf("  with %s\n", path);
        CHECK(passed);
    }
    return true;
}

static bool check_cases(const llmc_tokenizer *tokenizer, char *row, char *expected) {
    llmc_json_document document = {0};
    llmc_ids list = {0};
    int rows = 0;
    for (char *end; (end = strchr(row, '\n')) != NULL; row = end + 1, rows++) {
        CHECK_OK(llmc_json_parse(&document, row, (size_t)(end - row), "cases", 1, &error));
        const llmc_json *text = llmc_json_get(document.root, "text");
        list.count = 0;
        CHECK_OK(llmc_tokenizer_encode(tokenizer, text->string, text->length, &list, &error));
        for (int64_t i = 0; i < list.count; i++) {
            CHECK(list.ids[i] == strtol(expected, &expected, 10));
        }
        CHECK(*expected++ == '\n');
    }
    free(list.ids);
    llmc_json_free(&document);
    return rows > 20 && *expected == '\0';
}

static bool check_ids(const llmc_tokenizer *tokenizer, const char *family) {
    char *cases = read_fixture("cases", "jsonl"), *ids = read_fixture(family, "ids");
    bool passed = cases && ids && check_cases(tokenizer, cases, ids);
    free(cases);
    free(ids);
    return passed;
}

static bool ids_equal_the_library(void) { return for_each_family(check_ids); }

static bool round_trips(const llmc_tokenizer *tokenizer, const char *text, size_t length) {
    llmc_ids list = {0};
    CHECK_OK(llmc_tokenizer_encode(tokenizer, text, length, &list, &error));
    llmc_decoder decoder = {0};
    size_t at = 0;
    for (int64_t i = 0; i <= list.count; i++) {
        size_t bytes = i < list.count ? llmc_tokenizer_decode(tokenizer, &decoder, list.ids[i])
                                      : llmc_decoder_finish(&decoder);
        CHECK(at + bytes <= length && memcmp(decoder.text, text + at, bytes) == 0);
        at += bytes;
    }
    free(list.ids);
    return at == length;
}

static bool check_stray_bytes(const llmc_tokenizer *tokenizer, const char *family) {
    static const char TEXT[] = "caf\xe9 \xff\xfe\0 \xed\xa0\x80 \xc0\xaf \x80\xcc\x81 end\xf0\x9f";
    (void)family;
    return round_trips(tokenizer, TEXT, sizeof TEXT - 1);
}

static bool stray_bytes_survive(void) { return for_each_family(check_stray_bytes); }

static bool check_long_word(const llmc_tokenizer *tokenizer, const char *family) {
    static char word[1 << 20];
    for (size_t i = 0; i < sizeof word; i++) word[i] = "theretotalcount"[i % 15];
    (void)family;
    return round_trips(tokenizer, word, sizeof word);
}

static bool a_word_of_a_megabyte_round_trips(void) { return for_each_family(check_long_word); }

static bool decoding_gives_whole_characters(void) {
    llmc_tokenizer *bytes;
    CHECK_OK(llmc_tokenizer_create_bytes(&bytes, &error));
    static const int32_t IDS[] = {'a', 0xf0, 0x9f, 0x99, 0x82, 257, -1, 256};
    static const size_t LENGTHS[] = {1, 0, 0, 0, 4, 0, 0, 13};
    llmc_decoder decoder = {0};
    for (size_t i = 0; i < LLMC_COUNT(IDS); i++) {
        CHECK(llmc_tokenizer_decode(bytes, &decoder, IDS[i]) == LENGTHS[i]);
    }
    CHECK(llmc_tokenizer_is_end(bytes, 256) && !llmc_tokenizer_is_end(bytes, -1));
    llmc_tokenizer_destroy(bytes);
    return true;
}

static bool write_byte_tokenizer(const char *folder) {
    llmc_tokenizer *bytes;
    CHECK_OK(llmc_tokenizer_create_bytes(&bytes, &error));
    const llmc_tokenizer_info *info = llmc_tokenizer_describe(bytes);
    for (int i = 0; i < info->file_count; i++) {
        char path[LLMC_PATH_BYTES];
        CHECK_OK(llmc_path_join(path, folder, info->files[i].name, &error));
        CHECK(put_bytes(path, info->files[i].bytes, info->files[i].length));
    }
    llmc_tokenizer_destroy(bytes);
    return true;
}

static bool has_ids(const char *path, int64_t vocabulary, int32_t bos, int32_t eos,
                    int32_t delimiter) {
    llmc_tokenizer *tokenizer;
    CHECK_OK(llmc_tokenizer_load(path, &tokenizer, &error));
    llmc_tokenizer_info info = *llmc_tokenizer_describe(tokenizer);
    llmc_tokenizer_destroy(tokenizer);
    return info.vocabulary == vocabulary && info.bos == bos && info.eos == eos &&
           info.delimiter == delimiter;
}

static bool special_tokens_follow_the_files(void) {
    CHECK(write_byte_tokenizer("bytes") && has_ids("bytes", LLMC_BYTE_VOCABULARY, -1, 256, 256));
    CHECK(has_ids(TEXT_FIXTURES "llama2.json", 480, 1, 2, 1));
    CHECK(has_ids(TEXT_FIXTURES "llama3.json", 485, 480, 481, 480));
    CHECK(put_text("chat/tokenizer_config.json", "{\"eos_token\": {\"content\": \"<|im_end|>\"}}"));
    llmc_tokenizer *none;
    CHECK_FAILS(llmc_tokenizer_load("chat", &none, &error), LLMC_ERROR_FILE, "holds no");
    CHECK(symlink("../" TEXT_FIXTURES "qwen.json", "chat/tokenizer.json") == 0);
    return has_ids("chat", 483, -1, 482, 480);
}

// Gemma has <s> and </s> too, but as HTML.
static bool gemma_ends_at_its_own_tokens(void) {
    enum { EOS = 1, BOS = 2, END_OF_TURN = 5, STRIKETHROUGH_END = 7 };
    CHECK(has_ids(TEXT_FIXTURES "gemma.json", 480, BOS, EOS, BOS));
    llmc_tokenizer *gemma;
    CHECK_OK(llmc_tokenizer_load(TEXT_FIXTURES "gemma.json", &gemma, &error));
    CHECK(llmc_tokenizer_is_end(gemma, END_OF_TURN));
    CHECK(!llmc_tokenizer_is_end(gemma, STRIKETHROUGH_END));
    llmc_tokenizer_destroy(gemma);
    return true;
}

// As SmolLM3's does, it has no BOS, and its EOS ends a turn.
static bool a_turn_does_not_part_documents(void) {
    CHECK(put_text("turns.json",
                   BYTE_LEVEL "\"model\": {\"vocab\": {\"a\": 0}, \"merges\": []}, "
                              "\"added_tokens\": [{\"content\": \"<|end_of_text|>\"}]}"));
    CHECK(put_text("turns/tokenizer_config.json", "{\"eos_token\": \"<|im_end|>\"}"));
    CHECK(symlink("../turns.json", "turns/tokenizer.json") == 0);
    return has_ids("turns", 3, -1, 2, 1);
}

// Token n is one letter.
static bool put_legacy(int32_t version, int32_t count, int32_t end, size_t missing_bytes) {
    static int32_t file[256 + 50257];
    memcpy(file, (int32_t[]){20240328, version, count, end}, 4 * sizeof(int32_t));
    char *at = (char *)(file + 256);
    for (int32_t id = 0; id < count; id++) {
        *at++ = 1;
        *at++ = (char)('a' + id % 26);
    }
    return put_bytes("old/gpt2_tokenizer.bin", file, 1024 + 2 * (size_t)count - missing_bytes);
}

static bool llm_c_files_decode(void) {
    CHECK(put_legacy(1, 50257, 0, 0) && has_ids("old", 50257, -1, 50256, 50256));
    CHECK(put_legacy(2, 30, 7, 0) && has_ids("old/gpt2_tokenizer.bin", 30, -1, 7, 7));
    llmc_tokenizer *tokenizer;
    CHECK_OK(llmc_tokenizer_load("old", &tokenizer, &error));
    llmc_decoder decoder = {0};
    CHECK(llmc_tokenizer_decode(tokenizer, &decoder, 29) == 1 && decoder.text[0] == 'd');
    CHECK_FAILS(llmc_tokenizer_encode(tokenizer, "a", 1, &(llmc_ids){0}, &error),
                LLMC_ERROR_UNSUPPORTED, "can only decode");
    llmc_tokenizer_destroy(tokenizer);
    CHECK(put_legacy(2, 30, 7, 1));
    CHECK_FAILS(llmc_tokenizer_load("old", &tokenizer, &error), LLMC_ERROR_DATA, "in token 29");
    CHECK(put_legacy(3, 30, 7, 0));
    CHECK_FAILS(llmc_tokenizer_load("old", &tokenizer, &error), LLMC_ERROR_DATA, "has version 3");
    return true;
}

static bool bad_files_are_named(void) {
    static const char *const CASES[][2] = {
        {"", "it is empty"},
        {"<!DOCTYPE html>", "bad.json: is not a tokenizer.json"},
        {"version https://git-lfs.github.com/spec/v1\n", "start with \"version https://git-lfs"},
        {"{\n\"model\": {", "bad.json:2"},
        {"{\"model_type\": \"gpt2\"}", "not a tokenizer.json"},
        {"{\"model\": {\"type\": \"Unigram\"}}", "Unigram"},
        {"{\"model\": {\"dropout\": 0.1}}", "dropout"},
        {"{\"model\": {}, \"normalizer\": {\"type\": \"NFKC\"}}", "normalizer (NFKC)"},
        {"{\"model\": {}, \"pre_tokenizer\": {\"type\": \"Split\"}}", "pre_tokenizer (Split)"},
        {"{\"model\": {}, \"pre_tokenizer\": {\"pattern\": {\"Regex\": \"[0-9]+\"}}}",
         "none of them: [0-9]+"},
        {BYTE_LEVEL "\"added_tokens\": [{\"content\": \"b\"}], \"model\": {\"vocab\": {\"a\": 1}, "
                    "\"merges\": []}}",
         "would share the id 1"},
        {BYTE_LEVEL "\"model\": {}}", "needs a \"vocab\""},
        {BYTE_LEVEL "\"model\": {\"vocab\": {\"a\": 9999999999}, \"merges\": []}}", "2097151"},
        {BYTE_LEVEL "\"model\": {\"vocab\": {\"a\": 0, \"b\": 0}, \"merges\": []}}", "two tokens"},
        {BYTE_LEVEL "\"model\": {\"vocab\": {\"a\": 0}, \"merges\": [\"a a\"]}}", "lacks"},
        {BYTE_LEVEL "\"model\": {\"vocab\": {\"a\": 0}, \"merges\": [[\"a\"]]}}", "not a pair"},
    };
    for (size_t i = 0; i < LLMC_COUNT(CASES); i++) {
        llmc_tokenizer *tokenizer;
        CHECK(put_text("bad.json", CASES[i][0]));
        CHECK(llmc_tokenizer_load("bad.json", &tokenizer, &error) != LLMC_OK && !tokenizer);
        CHECK(check_status(LLMC_ERROR_DATA, LLMC_ERROR_DATA, &error, CASES[i][1]));
    }
    return true;
}

static int tests(void) {
    return RUN(ids_equal_the_library) + RUN(stray_bytes_survive) +
           RUN(a_word_of_a_megabyte_round_trips) + RUN(decoding_gives_whole_characters) +
           RUN(special_tokens_follow_the_files) + RUN(gemma_ends_at_its_own_tokens) +
           RUN(a_turn_does_not_part_documents) + RUN(llm_c_files_decode) + RUN(bad_files_are_named);
}

int main(int argc, char **argv) {
    return argc > 1 ? !write_byte_tokenizer(argv[1]) : run_in_scratch_folder(tests);
}
