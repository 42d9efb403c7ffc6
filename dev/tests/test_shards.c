// Token shards as streams: order, sizes, bad files, holding out and fingerprints.
#include <sys/resource.h>

#include "dev/tests/open_stream.h"
#include "llmc/base/buffer.h"
#include "llmc/base/common.h"

enum { GPT2 = 50257, LLAMA3 = 128256 };

// The tokens count up from `first`.
static bool put_shard(const char *path, size_t width, uint32_t first, int32_t count) {
    int32_t header[256] = {width == 2 ? 20240520 : 20240801, width == 2 ? 1 : 7, count};
    llmc_buffer file = {0};
    llmc_buffer_append(&file, header, sizeof header);
    for (uint32_t id = first; id < first + (uint32_t)count; id++) {
        llmc_buffer_append(&file, &id, width);
    }
    bool written = put_bytes(path, file.bytes, file.size);
    llmc_buffer_free(&file);
    return written;
}

static bool overwrite(const char *path, long offset, const void *bytes, size_t size) {
    FILE *file = fopen(path, "r+b");
    CHECK(file);
    bool written = fseek(file, offset, SEEK_SET) == 0 && fwrite(bytes, size, 1, file) == 1;
    return fclose(file) == 0 && written;
}

static bool put_unequal_shards(void) {
    return put_shard("abc/a.bin", 2, 0, 33) && put_shard("abc/b.bin", 2, 1000, 33) &&
           put_shard("abc/c.bin", 2, 2000, 20);
}

static bool grouped_order_is_that_of_llm_c(void) {
    static const int32_t FIRSTS[] = {0, 8, 16, 24, 1000, 1008, 1016, 1024, 2000, 2008, 0, 8};
    CHECK(put_unequal_shards());
    CHECK_OK(
        open_stream("abc/*.bin", GPT2, (llmc_stream_options){LLMC_ORDER_GROUPED, 4, .group = 2}));
    for (int64_t i = 0; i < (int64_t)LLMC_COUNT(FIRSTS); i++) {
        CHECK_OK(read_batch(2 * i, 2));
        for (int j = 0; j < 8; j++) {
            CHECK(batch.tokens[j] == FIRSTS[i] + j && batch.targets[j] == FIRSTS[i] + j + 1);
        }
    }
    // Groups of three leave two of a shard's eight sequences out.
    CHECK_OK(open_stream("abc", GPT2, (llmc_stream_options){LLMC_ORDER_GROUPED, 4, .group = 3}));
    CHECK_OK(read_batch(6, 1));
    return epoch_sequences() == 15 && batch.tokens[0] == 1000 && !batch.document_starts;
}

static bool a_shard_one_token_short_of_a_batch_works(void) {
    CHECK(put_shard("val.bin", 2, 0, 32768));
    llmc_stream_options options = {LLMC_ORDER_GROUPED, 1024, .group = 32};
    CHECK_OK(open_stream("val.bin", GPT2, options));
    CHECK_OK(read_batch(32, 32));
    CHECK(batch.tokens[0] == 0 && batch.targets[32766] == 32767 && counts_targets(32, 32767));
    CHECK_FAILS(open_stream("val.bin", GPT2, (llmc_stream_options){.length = 32768}),
                LLMC_ERROR_DATA, "val.bin: has 32768 tokens, and needs at least 32769");
    return true;
}

static bool each_epoch_is_a_new_permutation(void) {
    static const int32_t COUNTS[] = {1, 2, 3, 16, 17, 1000};
    for (size_t c = 0; c < LLMC_COUNT(COUNTS); c++) {
        int32_t count = COUNTS[c], repeats = 0, neighbours = 0, seen[1000] = {0};
        CHECK(put_shard("order.bin", 2, 0, count + 1));
        CHECK_OK(open_stream("order.bin", GPT2, (llmc_stream_options){.length = 1, .seed = 7}));
        CHECK_OK(read_batch(0, 3 * count));
        for (int32_t i = 0; i < 3 * count; i++) {
            CHECK(batch.tokens[i] < count && seen[batch.tokens[i]]++ == i / count);
            repeats += i >= count && batch.tokens[i] == batch.tokens[i - count];
            neighbours += i > 0 && abs(batch.tokens[i] - batch.tokens[i - 1]) == 1;
        }
        CHECK(count < 1000 || (repeats < 10 && neighbours < 20));
    }
    // Saved runs resume into this order, so it must never change.
    CHECK(memcmp(batch.tokens, (int32_t[]){763, 611, 48, 256}, 4 * sizeof(int32_t)) == 0);
    int32_t first = batch.tokens[0];
    CHECK_OK(open_stream("order.bin", GPT2, (llmc_stream_options){.length = 1, .seed = 8}));
    CHECK_OK(read_batch(0, 1));
    return batch.tokens[0] != first;
}

