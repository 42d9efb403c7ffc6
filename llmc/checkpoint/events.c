#include "llmc/checkpoint/events.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "llmc/base/buffer.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"

// TensorBoard reads a folder's files in the order of their names. A time stands between these.
#define PREFIX "events.out.tfevents."
#define SUFFIX ".llmc"
#define FILE_VERSION "brain.Event:2"

// Protocol buffer keys: a field's number times 8, plus its wire type.
enum {
    EVENT_WALL_TIME = 1 * 8 + 1,
    EVENT_STEP = 2 * 8 + 0,
    EVENT_FILE_VERSION = 3 * 8 + 2,
    EVENT_SUMMARY = 5 * 8 + 2,
    SUMMARY_VALUE = 1 * 8 + 2,
    VALUE_TAG = 1 * 8 + 2,
    VALUE_SIMPLE = 2 * 8 + 5,
};

// A record is a 64-bit length, its check, that many bytes, and their check.
enum { HEAD_BYTES = 12, CHECK_BYTES = 4, STEP_AT = 9, PIECE_BYTES = 1 << 16 };

// TFRecord's masked CRC-32C.
static uint32_t check_of(const void *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (0x82f63b78 & -(crc & 1));
    }
    crc = ~crc;
    return ((crc >> 15) | (crc << 17)) + 0xa282ead8;
}

// ---- Writing

static void put_varint(llmc_buffer *out, uint64_t value) {
    do {
        uint8_t byte = (value & 0x7f) | (value > 0x7f ? 0x80 : 0);
        llmc_buffer_append(out, &byte, 1);
    } while (value >>= 7);
}

static void put_bytes(llmc_buffer *out, int key, const void *bytes, size_t size) {
    put_varint(out, (uint64_t)key);
    put_varint(out, size);
    llmc_buffer_append(out, bytes, size);
}

// Moves `message` into a field of `out`.
static void put_message(llmc_buffer *out, int key, llmc_buffer *message) {
    if (!message->failed) put_bytes(out, key, message->bytes, message->size);
    out->failed |= message->failed;
    llmc_buffer_free(message);
}

// Leaves room for the record's head.
static llmc_buffer start_event(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double wall_time = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    llmc_buffer record = {0};
    llmc_buffer_extend(&record, HEAD_BYTES);
    put_varint(&record, EVENT_WALL_TIME);
    llmc_buffer_append(&record, &wall_time, sizeof wall_time);
    return record;
}

// Completes, writes and frees the record.
static llmc_status put_event(llmc_file *file, llmc_buffer *record, llmc_error *error) {
    llmc_buffer_extend(record, CHECK_BYTES);
    llmc_status status = llmc_buffer_status(record, error);
    if (status == LLMC_OK) {
        uint64_t length = record->size - HEAD_BYTES - CHECK_BYTES;
        char *event = record->bytes + HEAD_BYTES;
        memcpy(record->bytes, &length, sizeof length);
        memcpy(event - CHECK_BYTES, &(uint32_t){check_of(&length, sizeof length)}, CHECK_BYTES);
        memcpy(event + length, &(uint32_t){check_of(event, length)}, CHECK_BYTES);
        status = llmc_file_write(file, record->bytes, record->size, error);
    }
    llmc_buffer_free(record);
    return status;
}

llmc_status llmc_events_write(llmc_file *file, int64_t step, const llmc_scalar *scalars,
                              size_t count, llmc_error *error) {
    if (!file->is_open) return LLMC_OK;
    llmc_buffer record = start_event(), summary = {0};
    for (size_t i = 0; i < count; i++) {
        llmc_buffer value = {0};
        put_bytes(&value, VALUE_TAG, scalars[i].tag, strlen(scalars[i].tag));
        put_varint(&value, VALUE_SIMPLE);
        llmc_buffer_append(&value, &(float){(float)scalars[i].value}, sizeof(float));
        put_message(&summary, SUMMARY_VALUE, &value);
    }
    put_varint(&record, EVENT_STEP);
    put_varint(&record, (uint64_t)step);
    put_message(&record, EVENT_SUMMARY, &summary);
    return put_event(file, &record, error);
}

