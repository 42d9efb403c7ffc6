// Any bytes as a shard or a HellaSwag file, and as a saved fingerprint. The input's first four
// words start the file's header, which is otherwise zeros; a first word under 4 asks for a right
// one.
#include "dev/fuzz/fuzz.h"
#include "llmc/data/format1.h"
#include "llmc/data/hellaswag.h"
#include "llmc/data/shard.h"
#include "llmc/data/stream.h"
#include "llmc/io/magic.h"

enum { VOCABULARY = 50257 };

static void read_stream(const llmc_corpus *corpus, uint32_t choices) {
    llmc_stream_options options = {.order = (llmc_order)(choices % 3),
                                   .length = 1 + choices / 3 % 9,
                                   .group = choices / 27 % 4,
                                   .document_mask = choices / 108 % 2};
    llmc_stream *stream;
    llmc_batch batch;
    if (!corpus || llmc_stream_open(corpus, &options, &stream, NULL) != LLMC_OK) return;
    int64_t targets;
    if (llmc_stream_read(stream, 0, 16, &batch, NULL) == LLMC_OK) {
        FUZZ_REQUIRE(llmc_stream_count_targets(stream, 0, 16, &targets, NULL) == LLMC_OK);
        for (int64_t i = 0; i < batch.sequences * batch.length; i++) {
            FUZZ_REQUIRE(batch.tokens[i] >= 0 && batch.tokens[i] < VOCABULARY);
            targets -= batch.targets[i] != LLMC_IGNORE_INDEX;
        }
        FUZZ_REQUIRE(targets == 0);
    }
    llmc_stream_close(stream);
}

static void read_file(const char *path, const char *fingerprint, uint32_t choices) {
    llmc_error error;
    llmc_hellaswag *set;
    llmc_hellaswag_load(path, VOCABULARY, 64, &set, &error);
    llmc_hellaswag_destroy(set);

    llmc_corpus *corpus, *held_out;
    llmc_corpus_options options = {.vocabulary = VOCABULARY,
                                   .is_format_1 = llmc_is_format_1(fingerprint)};
    if (llmc_corpus_open(path, &options, &corpus, &error) != LLMC_OK) return;
    if (llmc_corpus_compare(corpus, fingerprint, &error) == LLMC_OK) {
        llmc_corpus_split_as_before(corpus, fingerprint, &held_out, &error);
    } else {
        llmc_corpus_hold_out(corpus, 1 + choices / 216 % 9, &held_out, &error);
    }
    read_stream(corpus, choices);
    read_stream(held_out, choices);
    llmc_corpus_close(corpus);
    llmc_corpus_close(held_out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint32_t header[LLMC_SHARD_HEADER_BYTES / 4] = {0};
    if (size < 16) return 0;
    memcpy(header, data, 16);
    size -= 16;
    if (header[0] == LLMC_NOT_A_SHARD) {
        memcpy(header, (uint32_t[]){LLMC_HELLASWAG_MAGIC, 1}, 8);
    } else if (header[0] <= LLMC_SHARD_EXAMPLES) {
        llmc_shard_format format = llmc_shard_format_of((llmc_shard_kind)header[0]);
        size -= size % (size_t)format.token_bytes;
        memcpy(header, (int32_t[]){format.magic, format.version, size / format.token_bytes}, 12);
    }
    llmc_buffer file = {0};
    llmc_buffer_append(&file, header, sizeof header);
    llmc_buffer_append(&file, data + 16, size);
    read_file(fuzz_file("fuzzed.bin", (const uint8_t *)file.bytes, file.size),
              file.bytes + sizeof header, header[3]);
    llmc_buffer_free(&file);
    return 0;
}
