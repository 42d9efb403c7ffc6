// The JSON parser and writer.
#include <math.h>
#include <stdlib.h>

#include "dev/tests/check.h"
#include "llmc/base/common.h"
#include "llmc/io/json.h"

static llmc_json_document document;
static llmc_error error;

static llmc_status parse(const char *text) {
    return llmc_json_parse(&document, text, strlen(text), "in.json", 1, &error);
}

static bool values_can_be_walked(void) {
    CHECK_OK(parse(" {\"a\": [1, [2, {}], true],\r\n\"b\": null, \"c\": \"x\", \"c\": \"y\"} "));
    const llmc_json *list = llmc_json_get(document.root, "a");
    CHECK(document.root->length == 4 && list->length == 3);
    const llmc_json *last = llmc_json_next(llmc_json_next(llmc_json_first(list)));
    CHECK(llmc_json_bool(last, false) && !llmc_json_next(last));
    CHECK(!llmc_json_get(document.root, "b") && llmc_json_find(document.root, "b")->line == 1);
    CHECK(llmc_json_equals(llmc_json_get(document.root, "c"), "y"));
    CHECK(llmc_json_integer(llmc_json_get(llmc_json_get(list, "no"), "such"), 7) == 7);
    return true;
}

static bool numbers_are_exact(void) {
    CHECK_OK(parse("-9223372036854775808"));
    CHECK(llmc_json_integer(document.root, 0) == INT64_MIN);
    CHECK_OK(parse("9223372036854775808"));
    CHECK(!document.root->is_integer && llmc_json_number(document.root, 0) == 0x1p63);
    CHECK_OK(parse("1E-05"));
    CHECK(llmc_json_number(document.root, 0) == 1e-5);
    return true;
}

static bool strings_keep_every_byte(void) {
    static const char wanted[] = "a\0\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80/\"\\\n\xe8\xaa\x9e";
    CHECK_OK(parse("\"a\\u0000\\u00E9\\u20ac\\ud83d\\ude00\\/\\\"\\\\\\n\xe8\xaa\x9e\""));
    CHECK(document.root->length == sizeof wanted - 1);
    CHECK(memcmp(document.root->string, wanted, sizeof wanted) == 0);
    // An escape at every place in the eight-byte stride.
    for (int before = 0; before < 18; before++) {
        char text[64];
        snprintf(text, sizeof text, "\"%*s\\t%20s\"", before, "", "");
        CHECK_OK(parse(text));
        CHECK((int)document.root->length == before + 21 && document.root->string[before] == '\t');
    }
    return true;
}

static bool broken_texts_are_refused(void) {
    // clang-format off
    static const char *const texts[] = {
        "", "[1,]", "{\"a\":1,}", "{a:1}", "{\"a\" 1}", "[1 2]", "[", "1 1", "01", "1.", ".5", "+1",
        "-", "1e", "1e999", "-NaN", "tru", "'a'", "\"a", "\"\\x\"", "\"\\u12\"", "\"a\tb\"", "\"\\",
        "\"\\ud83d\"", "\"\\ude00\"", "\"\\ud83d\\u0041\"", "\"\xff\"", "\"\xc0\x80\"",
        "\"\xed\xa0\x80\"", "\"\xf4\x90\x80\x80\"", "\"\xe8\xaa\"", "// no\n1"};
    // clang-format on
    for (size_t i = 0; i < LLMC_COUNT(texts); i++) {
        CHECK_FAILS(parse(texts[i]), LLMC_ERROR_DATA, "in.json:1: not valid JSON");
    }
    CHECK_FAILS(llmc_json_parse(&document, "[1,\n\n  x]", 9, "rows", 40, &error), LLMC_ERROR_DATA,
                "rows:42: not valid JSON at column 3");
    return true;
}

static bool limits_hold(void) {
    enum { DEEPEST = LLMC_JSON_MAX_DEPTH, MOST = LLMC_JSON_MAX_VALUES };
    static char text[2 * MOST + 2];
    memset(text, '[', DEEPEST);
    memset(text + DEEPEST, ']', DEEPEST);
    CHECK_OK(parse(text));
    memset(text, '[', MOST);
    CHECK_FAILS(parse(text), LLMC_ERROR_DATA, "nested deeper");
    for (int i = 1; i < 2 * MOST; i++) text[i] = i % 2 ? '0' : ',';
    CHECK_FAILS(parse(text), LLMC_ERROR_DATA, "4,194,304 values");
    return true;
}

static bool the_writer_escapes(void) {
    llmc_buffer out = {0};
    llmc_json_write_string(&out, "\"\\\n\0\xff\xc3\xa9", 7);
    const double numbers[] = {0.1, 1e-5, 500000, 0.1 + 0.2, NAN};
    for (size_t i = 0; i < LLMC_COUNT(numbers); i++) {
        llmc_buffer_printf(&out, " ");
        llmc_json_write_number(&out, numbers[i]);
    }
    bool same = strcmp(out.bytes, "\"\\\"\\\\\\n\\u0000\\ufffd\xc3\xa9\" 0.1 1e-05 500000 "
                                  "0.30000000000000004 null") == 0;
    llmc_buffer_free(&out);
    return same;
}

static bool pythons_json_survives(void) {
    const char *text =
        "{\"a\": [NaN, Infinity, -Infinity, 1.0, 1, null], \"b\": {\"c\": true, \"d\": \"\"}}";
    CHECK_OK(parse(text));
    CHECK(llmc_json_number(llmc_json_first(llmc_json_get(document.root, "a")), 7) == 7);
    llmc_buffer out = {0};
    llmc_json_write_value(&out, document.root);
    bool same = strcmp(out.bytes, text) == 0;
    llmc_buffer_free(&out);
    return same;
}

int main(void) {
    int failed = RUN(values_can_be_walked) + RUN(numbers_are_exact) + RUN(strings_keep_every_byte) +
                 RUN(broken_texts_are_refused) + RUN(limits_hold) + RUN(the_writer_escapes) +
                 RUN(pythons_json_survives);
    llmc_json_free(&document);
    return failed != 0;
}
