// Shards are written in a hidden folder until all are whole, so no glob matches half a data set.
#include <inttypes.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/xxh64.h"
#include "llmc/data/shard.h"
#include "llmc/text/chat/chat.h"

// ---- The prefix's earlier shards

// The number of the shard that has this name, or -1 if it is none of the prefix's.
static int64_t number_of(const llmc_shard_writer *writer, const char *name) {
    const char *own = llmc_path_name(writer->prefix);
    size_t bytes;
    int64_t number = llmc_shard_number(name, &bytes);
    return number >= 0 && bytes == strlen(own) && memcmp(name, own, bytes) == 0 ? number : -1;
}

// A damaged shard may be replaced. A user's other file under a shard's name may not.
static llmc_status check_earlier_file(void *user, const char *folder, const char *name,
                                      llmc_error *error) {
    if (number_of(user, name) < 0) return LLMC_OK;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    llmc_shard shard;
    llmc_shard_header header;
    llmc_shard_inspect(path, &shard, &header, NULL);
    if (shard.kind != LLMC_NOT_A_SHARD) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: is not a token shard, and would be replaced: move it, or choose another "
                     "--out",
                     path);
}

static llmc_status delete_if_stale(void *user, const char *folder, const char *name,
                                   llmc_error *error) {
    llmc_shard_writer *writer = user;
    LLMC_TRY(check_earlier_file(user, folder, name, error));
    bool is_stale = number_of(writer, name) >= writer->shards;
    return is_stale ? llmc_staging_delete(&writer->staging, name, error) : LLMC_OK;
}

llmc_status llmc_shard_writer_open(llmc_shard_writer *writer, const char *prefix,
                                   int64_t shard_tokens, const llmc_tokenizer *tokenizer,
                                   const llmc_paths *inputs, llmc_error *error) {
    const llmc_tokenizer_info *info = llmc_tokenizer_describe(tokenizer);
    writer->prefix = prefix;
    writer->inputs = inputs;
    writer->shard_tokens = shard_tokens;
    writer->kind = info->vocabulary <= UINT16_MAX + 1 ? LLMC_SHARD_16 : LLMC_SHARD_32;
    writer->header =
        (llmc_shard_header){.mark = LLMC_SHARD_RECORD_MARK,
                            .vocabulary = (int32_t)info->vocabulary,
                            .delimiter = info->delimiter,
                            .chat_template = llmc_chat_describe(tokenizer)->hash,
                            .tokenizer = llmc_tokenizer_hash(tokenizer, info->vocabulary)};
    char folder[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_parent(folder, prefix, error));
    LLMC_TRY(llmc_staging_open_set(&writer->staging, folder, llmc_path_name(prefix), NULL, error));
    return llmc_list_folder(folder, check_earlier_file, writer, error);
}

// ---- One shard

static llmc_status write_pending(llmc_shard_writer *writer, llmc_error *error) {
    LLMC_TRY(llmc_buffer_status(&writer->pending, error));
    size_t size = writer->pending.size;
    writer->pending.size = 0;
    return llmc_file_write(&writer->file, writer->pending.bytes, size, error);
}

static llmc_status open_shard(llmc_shard_writer *writer, llmc_error *error) {
    llmc_shard_header *header = &writer->header;
    header->magic = llmc_shard_format_of(writer->kind).magic;
    header->version = llmc_shard_format_of(writer->kind).version;
    header->tokens = 0;
    header->index = (int32_t)writer->shards++;
    header->previous = header->checksum;
    memset(header->sources, 0, sizeof header->sources);
    writer->source_count = 0;
    writer->last_input = -1;
    llmc_buffer_append(&writer->pending, header, sizeof *header); // written again at the end
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(path, error, "%s/%s_%06" PRId32 ".bin", writer->staging.draft,
                              llmc_path_name(writer->prefix), header->index));
    return llmc_file_create(&writer->file, path, error);
}

static llmc_status close_shard(llmc_shard_writer *writer, llmc_error *error) {
    if (!writer->file.is_open) return LLMC_OK;
    llmc_shard_header *header = &writer->header;
    LLMC_TRY(write_pending(writer, error));
    LLMC_TRY(llmc_xxh64_file(writer->file.path, sizeof *header, &header->checksum, error));
    LLMC_TRY(llmc_file_overwrite(&writer->file, 0, header, sizeof *header, error));
    return llmc_file_finish(&writer->file, LLMC_OK, error);
}

static void add_source(llmc_shard_writer *writer, int64_t input) {
    if (input == writer->last_input || writer->source_count == LLMC_SHARD_SOURCES) return;
    writer->last_input = input;
    uint64_t hash = llmc_source_hash(writer->inputs->paths[input]);
    if (hash) writer->header.sources[writer->source_count++] = hash;
}

static void add_tokens(llmc_shard_writer *writer, const llmc_token_run *run, int64_t first,
                       int64_t count) {
    llmc_shard_kind kind = writer->kind;
    size_t bytes = (size_t)(count * llmc_shard_format_of(kind).token_bytes);
    void *room = llmc_buffer_extend(&writer->pending, bytes);
    if (!room) return;
    if (kind == LLMC_SHARD_16) {
        for (int64_t i = 0; i < count; i++) ((uint16_t *)room)[i] = (uint16_t)run->ids[first + i];
    } else if (kind == LLMC_SHARD_32) {
        memcpy(room, run->ids + first, bytes);
    } else {
        for (int64_t i = 0; i < count; i++) {
            ((uint32_t *)room)[i] = llmc_run_word(run, first + i, writer->header.delimiter);
        }
    }
    writer->header.tokens += (int32_t)count;
    writer->tokens += count;
}

llmc_status llmc_shard_write(void *user, const llmc_token_run *run, llmc_error *error) {
    llmc_shard_writer *writer = user;
    if (run->is_example && writer->kind != LLMC_SHARD_EXAMPLES) {
        LLMC_TRY(close_shard(writer, error));
        writer->kind = LLMC_SHARD_EXAMPLES;
    }
    for (int64_t done = 0, count; done < run->count; done += count) {
        if (!writer->file.is_open) LLMC_TRY(open_shard(writer, error));
        count = llmc_min(run->count - done, writer->shard_tokens - writer->header.tokens);
        add_source(writer, run->file);
        add_tokens(writer, run, done, count);
        if (writer->header.tokens == writer->shard_tokens) LLMC_TRY(close_shard(writer, error));
    }
    bool is_due = writer->pending.size >= LLMC_MIB || writer->pending.failed;
    return is_due ? write_pending(writer, error) : LLMC_OK;
}

// ---- The whole set

static llmc_status publish(llmc_shard_writer *writer, llmc_error *error) {
    if (writer->tokens == 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: no shard is written: the input has no text",
                         writer->prefix);
    }
    LLMC_TRY(close_shard(writer, error));
    LLMC_TRY(llmc_list_folder(writer->staging.destination, delete_if_stale, writer, error));
    return llmc_staging_publish(&writer->staging, error);
}

llmc_status llmc_shard_writer_finish(llmc_shard_writer *writer, llmc_status status,
                                     llmc_error *error) {
    if (status == LLMC_OK) status = publish(writer, error);
    llmc_file_close(&writer->file);
    llmc_buffer_free(&writer->pending);
    llmc_staging_close(&writer->staging);
    return status;
}