static bool unequal_shards_resume_anywhere_with_any_batch(void) {
    int32_t unbroken[60 * 4];
    llmc_stream_options options = {.length = 4, .seed = 1};
    CHECK(put_unequal_shards());
    CHECK_OK(open_stream("abc", GPT2, options));
    CHECK_OK(read_batch(0, 60));
    memcpy(unbroken, batch.tokens, sizeof unbroken);
    for (int64_t first = 0; first < 57; first++) {
        options.group = 1 + first % 3;
        CHECK_OK(open_stream("abc", GPT2, options));
        CHECK_OK(read_batch(first, options.group));
        CHECK(memcmp(batch.tokens, unbroken + 4 * first, (size_t)options.group * 16) == 0);
    }
    return true;
}

static bool tiny_shards_outnumber_the_open_file_limit(void) {
    int32_t total = 0;
    for (int32_t i = 0; i < 300; total += i++ % 4) {
        char path[32];
        snprintf(path, sizeof path, "many/%03d.bin", i);
        CHECK(put_shard(path, i % 3 ? 2 : 4, (uint32_t)total, i % 4));
    }
    struct rlimit before;
    CHECK(getrlimit(RLIMIT_NOFILE, &before) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, before.rlim_max}) == 0);
    CHECK_OK(open_stream("many", GPT2, (llmc_stream_options){LLMC_ORDER_WHOLE, .length = 16}));
    CHECK_OK(read_batch(0, epoch_sequences()));
    for (int32_t i = 0; i < total - 1; i++) CHECK(batch.targets[i] == i + 1);
    return setrlimit(RLIMIT_NOFILE, &before) == 0 && counts_targets(0, total - 1);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

// Sparse, and with sequences of one token, so that a table of them would take gigabytes.
static bool a_shard_over_two_gib_opens_in_little_memory(void) {
    const int32_t count = 1500000000;
    CHECK(put_shard("big.bin", 2, 0, 0) && overwrite("big.bin", 8, &count, 4));
    CHECK(overwrite("big.bin", 1024 + 2L * (count - 2), (uint16_t[]){77, 78}, 4));
    long before = peak_kib();
    CHECK_OK(open_stream("big.bin", GPT2, (llmc_stream_options){LLMC_ORDER_GROUPED, .length = 1}));
    CHECK_OK(read_batch(count - 2, 1));
    CHECK(batch.tokens[0] == 77 && batch.targets[0] == 78);
    CHECK_OK(open_stream("big.bin", GPT2, (llmc_stream_options){.length = 1}));
    CHECK_OK(read_batch(INT64_C(1) << 40, 8));
    char *fingerprint;
    CHECK_OK(llmc_corpus_fingerprint(corpus, &fingerprint, &error));
    free(fingerprint);
    return peak_kib() - before < 4096;
}

static bool ids_are_checked_against_the_vocabulary(void) {
    llmc_stream_options options = {LLMC_ORDER_WHOLE, .length = 8};
    CHECK(put_shard("wide/a.bin", 4, 65533, 5) && put_shard("wide/b.bin", 4, LLAMA3 - 4, 4));
    CHECK_OK(open_stream("wide", LLAMA3, options));
    CHECK_OK(read_batch(0, 1));
    CHECK(batch.tokens[2] == 65535 && batch.tokens[3] == 65536 && batch.targets[7] == LLAMA3 - 1);
    CHECK_OK(open_stream("wide", LLAMA3 - 1, options));
    CHECK_FAILS(read_batch(0, 1), LLMC_ERROR_DATA, "b.bin: the token at offset 3 has id 128255");
    CHECK(put_shard("wide/a.bin", 4, 0x80000001, 5));
    CHECK_FAILS(read_batch(0, 1), LLMC_ERROR_DATA,
                "a.bin: the token at offset 0 has id 2147483649");
    return true;
}

static bool bad_shards_are_named(void) {
    CHECK(put_text("bad.bin", ""));
    CHECK_FAILS(open_corpus("bad.bin", GPT2), LLMC_ERROR_DATA, "it is empty");
    CHECK(put_text("bad.bin", "<html>Not found</html>"));
    CHECK_FAILS(open_corpus("bad.bin", GPT2), LLMC_ERROR_DATA, "start with \"<html>Not");
    CHECK(put_text("bad.bin", "version https://git-lfs.github.com/spec/v1\n"));
    CHECK_FAILS(open_corpus("bad.bin", GPT2), LLMC_ERROR_DATA, "bad.bin: is not a token shard");
    static const struct {
        long offset;
        int32_t word;
        const char *message;
    } CASES[] = {{0, 20240326, "is an llm.c model"},
                 {0, 7, "(magic 7)"},
                 {4, 2, "version 2; expected 1"},
                 {8, 11, "is cut short"},
                 {8, 9, "is damaged"},
                 {8, -512, "counts -512 tokens"},
                 {8, INT32_MAX, "is cut short"}};
    for (size_t i = 0; i < LLMC_COUNT(CASES); i++) {
        CHECK(put_shard("bad.bin", 2, 0, 10));
        CHECK(overwrite("bad.bin", CASES[i].offset, &CASES[i].word, 4));
        CHECK_FAILS(open_corpus("bad.bin", GPT2), LLMC_ERROR_DATA, CASES[i].message);
    }
    CHECK_FAILS(open_corpus("none_*.bin", GPT2), LLMC_ERROR_FILE, "none_*.bin: matches no files");
    CHECK(put_shard("set/s_train_1.bin", 2, 0, 9) && put_shard("set/s_val_0.bin", 2, 0, 9));
    CHECK_FAILS(open_corpus("set", GPT2), LLMC_ERROR_ARGUMENT, "both training and validation");
    return true;
}

