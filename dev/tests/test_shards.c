// Token shards as streams: order, sizes, bad files, holding out and fingerprints.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "dev/tests/open_stream.h"
#include "llmc/base/buffer.h"
#include "llmc/base/common.h"
#include "llmc/data/format1.h"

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
    CHECK_OK(open_stream("val.bin", GPT2, (llmc_stream_options){.length = 32768}));
    CHECK_OK(read_batch(0, 1));
    CHECK(epoch_sequences() == 1 && counts_targets(0, 32767) && put_shard("val.bin", 2, 0, 1));
    CHECK_FAILS(open_stream("val.bin", GPT2, options), LLMC_ERROR_DATA, "val.bin: has 1 tokens");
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
    CHECK_OK(open_stream("wide", LLAMA3, options));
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

// 1000 tokens make pieces of 250 and 500. The corpus ends within a sequence.
static bool a_warm_up_takes_each_target_once_in_short_pieces(void) {
    enum { LENGTH = 1000, SEQUENCES = 30, TARGETS = 29100, STAGE = 13 };
    static int32_t unbroken[SEQUENCES * LENGTH];
    static uint8_t seen[TARGETS + 1];
    CHECK(put_shard("warm.bin", 2, 0, TARGETS + 1));
    for (uint64_t seed = 0; seed < 4; seed++) {
        CHECK_OK(open_stream("warm.bin", GPT2, (llmc_stream_options){.length = LENGTH, seed}));
        llmc_stream_warm_up(stream, 2 * STAGE + 1);
        CHECK(llmc_stream_describe(stream).shortest_piece == 250);
        CHECK_OK(read_batch(0, SEQUENCES));
        CHECK(counts_targets(0, TARGETS));
        for (int32_t i = 0; i < SEQUENCES * LENGTH; i++) {
            if (batch.targets[i] == LLMC_IGNORE_INDEX) continue;
            int32_t row = i / LENGTH, at = i % LENGTH, token = batch.tokens[i];
            int32_t piece = row < STAGE ? 250 : row < 2 * STAGE ? 500 : LENGTH;
            CHECK(batch.targets[i] == token + 1 && seen[token]++ == seed);
            CHECK(batch.document_starts[i] == at - at % piece);
            CHECK(at == 0 || (token == batch.tokens[i - 1] + 1) == (at % piece > 0));
        }
        memcpy(unbroken, batch.tokens, sizeof unbroken);
        for (int64_t first = 0; first < SEQUENCES; first++) {
            CHECK_OK(read_batch(first, 1));
            CHECK(memcmp(batch.tokens, unbroken + first * LENGTH, sizeof(int32_t[LENGTH])) == 0);
            CHECK((batch.document_starts != NULL) == (first / STAGE < 2));
        }
    }
    return true;
}

// Adds `weight` to seen[id] for each target in an epoch of the corpus.
static bool tally_targets(llmc_corpus *of, llmc_stream_options options, int weight, int *seen) {
    llmc_stream_close(stream);
    CHECK_OK(llmc_stream_open(of, &options, &stream, &error));
    CHECK_OK(read_batch(0, epoch_sequences()));
    for (int64_t i = 0; i < batch.sequences * batch.length; i++) {
        if (batch.targets[i] == LLMC_IGNORE_INDEX) continue;
        CHECK(batch.targets[i] == batch.tokens[i] + 1); // no sequence jumps a gap
        seen[batch.targets[i]] += weight;
    }
    return true;
}

enum { TRAINED = 1, HELD_OUT = 100 };

// Leaves in `seen` what became of each id, in shards whose ids count up from 0.
static bool split_and_tally(const char *pattern, int64_t length, int *seen) {
    llmc_corpus *held_out;
    CHECK_OK(open_corpus(pattern, GPT2));
    CHECK_OK(llmc_corpus_hold_out(corpus, length, &held_out, &error));
    CHECK(held_out);
    bool tallied =
        tally_targets(corpus, (llmc_stream_options){.length = length}, TRAINED, seen) &&
        tally_targets(held_out, (llmc_stream_options){LLMC_ORDER_WHOLE, .length = length}, HELD_OUT,
                      seen);
    llmc_corpus_close(held_out);
    return tallied;
}

static bool each_target_is_trained_on_or_held_out_once(void) {
    static const int64_t LENGTHS[] = {1, 7, 99, 100, 101, 1000, 5000};
    CHECK(put_shard("all.bin", 2, 0, 2000));
    for (size_t i = 0; i < LLMC_COUNT(LENGTHS); i++) {
        int seen[2000] = {0}, held_out = 0;
        CHECK(split_and_tally("all.bin", LENGTHS[i], seen));
        for (int id = 1; id < 2000; id++) {
            CHECK(seen[id] == TRAINED || seen[id] == HELD_OUT);
            held_out += seen[id] == HELD_OUT;
        }
        CHECK(held_out > 90 && held_out <= 100);
        CHECK(llmc_corpus_describe(corpus).tokens == 2000 - held_out);
    }
    return true;
}

