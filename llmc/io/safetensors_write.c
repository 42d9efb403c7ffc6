#include <inttypes.h>

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/io/binary.h"
#include "llmc/io/safetensors.h"

void llmc_safetensors_declare(llmc_safetensors_writer *writer, const char *name, int rank,
                              const int64_t *shape) {
    llmc_buffer *out = &writer->entries;
    llmc_buffer_printf(out, ",");
    llmc_json_write_string(out, name, strlen(name));
    llmc_buffer_printf(out, ":{\"dtype\":\"%s\",\"shape\":[", llmc_safetensors_type(writer->dtype));
    int64_t count = 1, width = (int64_t)llmc_dtype_bytes(writer->dtype);
    for (int i = 0; i < rank; i++) {
        llmc_buffer_printf(out, "%s%" PRId64, i ? "," : "", shape[i]);
        count *= shape[i];
    }
    llmc_buffer_printf(out, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}",
                       writer->declared * width, (writer->declared + count) * width);
    writer->declared += count;
}

llmc_status llmc_safetensors_begin(llmc_safetensors_writer *writer, const char *path,
                                   llmc_error *error) {
    LLMC_TRY(llmc_buffer_status(&writer->entries, error));
    static const char opening[] = "{\"__metadata__\":{\"format\":\"pt\"";
    // Spaces after the closing brace align the data, for readers that map the file.
    int64_t used = (int64_t)(strlen(opening) + writer->metadata.size + 1 + writer->entries.size);
    int64_t length = llmc_round_up(used + 1, 8);
    llmc_buffer header = {0};
    llmc_buffer_append(&header, &length, sizeof length);
    llmc_buffer_append(&header, opening, strlen(opening));
    llmc_buffer_append(&header, writer->metadata.bytes, writer->metadata.size);
    llmc_buffer_append(&header, "}", 1);
    llmc_buffer_append(&header, writer->entries.bytes, writer->entries.size);
    llmc_buffer_append(&header, "}       ", (size_t)(length - used));
    llmc_status status = llmc_buffer_status(&header, error);
    if (status == LLMC_OK) status = llmc_file_create(&writer->file, path, error);
    if (status == LLMC_OK)
        status = llmc_file_write(&writer->file, header.bytes, header.size, error);
    llmc_buffer_free(&header);
    return status;
}

llmc_status llmc_safetensors_write(llmc_safetensors_writer *writer, const float *values,
                                   int64_t count, llmc_error *error) {
    writer->written += count;
    return llmc_write_floats(&writer->file, writer->dtype, count, values, error);
}

llmc_status llmc_safetensors_finish(llmc_safetensors_writer *writer, llmc_status status,
                                    llmc_error *error) {
    llmc_buffer_free(&writer->metadata);
    llmc_buffer_free(&writer->entries);
    if (status == LLMC_OK && writer->written != writer->declared) {
        status = LLMC_FAIL(error, LLMC_ERROR_ARGUMENT,
                           "%s: %" PRId64 " values were declared and %" PRId64 " written",
                           writer->file.path, writer->declared, writer->written);
    }
    return llmc_file_finish(&writer->file, status, error);
}
