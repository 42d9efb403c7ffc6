// A checkpoint's files: their checksums, and what the reader refuses.
#include "dev/tests/scratch.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/xxh64.h"
#include "llmc/checkpoint/checksums.h"
#include "llmc/checkpoint/run_folder.h"

#define FIXTURE "fixtures/checkpoint-format-1/step_00000020"
#define COPY "run/step_00000020"

static llmc_error error;

// The sums are the xxHash library's.
static bool checksums_are_xxh64(void) {
    static const struct {
        size_t size;
        uint64_t sum;
    } CASES[] = {{0, 0xef46db3751d8e999},  {1, 0x0249ac40cbc8f63e},      {4, 0x9e66a8651355776a},
                 {15, 0x500866dd1a5b78b9}, {31, 0x24cba9e97909f6d5},     {32, 0x05a542ff9f738b19},
                 {77, 0x4db1bf260b184401}, {2097197, 0xf4d45795d988c4b0}};
    static uint8_t bytes[2097197];
    for (uint64_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)(i * i + i / 251 + 200);
    for (size_t i = 0; i < LLMC_COUNT(CASES); i++) {
        uint64_t sum;
        CHECK(put_bytes("summed", bytes, CASES[i].size));
        CHECK_OK(llmc_xxh64_file("summed", 0, &sum, &error));
        CHECK(sum == CASES[i].sum);
    }
    return true;
}

static llmc_status open_copy(void) {
    static llmc_checkpoint checkpoint;
    llmc_status status = llmc_checkpoint_open(&checkpoint, COPY, &error);
    llmc_checkpoint_close(&checkpoint);
    return status;
}

// A flip in a listed name makes it that of an absent file.
static bool is_damage(llmc_status status) {
    return status == LLMC_ERROR_DATA || status == LLMC_ERROR_FILE;
}

static bool keep(const char *path, char *bytes, size_t size) {
    return put_bytes(path, bytes, size);
}

// At every byte of the list, and at 50 of any other file's. The file ends as it began.
static bool cut_and_flip(const char *path, char *bytes, size_t size) {
    size_t stride = llmc_ends_with(path, LLMC_CHECKSUMS_FILE) ? 1 : size / 50 + 1;
    for (size_t at = (size - 1) % stride; at < size; at += stride) {
        CHECK(put_bytes(path, bytes, at) && is_damage(open_copy()));
        char was = bytes[at];
        bytes[at] = (char)(was ^ 1 << at % 8);
        CHECK(put_bytes(path, bytes, size) && is_damage(open_copy()));
        bytes[at] = was;
    }
    return put_bytes(path, bytes, size);
}

// Gives one of the fixture's files, and its path in the copy, to an action.
typedef struct visit {
    bool (*act)(const char *path, char *bytes, size_t size);
    int passed;
} visit;

static llmc_status visit_file(void *user, const char *folder, const char *name, llmc_error *why) {
    visit *each = user;
    char from[LLMC_PATH_BYTES], to[LLMC_PATH_BYTES], *bytes;
    size_t size;
    LLMC_TRY(llmc_path_join(from, folder, name, why));
    LLMC_TRY(llmc_path_join(to, COPY, name, why));
    LLMC_TRY(llmc_read_file(from, LLMC_MIB, &bytes, &size, why));
    each->passed += each->act(to, bytes, size);
    free(bytes);
    return LLMC_OK;
}

static bool with_each_file(visit each) {
    CHECK_OK(llmc_list_folder(FIXTURE, visit_file, &each, &error));
    CHECK(each.passed == 7);
    return true;
}

static bool every_cut_and_flip_is_caught(void) {
    CHECK(with_each_file((visit){keep, 0}));
    CHECK(with_each_file((visit){cut_and_flip, 0}));
    CHECK_OK(open_copy());
    return true;
}

// A copy of the fixture with `from` replaced in one file, and checksums that match.
static bool forge(const char *path, const char *from, const char *to) {
    CHECK(with_each_file((visit){keep, 0}));
    char *bytes;
    size_t size, at = 0, length = strlen(from);
    CHECK_OK(llmc_read_file(path, LLMC_MIB, &bytes, &size, &error));
    while (at + length <= size && memcmp(bytes + at, from, length) != 0) at++;
    bool found = at + length <= size && strlen(to) == length;
    if (found) memcpy(bytes + at, to, length);
    bool written = put_bytes(path, bytes, size);
    free(bytes);
    CHECK(found && written);
    CHECK_OK(llmc_remove(COPY "/" LLMC_CHECKSUMS_FILE, &error));
    CHECK_OK(llmc_checksums_write(COPY, "trainer.json", &error));
    return true;
}