static bool the_hold_out_is_even_and_keeps_to_its_cap(void) {
    static int seen[40001];
    int tenths[10] = {0}, first_tenths = 0;
    CHECK(put_shard("all.bin", 2, 0, 40001) && split_and_tally("all.bin", 10, seen));
    for (int id = 1; id <= 40000; id++) tenths[(id - 1) / 4000] += seen[id] == HELD_OUT;
    for (int i = 0; i < 10; i++) CHECK(tenths[i] == 200);
    // A validation that stops early still sees all parts of the corpus.
    for (int64_t row = 0; row < 60; row++) first_tenths |= 1 << batch.tokens[10 * row] / 4000;
    CHECK(first_tenths == 1023);

    const int32_t count = 300000000;
    CHECK(put_shard("big.bin", 2, 0, 0) && overwrite("big.bin", 8, &count, 4));
    CHECK(truncate("big.bin", 1024 + 2L * count) == 0);
    llmc_corpus *held_out;
    CHECK_OK(open_corpus("big.bin", GPT2));
    CHECK_OK(llmc_corpus_hold_out(corpus, 1024, &held_out, &error));
    int64_t tokens = llmc_corpus_describe(held_out).tokens;
    llmc_corpus_close(held_out);
    return tokens == 1 << 20;
}

// Wherever a small file lies, most of it is trained on.
static bool no_file_is_lost_to_the_hold_out(void) {
    for (int32_t at = 1; at < 390; at += 5) {
        int seen[401] = {0}, trained = 0;
        CHECK(put_shard("small/a.bin", 2, 0, at) && put_shard("small/b.bin", 2, (uint32_t)at, 8) &&
              put_shard("small/c.bin", 2, (uint32_t)at + 8, 393 - at));
        CHECK(split_and_tally("small", 10, seen));
        for (int id = at; id < at + 8; id++) trained += seen[id] == TRAINED;
        CHECK(trained >= 4);
    }
    return true;
}

static llmc_status compare(const char *pattern, const char *fingerprint) {
    close_stream();
    llmc_corpus_options options = {.vocabulary = GPT2,
                                   .is_format_1 = llmc_is_format_1(fingerprint)};
    LLMC_TRY(llmc_corpus_open(pattern, &options, &corpus, &error));
    return llmc_corpus_compare(corpus, fingerprint, &error);
}

// Checkpoints hold fingerprints, so these must stay valid.
static const char FORMAT_1[] = "1 82\n"
                               "4de583289f1ec740 33 a.bin\n"
                               "85f3963a237d6367 33 b.bin\n"
                               "1255c503940362f6 20 c.bin\n";
static const char FORMAT_2[] = "2 4\n"
                               "636b0f36bf75991f 33 a.bin\n"
                               "83ffb5dc518368b4 33 b.bin\n"
                               "31791f06646897c9 20 c.bin\n";

static bool names_each_change(const char *saved) {
    CHECK_OK(llmc_remove("moved", &error));
    CHECK(put_unequal_shards() && rename("abc", "moved") == 0);
    CHECK_OK(compare("moved", saved));
    CHECK_FAILS(compare("moved/[ab].bin", saved), LLMC_ERROR_DATA, "c.bin is gone");
    CHECK_FAILS(compare("moved/[ac].bin", saved), LLMC_ERROR_DATA, "c.bin is where b.bin was");
    CHECK(put_shard("moved/d.bin", 2, 0, 1));
    CHECK_FAILS(compare("moved", saved), LLMC_ERROR_DATA, "moved/d.bin is new");
    CHECK(put_shard("moved/c.bin", 2, 2000, 21));
    CHECK_FAILS(compare("moved", saved), LLMC_ERROR_DATA, "c.bin had 20 tokens, and now has 21");
    CHECK(overwrite("moved/b.bin", 1050, "x", 1));
    CHECK_FAILS(compare("moved", saved), LLMC_ERROR_DATA, "b.bin holds other tokens");
    CHECK_FAILS(compare("moved", ""), LLMC_ERROR_DATA, "unknown form");
    return true;
}

static bool changed_data_is_named(void) {
    CHECK(names_each_change(FORMAT_1) && names_each_change(FORMAT_2));
    // A large shard with no checksum is sampled, up to its last token.
    char *saved;
    CHECK(put_shard("long.bin", 2, 0, 0) && overwrite("long.bin", 8, &(int32_t){2000000}, 4));
    CHECK(truncate("long.bin", 1024 + 4000000) == 0);
    CHECK_OK(open_corpus("long.bin", GPT2));
    CHECK_OK(llmc_corpus_fingerprint(corpus, &saved, &error));
    bool is_seen =
        overwrite("long.bin", 1024 + 3999998, "x", 1) && compare("long.bin", saved) != LLMC_OK;
    free(saved);
    return is_seen && strstr(error.message, "holds other tokens");
}

