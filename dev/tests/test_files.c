// Files, paths and safetensors.
#include <sys/stat.h>

#include "dev/tests/scratch.h"
#include "llmc/base/common.h"
#include "llmc/io/safetensors.h"

static llmc_error error;

static bool errors_name_the_path_and_the_cause(void) {
    llmc_file file;
    char *bytes;
    size_t size;
    CHECK(put_text("five", "12345") && mkfifo("pipe", 0600) == 0);
    CHECK_FAILS(llmc_file_open(&file, "absent", &error), LLMC_ERROR_FILE,
                "absent: cannot open: No");
    CHECK_FAILS(llmc_file_open(&file, ".", &error), LLMC_ERROR_FILE, ".: is a folder");
    CHECK_FAILS(llmc_file_open(&file, "pipe", &error), LLMC_ERROR_FILE, "pipe: is a pipe");
    CHECK_FAILS(llmc_read_file("five", 4, &bytes, &size, &error), LLMC_ERROR_DATA, "limit of 4");
    CHECK_FAILS(llmc_make_folder("five/a", &error), LLMC_ERROR_FILE,
                "five: cannot make the folder");
    CHECK_FAILS(llmc_write_file("absent/a", "x", 1, &error), LLMC_ERROR_FILE, "absent/a: cannot");
    return true;
}

static bool messages_hold_no_control_codes(void) {
    llmc_file file;
    CHECK_FAILS(llmc_file_open(&file, "caf\xc3\xa9\x1b\xc2\x9b\xff", &error), LLMC_ERROR_FILE,
                "caf\xc3\xa9\\x1b\\xc2\\x9b\\xff: cannot open");
    char name[600] = "";
    memset(name, '\a', sizeof name - 1);
    CHECK_FAILS(llmc_file_open(&file, name, &error), LLMC_ERROR_FILE, "\\x07");
    CHECK(strlen(error.message) < sizeof error.message && llmc_ends_with(error.message, "\\x07"));
    return true;
}

static bool removal_follows_no_link(void) {
    CHECK(put_text("kept/file", "") && put_text("doomed/deep/file", ""));
    CHECK(symlink("../kept", "doomed/link") == 0);
    CHECK_OK(llmc_remove("doomed", &error));
    CHECK(!llmc_is_folder("doomed") && llmc_is_file("kept/file"));
    return true;
}

static llmc_status add_path(void *list, const char *path, llmc_error *why) {
    llmc_buffer_printf(list, "%s ", path);
    return llmc_buffer_status(list, why);
}

static bool a_walk_is_ordered_and_ends(void) {
    CHECK(put_text("tree/a/z", "") && put_text("tree/a.b", "") && put_text("tree/B", ""));
    CHECK(put_text("tree/.git/hidden", "") && mkfifo("tree/pipe", 0600) == 0);
    CHECK(symlink("..", "tree/a/back") == 0 && symlink("a", "tree/link") == 0);
    llmc_buffer list = {0};
    CHECK_OK(llmc_walk_files("tree/", NULL, add_path, &list, &error));
    CHECK(strcmp(list.bytes, "tree/B tree/a/z tree/a.b tree/link/z ") == 0);
    CHECK(symlink("nowhere", "tree/broken") == 0);
    CHECK_FAILS(llmc_walk_files("tree", NULL, add_path, &list, &error), LLMC_ERROR_FILE,
                "tree/broken: cannot open: No such file");
    llmc_buffer_free(&list);
    return true;
}

static bool parents_are_found(void) {
    static const char *const cases[][2] = {{"a", "."},  {"a/", "."}, {"a//b/", "a"},
                                           {"/a", "/"}, {"/", "/"},  {"../a/b", "../a"}};
    for (size_t i = 0; i < LLMC_COUNT(cases); i++) {
        char parent[LLMC_PATH_BYTES];
        CHECK_OK(llmc_path_parent(parent, cases[i][0], &error));
        CHECK(strcmp(parent, cases[i][1]) == 0);
    }
    return true;
}

