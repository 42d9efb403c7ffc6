// Text and JSONL as streams: reply-only targets, packing and large text.
#include "dev/tests/open_stream.h"
#include "llmc/base/buffer.h"
#include "llmc/base/random.h"
#include "llmc/data/shard.h"

enum { BYTES = LLMC_BYTE_VOCABULARY, END = 256, NONE = LLMC_IGNORE_INDEX };

static bool only_replies_count_and_examples_stay_whole(void) {
    CHECK(put_text("rows.jsonl", "{\"prompt\": \"ab\", \"completion\": \"C\"}\n"
                                 "{\"prompt\": \"d\", \"completion\": \"E\"}\n"
                                 "{\"prompt\": \"\", \"completion\": \"FG\"}\n"));
    CHECK_OK(
        open_stream("rows.jsonl", BYTES, (llmc_stream_options){LLMC_ORDER_WHOLE, .length = 8}));
    CHECK_OK(read_batch(0, 2));
    static const int32_t EXPECTED[3][16] = {
        {'a', 'b', 'C', END, 'd', 'E', END, 0, END, 'F', 'G', END, 0, 0, 0, 0},
        {NONE, 'C', END, NONE, 'E', END, NONE, NONE, 'F', 'G', END, NONE, NONE, NONE, NONE, NONE},
        {0, 0, 0, 0, 4, 4, 4, 7, 0, 0, 0, 0, 4, 4, 4, 4}};
    CHECK(memcmp(batch.tokens, EXPECTED[0], sizeof *EXPECTED) == 0);
    CHECK(memcmp(batch.targets, EXPECTED[1], sizeof *EXPECTED) == 0);
    CHECK(memcmp(batch.document_starts, EXPECTED[2], sizeof *EXPECTED) == 0);
    return epoch_sequences() == 2 && counts_targets(0, 7);
}

// Prompts are lower case and replies upper case. Gives how many examples have each size.
static bool put_random_examples(int64_t *targets, int64_t *sizes) {
    llmc_buffer rows = {0};
    for (uint64_t i = 0; i < 300; i++) {
        int prompt = 1 + (int)(llmc_random(1, i) % 12), reply = (int)(llmc_random(2, i) % 12);
        llmc_buffer_printf(&rows, "{\"prompt\": \"%.*s\", \"completion\": \"%.*s\"}\n", prompt,
                           "abcdefghijkl", reply, "ABCDEFGHIJKL");
        *targets += reply + 1;
        sizes[prompt + reply + 1]++;
    }
    bool written = put_bytes("random.jsonl", rows.bytes, rows.size);
    llmc_buffer_free(&rows);
    return written;
}

static bool an_epoch_has_each_reply_token_once_at_any_length(void) {
    int64_t targets = 0, sizes[32] = {0};
    CHECK(put_random_examples(&targets, sizes));
    for (int64_t length = 1, too_long = 300; length < 30; length++) {
        too_long -= sizes[length + 1];
        CHECK_OK(open_stream("random.jsonl", BYTES, (llmc_stream_options){.length = length}));
        CHECK(llmc_stream_describe(stream).split_examples == too_long);
        CHECK_OK(read_batch(epoch_sequences(), epoch_sequences()));
        CHECK(counts_targets(epoch_sequences(), targets));
        for (int64_t i = 0; i < batch.sequences * length; i++) {
            CHECK(batch.targets[i] < 'a' || batch.targets[i] == END);
            int32_t first = batch.tokens[i - i % length + batch.document_starts[i]];
            CHECK(too_long > 0 || batch.targets[i] == NONE || first == 'a');
        }
    }
    return true;
}

// Counts each example in an epoch by the number in its prompt, and checks that it is whole.
static bool tally_examples(const llmc_corpus *of, int weight, int *seen) {
    llmc_stream_close(stream);
    CHECK_OK(llmc_stream_open(of, &(llmc_stream_options){.length = 32}, &stream, &error));
    CHECK_OK(read_batch(0, epoch_sequences()));
    for (int64_t i = 0; i < batch.sequences * batch.length; i++) {
        const int32_t *at = batch.tokens + i;
        if (*at != '#') continue;
        CHECK(batch.targets[i + 3] == 'A' && batch.targets[i + 4] == END);
        seen[100 * (at[1] - '0') + 10 * (at[2] - '0') + at[3] - '0'] += weight;
    }
    return true;
}

