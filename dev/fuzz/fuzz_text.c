// Any bytes as a text or JSONL file, and as text whose ids no cut between threads may change.
// The first byte chooses the tokenizer. Run it from the repository's root.
#include "dev/fuzz/fuzz.h"
#include "llmc/text/documents.h"
#include "llmc/text/parts.h"

static const llmc_tokenizer *choose_tokenizer(uint8_t choice) {
    static const char *const FAMILIES[] = {"gpt2",   "smollm2",          "llama3", "qwen",
                                           "llama2", "llama2-metaspace", "tekken", "gemma"};
    static llmc_tokenizer *loaded[LLMC_COUNT(FAMILIES)];
    size_t i = choice % LLMC_COUNT(FAMILIES);
    if (loaded[i]) return loaded[i];
    llmc_buffer path = {0};
    llmc_buffer_printf(&path, "dev/tests/fixtures/text/%s.json", FAMILIES[i]);
    FUZZ_REQUIRE(llmc_tokenizer_load(path.bytes, &loaded[i], NULL) == LLMC_OK);
    llmc_buffer_free(&path);
    return loaded[i];
}

static llmc_status check_run(void *user, const llmc_token_run *run, llmc_error *error) {
    (void)error;
    for (int64_t i = 0; i < run->count; i++) {
        FUZZ_REQUIRE(run->ids[i] >= 0 && run->ids[i] < *(const int64_t *)user);
    }
    return LLMC_OK;
}

static void check_cuts(const llmc_tokenizer *tokenizer, const uint8_t *data, size_t size) {
    llmc_buffer text = {0}, whole = {0}, pieces = {0};
    llmc_buffer_append(&text, data, size);
    llmc_buffer_printf(&text, "%*s", LLMC_LONGEST_ADDED_BYTES, "."); // cuts need this much after
    llmc_encoder encoder = {0};
    const char *end = text.bytes + text.size;
    llmc_encode_piece(tokenizer, &encoder, text.bytes, end, false, &whole);
    for (const char *at = text.bytes, *cut; at < end; at = cut) {
        cut = llmc_find_cut(tokenizer, at, at, end);
        llmc_encode_piece(tokenizer, &encoder, at, cut, at > text.bytes, &pieces);
    }
    FUZZ_REQUIRE(whole.bytes && pieces.bytes && whole.size == pieces.size);
    FUZZ_REQUIRE(memcmp(whole.bytes, pieces.bytes, whole.size) == 0);
    llmc_encoder_free(&encoder);
    llmc_buffer_free(&text);
    llmc_buffer_free(&whole);
    llmc_buffer_free(&pieces);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    const llmc_tokenizer *tokenizer = choose_tokenizer(data[0] / 2);
    int64_t vocabulary = tokenizer->info.vocabulary;
    llmc_error error, warning = {{0}};
    llmc_text_job job = {tokenizer, .sink = check_run, .sink_user = &vocabulary,
                         .warning = &warning};
    char *path = (char *)fuzz_file(data[0] % 2 ? "rows.jsonl" : "text", data + 1, size - 1);
    llmc_tokenize_files(&job, &path, 1, &error);
    check_cuts(tokenizer, data + 1, size - 1);
    return 0;
}