static bool sound_files_with_wrong_contents_are_refused(void) {
    CHECK(forge(COPY "/trainer.json", "\"step\": 20", "\"step\": -2"));
    CHECK_FAILS(open_copy(), LLMC_ERROR_DATA, "\"step\" is missing or out of range");
    CHECK(forge(COPY "/trainer.json", "recent_losses", "recent_lasses"));
    CHECK_FAILS(open_copy(), LLMC_ERROR_DATA, "recent_losses");
    CHECK(forge(COPY "/optimizer.safetensors", "[257,8]", "[8,257]"));
    CHECK_FAILS(open_copy(), LLMC_ERROR_DATA, "first_moment is missing or has the wrong shape");
    CHECK(put_text(COPY "/" LLMC_CHECKSUMS_FILE, "0123456789abcdef  ../trainer.json\n"));
    CHECK_FAILS(open_copy(), LLMC_ERROR_DATA, "garbled");
    return true;
}

static void ignore_notice(const char *message) { (void)message; }

static bool a_later_format_is_not_taken_for_damage(void) {
    static llmc_checkpoint checkpoint;
    CHECK(forge(COPY "/trainer.json", "\"format_version\": 1", "\"format_version\": 3"));
    CHECK_FAILS(llmc_run_open("run", INT64_MAX, false, &checkpoint, ignore_notice, &error),
                LLMC_ERROR_UNSUPPORTED, "format version 3");
    return true;
}

static bool a_run_that_could_not_save_is_refused(void) {
    llmc_trainer_state state = {.fingerprint = (char[]){""}};
    CHECK_OK(llmc_run_try_saving(".", 1, &state, &error));
    CHECK_FAILS(llmc_run_try_saving(".", UINT64_MAX, &state, &error), LLMC_ERROR_FILE, "MiB free");
    state.tokens = LLMC_LARGEST_COUNT + 1;
    CHECK_FAILS(llmc_run_try_saving(".", 1, &state, &error), LLMC_ERROR_DATA, "not be read back");
    return true;
}

static llmc_status read_constant(void *user, llmc_tensor_state state, int64_t tensor, int64_t first,
                                 int64_t count, float *values, llmc_error *why) {
    (void)state, (void)tensor, (void)first, (void)why;
    for (int64_t i = 0; i < count; i++) values[i] = *(float *)user;
    return LLMC_OK;
}

static bool a_checkpoint_that_would_not_open_is_not_kept(void) {
    llmc_config config = {sizeof config, LLMC_FAMILY_LLAMA, 9, 4, 1, 8, .heads = 2};
    float value = -1; // no second moment is negative
    llmc_checkpoint_contents contents = {.config = &config,
                                         .read = read_constant,
                                         .user = &value,
                                         .state = {.step = 1, .fingerprint = (char[]){""}}};
    CHECK_OK(llmc_config_complete(&config, &error));
    CHECK_FAILS(llmc_run_add("unread", &contents, &error), LLMC_ERROR_NUMERIC, "its moments");
    value = 1;
    contents.state.tokens = LLMC_LARGEST_COUNT + 1;
    CHECK_FAILS(llmc_run_add("unread", &contents, &error), LLMC_ERROR_DATA, "not be read back");
    CHECK(rmdir("unread") == 0);
    return true;
}

// A line for each file of a corpus with very many.
static bool a_long_fingerprint_is_read_back(void) {
    enum { BYTES = 65 << 20 };
    llmc_trainer_state state = {.fingerprint = calloc(BYTES + 1, 1)};
    CHECK(state.fingerprint);
    memset(state.fingerprint, 'x', BYTES);
    llmc_status status = llmc_run_try_saving(".", 1, &state, &error);
    free(state.fingerprint);
    CHECK_OK(status);
    return true;
}

static int run_tests(void) {
    return RUN(checksums_are_xxh64) + RUN(every_cut_and_flip_is_caught) +
           RUN(sound_files_with_wrong_contents_are_refused) +
           RUN(a_later_format_is_not_taken_for_damage) + RUN(a_run_that_could_not_save_is_refused) +
           RUN(a_checkpoint_that_would_not_open_is_not_kept) + RUN(a_long_fingerprint_is_read_back);
}

int main(void) { return run_in_scratch_folder(run_tests); }