static bool whole_examples_are_held_out_from_all_over(void) {
    enum { COUNT = 400, TRAINED = 1, HELD_OUT = 100 };
    llmc_buffer rows = {0};
    for (int i = 0; i < COUNT; i++) {
        llmc_buffer_printf(&rows, "{\"prompt\": \"#%03d\", \"completion\": \"A\"}\n", i);
    }
    CHECK_OK(llmc_buffer_save(&rows, "numbered.jsonl", &error));
    CHECK_OK(open_corpus("numbered.jsonl", BYTES));
    llmc_corpus *held_out;
    CHECK_OK(llmc_corpus_hold_out(corpus, 32, &held_out, &error));
    int seen[COUNT] = {0};
    bool tallied =
        tally_examples(corpus, TRAINED, seen) && tally_examples(held_out, HELD_OUT, seen);
    llmc_corpus_info kept = llmc_corpus_describe(corpus), held = llmc_corpus_describe(held_out);
    llmc_corpus_close(held_out);
    CHECK(tallied && kept.examples == 380 && held.examples == 20 && kept.longest_example == 6);
    CHECK(epoch_sequences() == 4); // they are packed, five to a sequence
    for (int first = 0; first < COUNT; first += 20) {
        int sum = 0;
        for (int i = first; i < first + 20; i++) sum += seen[i];
        CHECK(sum == 19 * TRAINED + HELD_OUT);
    }
    return true;
}

static bool shards_of_examples_give_the_same_batches(void) {
    static int32_t direct[3][400 * 16];
    llmc_stream_options options = {.length = 16, .seed = 3};
    CHECK(put_random_examples(&(int64_t){0}, (int64_t[32]){0}));
    CHECK(put_text("random-intro.txt", "A plain document, which is longer than a sequence."));
    CHECK(put_text("random_tail.txt", "One document<|endoftext|>and another."));
    CHECK_OK(open_stream("random*", BYTES, options));
    CHECK(llmc_corpus_describe(corpus).files == 3);
    CHECK_OK(read_batch(0, 400));
    memcpy(direct[0], batch.tokens, sizeof *direct);
    memcpy(direct[1], batch.targets, sizeof *direct);
    memcpy(direct[2], batch.document_starts, sizeof *direct);

    llmc_tokenizer *bytes;
    CHECK_OK(llmc_tokenizer_create_bytes(&bytes, &error));
    static llmc_shard_writer writer;
    llmc_paths inputs = {.paths = (char *[]){"random-intro.txt", "random.jsonl", "random_tail.txt"},
                         .count = 3};
    llmc_text_job job = {.tokenizer = bytes, .sink = llmc_shard_write, .sink_user = &writer};
    CHECK_OK(llmc_shard_writer_open(&writer, "out/mixed", 1001, bytes, &inputs, &error));
    llmc_status status = llmc_tokenize_files(&job, inputs.paths, inputs.count, &error);
    llmc_tokenizer_destroy(bytes);
    CHECK_OK(llmc_shard_writer_finish(&writer, status, &error));
    CHECK_OK(open_corpus("out", BYTES)); // the shards know their delimiter
    CHECK_OK(llmc_stream_open(corpus, &options, &stream, &error));
    CHECK_OK(read_batch(0, 400));
    return writer.shards > 3 && memcmp(direct[0], batch.tokens, sizeof *direct) == 0 &&
           memcmp(direct[1], batch.targets, sizeof *direct) == 0 &&
           memcmp(direct[2], batch.document_starts, sizeof *direct) == 0;
}

static int32_t large_text_byte(int64_t at) {
    return at % 7 == 6 ? ' ' : 'a' + (int32_t)(llmc_scramble((uint64_t)at) % 26);
}

// Past the part of a corpus that is kept in memory.
static bool large_text_reads_back_from_the_temporary_file(void) {
    static char text[5 << 20];
    for (size_t i = 0; i < sizeof text; i++) text[i] = (char)large_text_byte((int64_t)i);
    llmc_corpus_options reading = {.vocabulary = BYTES};
    close_stream();
    CHECK(setenv("TMPDIR", "absent", 1) == 0);
    CHECK_FAILS(llmc_corpus_from_text("large", text, sizeof text, &reading, &corpus, &error),
                LLMC_ERROR_FILE, "set TMPDIR");
    CHECK(setenv("TMPDIR", ".", 1) == 0);
    CHECK_OK(llmc_corpus_from_text("large", text, sizeof text, &reading, &corpus, &error));
    llmc_stream_options options = {LLMC_ORDER_WHOLE, .length = 100000};
    CHECK_OK(llmc_stream_open(corpus, &options, &stream, &error));
    for (int64_t at = 0; at < (int64_t)sizeof text; at++) {
        if (at % options.length == 0) CHECK_OK(read_batch(at / options.length, 1));
        CHECK(batch.targets[at % options.length] == large_text_byte(at));
    }
    return llmc_corpus_describe(corpus).tokens == sizeof text + 1;
}

static bool text_must_fit_the_vocabulary(void) {
    CHECK(put_text("word.txt", "word"));
    CHECK_FAILS(open_corpus("word.txt", 256), LLMC_ERROR_DATA, "gives id 256 at offset 0");
    return true;
}

static int tests(void) {
    int failed = RUN(only_replies_count_and_examples_stay_whole) +
                 RUN(an_epoch_has_each_reply_token_once_at_any_length) +
                 RUN(whole_examples_are_held_out_from_all_over) +
                 RUN(shards_of_examples_give_the_same_batches) +
                 RUN(large_text_reads_back_from_the_temporary_file) +
                 RUN(text_must_fit_the_vocabulary);
    close_stream();
    return failed;
}

int main(void) { return run_in_scratch_folder(tests); }