// ---- Going back

static uint64_t take_varint(const uint8_t **at, const uint8_t *end) {
    uint64_t value = 0;
    for (int shift = 0; *at < end && shift < 63; shift += 7) {
        uint8_t byte = *(*at)++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) break;
    }
    return value;
}

// The steps that were done before an event of ours, or -1 for the one that starts a file.
static int64_t steps_before(const uint8_t *event, size_t size) {
    if (size <= STEP_AT || event[STEP_AT] != EVENT_STEP) return -1;
    const uint8_t *at = event + STEP_AT + 1, *end = event + size;
    int64_t step = (int64_t)take_varint(&at, end);
    // A key and a length each for the summary, its first value and that value's tag.
    for (int i = 0; i < 6; i++) take_varint(&at, end);
    size_t length = strlen(LLMC_TRAIN_TAG);
    return step - ((size_t)(end - at) >= length && memcmp(at, LLMC_TRAIN_TAG, length) == 0);
}

// The size of the whole, sound record at the start of `bytes`, or 0.
static size_t record_size(const uint8_t *bytes, size_t size) {
    uint64_t length;
    if (size < HEAD_BYTES + CHECK_BYTES) return 0;
    memcpy(&length, bytes, sizeof length);
    if (length > size - HEAD_BYTES - CHECK_BYTES) return 0;
    uint32_t check = check_of(bytes + HEAD_BYTES, length);
    if (memcmp(bytes + HEAD_BYTES + length, &check, CHECK_BYTES) != 0) return 0;
    return HEAD_BYTES + length + CHECK_BYTES;
}

// Finds the end of the last scalars before the first from `step` on; 0 if there are none.
static llmc_status measure_kept(const llmc_file *file, int64_t step, uint64_t *kept,
                                llmc_error *error) {
    uint8_t piece[PIECE_BYTES];
    *kept = 0;
    for (uint64_t start = 0, used = 1; used > 0; start += used) {
        size_t size = (size_t)llmc_min(sizeof piece, (int64_t)(file->size - start));
        LLMC_TRY(llmc_file_read(file, start, piece, size, error));
        used = 0;
        for (size_t next; (next = record_size(piece + used, size - used)); used += next) {
            int64_t before =
                steps_before(piece + used + HEAD_BYTES, next - HEAD_BYTES - CHECK_BYTES);
            if (before >= step) return LLMC_OK;
            if (before >= 0) *kept = start + used + next;
        }
    }
    return LLMC_OK;
}

typedef struct rewinding {
    int64_t step;
    int64_t stamp; // later than that of every file so far
} rewinding;

static llmc_status rewind_file(void *user, const char *folder, const char *name,
                               llmc_error *error) {
    rewinding *to = user;
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0 || !llmc_ends_with(name, SUFFIX)) return LLMC_OK;
    int64_t stamp = strtoll(name + strlen(PREFIX), NULL, 10);
    if (stamp >= to->stamp && stamp < INT64_MAX) to->stamp = stamp + 1;

    char path[LLMC_PATH_BYTES];
    llmc_file file = {0};
    uint64_t kept;
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    LLMC_TRY(llmc_file_open(&file, path, error));
    uint64_t size = file.size;
    llmc_status status = measure_kept(&file, to->step, &kept, error);
    llmc_file_close(&file);
    LLMC_TRY(status);
    if (kept == 0) return llmc_remove(path, error);
    if (kept == size || truncate(path, (off_t)kept) == 0) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: cannot cut it back to step %" PRId64, path,
                     to->step);
}

llmc_status llmc_events_open(llmc_file *file, const char *folder, int64_t step, llmc_error *error) {
    rewinding to = {step, time(NULL)};
    LLMC_TRY(llmc_list_folder(folder, rewind_file, &to, error));
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_format(path, error, "%s/" PREFIX "%010" PRId64 SUFFIX, folder, to.stamp));
    LLMC_TRY(llmc_file_open_to_append(file, path, error));
    llmc_buffer record = start_event();
    put_bytes(&record, EVENT_FILE_VERSION, FILE_VERSION, strlen(FILE_VERSION));
    return put_event(file, &record, error);
}
