// Shards keep hidden names until all are whole, so that no glob ever matches half a data set.
#include <inttypes.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/data/shard.h"

static llmc_status final_path(const llmc_shard_writer *writer, int64_t shard, char *path,
                              llmc_error *error) {
    return llmc_path_format(path, error, "%s_%06" PRId64 ".bin", writer->prefix, shard);
}

static llmc_status hidden_path(const llmc_shard_writer *writer, int64_t shard, char *path,
                               llmc_error *error) {
    const char *name = llmc_path_name(writer->prefix);
    return llmc_path_format(path, error, "%.*s.%s_%06" PRId64 ".tmp", (int)(name - writer->prefix),
                            writer->prefix, name, shard);
}

static llmc_status write_pending(llmc_shard_writer *writer, llmc_error *error) {
    LLMC_TRY(llmc_buffer_status(&writer->pending, error));
    size_t size = writer->pending.size;
    writer->pending.size = 0;
    return llmc_file_write(&writer->file, writer->pending.bytes, size, error);
}

static llmc_status open_shard(llmc_shard_writer *writer, llmc_error *error) {
    static const char BLANK_HEADER[LLMC_SHARD_HEADER_BYTES] = {0};
    char path[LLMC_PATH_BYTES], folder[LLMC_PATH_BYTES];
    LLMC_TRY(hidden_path(writer, writer->shards++, path, error));
    LLMC_TRY(llmc_path_parent(folder, path, error));
    LLMC_TRY(llmc_make_folder(folder, error));
    writer->file_tokens = 0;
    llmc_buffer_append(&writer->pending, BLANK_HEADER, sizeof BLANK_HEADER);
    return llmc_file_create(&writer->file, path, error);
}

static llmc_status close_shard(llmc_shard_writer *writer, llmc_error *error) {
    if (!writer->file.is_open) return LLMC_OK;
    llmc_shard_format format = llmc_shard_format_of(writer->kind);
    int32_t header[] = {format.magic, format.version, (int32_t)writer->file_tokens};
    LLMC_TRY(write_pending(writer, error));
    LLMC_TRY(llmc_file_overwrite(&writer->file, 0, header, sizeof header, error));
    return llmc_file_finish(&writer->file, LLMC_OK, error);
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
        for (int64_t i = 0; i < count; i++) ((uint32_t *)room)[i] = llmc_run_word(run, first + i);
    }
    writer->file_tokens += count;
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
        count = llmc_min(run->count - done, writer->shard_tokens - writer->file_tokens);
        add_tokens(writer, run, done, count);
        if (writer->file_tokens == writer->shard_tokens) LLMC_TRY(close_shard(writer, error));
    }
    bool is_due = writer->pending.size >= LLMC_MIB || writer->pending.failed;
    return is_due ? write_pending(writer, error) : LLMC_OK;
}

static llmc_status publish(llmc_shard_writer *writer, llmc_error *error) {
    LLMC_TRY(close_shard(writer, error));
    char hidden[LLMC_PATH_BYTES], path[LLMC_PATH_BYTES];
    for (int64_t shard = 0;; shard++) {
        LLMC_TRY(final_path(writer, shard, path, error));
        if (shard < writer->shards) {
            LLMC_TRY(hidden_path(writer, shard, hidden, error));
            LLMC_TRY(llmc_rename(hidden, path, error));
        } else if (llmc_is_file(path)) {
            LLMC_TRY(llmc_remove(path, error));
        } else {
            return LLMC_OK;
        }
    }
}

llmc_status llmc_shard_writer_finish(llmc_shard_writer *writer, llmc_status status,
                                     llmc_error *error) {
    if (status == LLMC_OK && writer->tokens == 0) {
        status = LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: no shard is written: the input has no text",
                           writer->prefix);
    }
    if (status == LLMC_OK) status = publish(writer, error);
    llmc_file_close(&writer->file);
    llmc_buffer_free(&writer->pending);
    char hidden[LLMC_PATH_BYTES];
    for (int64_t shard = 0; shard < writer->shards && status != LLMC_OK; shard++) {
        if (hidden_path(writer, shard, hidden, NULL) == LLMC_OK) llmc_remove(hidden, NULL);
    }
    return status;
}