static bool tensors_round_trip_in_each_type(void) {
    enum { COUNT = 40001 }; // over two blocks of the conversion
    static float values[COUNT], read[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = (float)(i % 251 - 125) / 8;
    for (int dtype = LLMC_F32; dtype <= LLMC_F16; dtype++) {
        llmc_safetensors_writer writer = {.dtype = (llmc_dtype)dtype};
        llmc_safetensors_declare(&writer, "z \"scalar\"", 0, NULL);
        llmc_safetensors_declare(&writer, "matrix", 2, (int64_t[]){200, 200});
        CHECK_OK(llmc_safetensors_begin(&writer, "tensors", &error));
        llmc_status status = llmc_safetensors_write(&writer, values, COUNT, &error);
        CHECK_OK(llmc_safetensors_finish(&writer, status, &error));

        llmc_safetensors file;
        CHECK_OK(llmc_safetensors_open(&file, "tensors", &error));
        const llmc_stored_tensor *matrix = llmc_safetensors_find(&file, "matrix");
        CHECK(llmc_safetensors_find(&file, "z \"scalar\"")->offset % 8 == 0);
        CHECK_OK(llmc_safetensors_read(matrix, 4, COUNT - 5, read, &error));
        for (int i = 0; i < COUNT - 5; i++) CHECK(read[i] == values[i + 5]);
        CHECK_FAILS(llmc_safetensors_read(matrix, 1, COUNT - 1, read, &error), LLMC_ERROR_DATA,
                    "fewer");
        llmc_safetensors_close(&file);
    }
    return true;
}

// The data is a hole in the file, so that it may be of any size.
static bool put_tensors(const char *header, uint64_t data_bytes) {
    char start[512];
    uint64_t length = (uint64_t)snprintf(start + 8, sizeof start - 8, "%s", header);
    memcpy(start, &length, 8);
    return put_bytes("tensors", start, 8 + length) &&
           truncate("tensors", (off_t)(8 + length + data_bytes)) == 0;
}

#define ENTRY(name, shape, span)                                                                   \
    "\"" name "\":{\"dtype\":\"F32\",\"shape\":[" shape "],\"data_offsets\":[" span "]}"

static bool bad_headers_are_refused(void) {
    static const char *const cases[][2] = {
        {"{" ENTRY("a", "3", "0,12") "}", "\"a\": the file is cut short"},
        {"{" ENTRY("a", "1", "0,4") "}", "4 bytes follow the last tensor"},
        {"{" ENTRY("a", "1", "4,8") "}", "follows a gap"},
        {"{" ENTRY("a", "2", "0,8") "," ENTRY("b", "1", "4,8") "}", "overlaps"},
        {"{" ENTRY("a", "1", "0,4") "," ENTRY("a", "1", "4,8") "}", "listed twice"},
        {"{" ENTRY("a", "3", "0,8") "}", "shape does not match"},
        {"{" ENTRY("a", "4611686018427387906", "0,8") "}", "shape does not match"},
        {"{" ENTRY("a", "4294967296,4294967296", "0,8") "}", "shape is not valid"},
        {"{" ENTRY("a", "-1,-2", "0,8") "}", "shape is not valid"},
        {"{" ENTRY("a", "2", "8,0") "}", "data_offsets are not valid"},
        {"{\"a\":1}", "no dtype"},
        {"{\"a\"", "not valid JSON"},
        {"[]", "is not a safetensors file"},
    };
    llmc_safetensors file;
    for (size_t i = 0; i < LLMC_COUNT(cases); i++) {
        CHECK(put_tensors(cases[i][0], 8));
        CHECK_FAILS(llmc_safetensors_open(&file, "tensors", &error), LLMC_ERROR_DATA, cases[i][1]);
    }
    CHECK(put_bytes("tensors", "\0\0\0\x7f\0\0\0\0{}", 10));
    CHECK_FAILS(llmc_safetensors_open(&file, "tensors", &error), LLMC_ERROR_DATA,
                "limit of 16 MiB");
    return true;
}

static bool a_tensor_may_pass_4_gib(void) {
    CHECK(put_tensors("{" ENTRY("a", "3,1000000000", "0,12000000000") "}", 11999999996));
    llmc_file end;
    float last = 7;
    CHECK_OK(llmc_file_open_to_append(&end, "tensors", &error));
    CHECK_OK(llmc_file_finish(&end, llmc_file_write(&end, &last, sizeof last, &error), &error));
    llmc_safetensors file;
    float read[2];
    CHECK_OK(llmc_safetensors_open(&file, "tensors", &error));
    CHECK_OK(llmc_safetensors_read(file.tensors, 2999999998, 2, read, &error));
    llmc_safetensors_close(&file);
    return read[0] == 0 && read[1] == last;
}

static int tests(void) {
    return RUN(errors_name_the_path_and_the_cause) + RUN(messages_hold_no_control_codes) +
           RUN(removal_follows_no_link) + RUN(a_walk_is_ordered_and_ends) + RUN(parents_are_found) +
           RUN(tensors_round_trip_in_each_type) + RUN(bad_headers_are_refused) +
           RUN(a_tensor_may_pass_4_gib);
}

int main(void) { return run_in_scratch_folder(tests); }
