// Whatever parses can be walked, and its strings and numbers survive being written and read again.
#include "dev/fuzz/fuzz.h"
#include "llmc/io/json.h"

static void check_round_trip(const llmc_json *value) {
    llmc_buffer text = {0};
    llmc_json_document again = {0};
    if (value->type == LLMC_JSON_STRING) {
        llmc_json_write_string(&text, value->string, value->length);
    } else {
        llmc_json_write_number(&text, llmc_json_number(value, 0));
    }
    FUZZ_REQUIRE(llmc_json_parse(&again, text.bytes, text.size, "again", 1, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_json_number(again.root, 0) == llmc_json_number(value, 0));
    FUZZ_REQUIRE(again.root->length == value->length);
    FUZZ_REQUIRE(memcmp(llmc_json_string(again.root, ""), llmc_json_string(value, ""),
                        value->length + 1) == 0);
    llmc_json_free(&again);
    llmc_buffer_free(&text);
}

static void walk(const llmc_json *value) {
    uint32_t members = 0;
    for (const llmc_json *item = llmc_json_first(value); item; item = llmc_json_next(item)) {
        FUZZ_REQUIRE((item->key != NULL) == (value->type == LLMC_JSON_OBJECT));
        walk(item);
        members++;
    }
    if (llmc_json_is_container(value)) {
        FUZZ_REQUIRE(members == value->length);
    } else {
        check_round_trip(value);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    llmc_error error;
    llmc_json_document document = {0};
    if (llmc_json_parse(&document, (const char *)data, size, "input", 1, &error) == LLMC_OK) {
        walk(document.root);
    }
    llmc_json_free(&document);
    return 0;
}
