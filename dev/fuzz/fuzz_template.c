// Any bytes as a chat template. What follows a NUL, if there is one, is the row that it renders.
// Run it from the repository's root.
#include "dev/fuzz/fuzz.h"
#include "llmc/text/chat/chat.h"

static const char ROW[] =
    "{\"tools\": [{\"function\": {\"name\": \"f\", \"limits\": [1.5, -2, null, true]}}], "
    "\"messages\": [{\"role\": \"system\", \"content\": \" S\\u00e9 \"}, "
    "{\"role\": \"user\", \"content\": \"Q<|im_end|>\"}, "
    "{\"role\": \"assistant\", \"tool_calls\": [{\"function\": {\"arguments\": \"{}\"}}]}, "
    "{\"role\": \"tool\", \"content\": \"3\"}, "
    "{\"role\": \"assistant\", \"content\": \"<think>R</think>A\"}]}";

static llmc_status check_piece(void *user, const llmc_chat_piece *piece, llmc_error *error) {
    (void)error;
    const llmc_tokenizer *tokenizer = user;
    FUZZ_REQUIRE(piece->id < tokenizer->info.vocabulary);
    if (piece->id >= 0) return LLMC_OK;
    FUZZ_REQUIRE(piece->length > 0);
    volatile char last = piece->text[piece->length - 1]; // for the address sanitizer
    (void)last;
    return LLMC_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static llmc_tokenizer *loaded;
    if (!loaded) {
        FUZZ_REQUIRE(llmc_tokenizer_load("dev/tests/fixtures/text/qwen.json", &loaded, NULL) ==
                     LLMC_OK);
    }
    llmc_buffer text = {0};
    llmc_buffer_append(&text, data, size);
    llmc_named_bytes file = {"chat_template.jinja", text.bytes, strlen(text.bytes)};
    const char *row_text = file.length < size ? text.bytes + file.length + 1 : ROW;

    llmc_tokenizer tokenizer = *loaded; // the same vocabulary, with a template of its own
    llmc_error error, warning = {{0}};
    llmc_json_document row = {0};
    llmc_ids prompt = {0};
    FUZZ_REQUIRE(llmc_chat_template_load(&tokenizer, &(llmc_tokenizer_json){0}, &file, &error) ==
                 LLMC_OK);
    if (llmc_json_parse(&row, row_text, strlen(row_text), "row", 1, &error) == LLMC_OK &&
        llmc_is_chat(&tokenizer, row.root)) {
        llmc_row chat = {row.root, "row", 1, &warning};
        llmc_chat_example(&tokenizer, &chat, check_piece, &tokenizer, &error);
        llmc_chat_prompt(&tokenizer, &chat, &prompt, &error);
    }
    free(prompt.ids);
    llmc_json_free(&row);
    llmc_chat_template_free(tokenizer.chat);
    llmc_buffer_free(&text);
    return 0;
}