static bool documents_start_at_the_delimiter(void) {
    llmc_stream_options options = {LLMC_ORDER_WHOLE, 6, .document_mask = true};
    CHECK(put_shard("docs/a.bin", 2, 50254, 3) && put_shard("docs/b.bin", 2, 50255, 2));
    CHECK_OK(open_stream("docs", GPT2, options));
    CHECK_OK(read_batch(0, 1));
    CHECK(memcmp(batch.document_starts, (int32_t[]){0, 0, 2, 2, 4, 5}, 24) == 0);
    CHECK(batch.targets[1] == 50256 && counts_targets(0, 4));
    CHECK_FAILS(open_stream("docs", 60000, options), LLMC_ERROR_ARGUMENT, "--tokenizer");
    return true;
}

static bool the_held_out_slice_is_never_trained_on(void) {
    CHECK(put_shard("all.bin", 2, 0, 2000));
    CHECK_OK(open_corpus("all.bin", GPT2));
    llmc_corpus *held_out;
    CHECK_OK(llmc_corpus_hold_out(corpus, &held_out, &error));
    CHECK_OK(llmc_stream_open(corpus, &(llmc_stream_options){.length = 9}, &stream, &error));
    CHECK_OK(read_batch(0, 500));
    for (int i = 0; i < 500 * 9; i++) CHECK(batch.targets[i] < 1900);
    close_stream();
    corpus = held_out;
    llmc_stream_options options = {LLMC_ORDER_GROUPED, .length = 128};
    CHECK_OK(llmc_stream_open(corpus, &options, &stream, &error));
    CHECK_OK(read_batch(0, 1));
    return batch.tokens[0] == 1900 && counts_targets(0, 99);
}

static llmc_status compare(const char *pattern, const char *fingerprint) {
    LLMC_TRY(open_corpus(pattern, GPT2));
    return llmc_corpus_compare(corpus, fingerprint, &error);
}

static bool changed_data_is_named(void) {
    // Checkpoints hold fingerprints, so this one must stay valid.
    static const char SAVED[] = "1 86\n"
                                "4de583289f1ec740 33 a.bin\n"
                                "85f3963a237d6367 33 b.bin\n"
                                "1255c503940362f6 20 c.bin\n";
    CHECK(put_unequal_shards() && rename("abc", "moved") == 0);
    CHECK_OK(compare("moved", SAVED));
    llmc_corpus *held_out;
    CHECK_OK(llmc_corpus_hold_out(corpus, &held_out, &error));
    llmc_corpus_close(held_out);
    CHECK_FAILS(llmc_corpus_compare(corpus, SAVED, &error), LLMC_ERROR_DATA, "so give -j");
    CHECK_FAILS(compare("moved/[ab].bin", SAVED), LLMC_ERROR_DATA, "c.bin is gone");
    CHECK_FAILS(compare("moved/[ac].bin", SAVED), LLMC_ERROR_DATA, "c.bin is where b.bin was");
    CHECK(put_shard("moved/d.bin", 2, 0, 1));
    CHECK_FAILS(compare("moved", SAVED), LLMC_ERROR_DATA, "moved/d.bin is new");
    CHECK(put_shard("moved/c.bin", 2, 2000, 21));
    CHECK_FAILS(compare("moved", SAVED), LLMC_ERROR_DATA, "c.bin had 20 tokens, and now has 21");
    CHECK(overwrite("moved/b.bin", 1050, "x", 1));
    CHECK_FAILS(compare("moved", SAVED), LLMC_ERROR_DATA, "b.bin holds other tokens");
    CHECK_FAILS(compare("moved", ""), LLMC_ERROR_DATA, "unknown form");
    return true;
}

static int tests(void) {
    int failed = RUN(a_shard_over_two_gib_opens_in_little_memory);
    failed += RUN(grouped_order_is_that_of_llm_c) + RUN(a_shard_one_token_short_of_a_batch_works) +
              RUN(each_epoch_is_a_new_permutation) +
              RUN(unequal_shards_resume_anywhere_with_any_batch) +
              RUN(tiny_shards_outnumber_the_open_file_limit) +
              RUN(ids_are_checked_against_the_vocabulary) + RUN(bad_shards_are_named) +
              RUN(documents_start_at_the_delimiter) + RUN(the_held_out_slice_is_never_trained_on) +
              RUN(changed_data_is_named);
    close_stream();
    return failed;
}

int main(void) { return run_in_scratch_folder(tests); }