static bool many_files_have_a_short_fingerprint(void) {
    char path[32], *saved;
    CHECK(put_shard("links/0000.bin", 2, 0, 2));
    for (int i = 1; i < 5000; i++) {
        snprintf(path, sizeof path, "links/%04d.bin", i);
        CHECK(link("links/0000.bin", path) == 0);
    }
    CHECK_OK(open_corpus("links", GPT2));
    CHECK_OK(llmc_corpus_fingerprint(corpus, &saved, &error));
    bool is_seen = !strstr(saved, "4096.bin") && compare("links", saved) == LLMC_OK &&
                   unlink(path) == 0 && put_shard(path, 2, 1, 2) &&
                   compare("links", saved) != LLMC_OK;
    free(saved);
    return is_seen && strstr(error.message, "4095.bin, with the files after it, holds other");
}

// Splits and orders as a resumed run does, and gives the same fingerprint back.
static bool resumes_into(const char *saved, int64_t sequences, const int32_t *firsts) {
    llmc_corpus *held_out;
    char *again;
    CHECK(put_unequal_shards());
    CHECK_OK(compare("abc", saved));
    CHECK_OK(llmc_corpus_split_as_before(corpus, saved, &held_out, &error));
    int64_t held_tokens = llmc_corpus_describe(held_out).tokens;
    llmc_corpus_close(held_out);
    CHECK_OK(llmc_corpus_fingerprint(corpus, &again, &error));
    bool is_same = strcmp(again, saved) == 0;
    free(again);
    llmc_stream_options options = {.length = 4, .seed = 42};
    CHECK_OK(llmc_stream_open(corpus, &options, &stream, &error));
    CHECK_OK(read_batch(0, 8));
    for (int row = 0; row < 8; row++) CHECK(batch.tokens[4 * row] == firsts[row]);
    return is_same && held_tokens == 4 && epoch_sequences() == sequences;
}

static bool saved_runs_keep_their_split_and_order(void) {
    return resumes_into(FORMAT_1, 20, (int32_t[]){20, 8, 1007, 16, 28, 2006, 1011, 4}) &&
           resumes_into(FORMAT_2, 21, (int32_t[]){24, 12, 1011, 20, 32, 2010, 1015, 8});
}

static bool set_time(const char *path, time_t seconds) {
    return utimensat(AT_FDCWD, path, (struct timespec[]){{seconds, 0}, {seconds, 0}}, 0) == 0;
}

static bool a_shard_that_changes_is_not_read(void) {
    CHECK(put_shard("live.bin", 2, 0, 100) && set_time("live.bin", 1));
    CHECK_OK(open_stream("live.bin", GPT2, (llmc_stream_options){.length = 4}));
    CHECK(set_time("live.bin", 2));
    CHECK_OK(read_batch(0, 1));
    CHECK(put_shard("live.bin", 2, 0, 100));
    CHECK_OK(read_batch(0, 1));
    CHECK(overwrite("live.bin", 1100, "x", 1) && set_time("live.bin", 3));
    CHECK_FAILS(read_batch(0, 1), LLMC_ERROR_DATA, "live.bin: has changed");
    CHECK(put_shard("live.bin", 2, 0, 3));
    CHECK_FAILS(read_batch(0, 1), LLMC_ERROR_DATA, "live.bin: has changed");
    return true;
}

// As llmc 0.1 wrote the row {"prompt": "ab", "completion": "C"}.
static bool shards_of_examples_with_no_record_open(void) {
    static const uint32_t SHARD[260] = {0x58454c4c, 1, 4, [256] = 0xc0000061, 0x40000062, 'C', 256};
    CHECK(put_bytes("old_000000.bin", SHARD, sizeof SHARD));
    CHECK_OK(open_stream("old_000000.bin", GPT2, (llmc_stream_options){.length = 3}));
    CHECK_OK(read_batch(0, 1));
    return llmc_corpus_describe(corpus).examples == 1 && batch.tokens[0] == 'a' &&
           memcmp(batch.targets, (int32_t[]){LLMC_IGNORE_INDEX, 'C', 256}, 12) == 0;
}

static int tests(void) {
    int failed = RUN(a_shard_over_two_gib_opens_in_little_memory);
    failed +=
        RUN(grouped_order_is_that_of_llm_c) + RUN(a_shard_one_token_short_of_a_batch_works) +
        RUN(each_epoch_is_a_new_permutation) + RUN(unequal_shards_resume_anywhere_with_any_batch) +
        RUN(tiny_shards_outnumber_the_open_file_limit) +
        RUN(ids_are_checked_against_the_vocabulary) + RUN(bad_shards_are_named) +
        RUN(a_warm_up_takes_each_target_once_in_short_pieces) +
        RUN(documents_start_at_the_delimiter) + RUN(each_target_is_trained_on_or_held_out_once) +
        RUN(the_hold_out_is_even_and_keeps_to_its_cap) + RUN(no_file_is_lost_to_the_hold_out) +
        RUN(changed_data_is_named) + RUN(many_files_have_a_short_fingerprint) +
        RUN(saved_runs_keep_their_split_and_order) + RUN(a_shard_that_changes_is_not_read) +
        RUN(shards_of_examples_with_no_record_open);
    close_stream();
    return failed;
}

int main(void) { return run_in_scratch_folder(tests); }
