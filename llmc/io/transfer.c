// Moving tensors between files and models in bounded memory.
#include <float.h>
#include <stdlib.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/model_source.h"

enum { PIECE_ELEMENTS = 1 << 20 };

static llmc_status read_model(void *model, int64_t tensor, int64_t first, int64_t count,
                              float *values, llmc_error *error) {
    return llmc_model_read(model, LLMC_STATE_WEIGHT, tensor, first, count, values, error);
}

llmc_tensor_reader llmc_model_weights(llmc_model *model) {
    return (llmc_tensor_reader){read_model, model};
}

llmc_status llmc_stream_tensor(llmc_tensor_reader reader, int64_t tensor, int64_t first,
                               int64_t count, llmc_values_taker *take, void *user,
                               llmc_error *error) {
    float *values = malloc(sizeof *values * (size_t)llmc_min(count + 1, PIECE_ELEMENTS));
    if (!values) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    llmc_status status = LLMC_OK;
    for (int64_t at = first; status == LLMC_OK && at < first + count; at += PIECE_ELEMENTS) {
        int64_t piece = llmc_min(PIECE_ELEMENTS, first + count - at);
        status = reader.read(reader.user, tensor, at, piece, values, error);
        if (status == LLMC_OK) status = take(user, values, at, piece, error);
    }
    free(values);
    return status;
}

// to[column * to_stride + row] = from[row * columns + column]
static void transpose(const float *from, int64_t rows, int64_t columns, float *to,
                      int64_t to_stride) {
    enum { BAND = 16 }; // rows that fill one cache line of `to`
    for (int64_t band = 0; band < rows; band += BAND) {
        int64_t end = llmc_min(band + BAND, rows);
        for (int64_t column = 0; column < columns; column++) {
            for (int64_t row = band; row < end; row++) {
                to[column * to_stride + row] = from[row * columns + column];
            }
        }
    }
}

llmc_status llmc_read_transposed(llmc_tensor_reader reader, int64_t tensor, int64_t rows,
                                 int64_t columns, float **values, llmc_error *error) {
    enum { READ_ROWS = 64 };
    *values = malloc(sizeof(float) * (size_t)((rows + llmc_min(rows, READ_ROWS)) * columns));
    if (!*values) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    float *band = *values + rows * columns;
    for (int64_t row = 0; row < rows; row += READ_ROWS) {
        int64_t height = llmc_min(READ_ROWS, rows - row);
        LLMC_TRY(reader.read(reader.user, tensor, row * columns, height * columns, band, error));
        transpose(band, height, columns, *values + row, rows);
    }
    return LLMC_OK;
}

typedef struct filling {
    llmc_model *model;
    llmc_tensor_state state;
    int64_t tensor;
    llmc_tensor_info info;
    const char *name;
} filling;

static llmc_status fill_piece(void *user, const float *values, int64_t first, int64_t count,
                              llmc_error *error) {
    const filling *f = user;
    bool is_square = f->state == LLMC_STATE_SECOND_MOMENT;
    float least = is_square ? 0 : -FLT_MAX;
    int good = 1;
    for (int64_t i = 0; i < count; i++) good &= (values[i] >= least) & (values[i] <= FLT_MAX);
    if (!good) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: %s holds a value that is %snot finite",
                         f->name, f->info.name, is_square ? "negative or " : "");
    }
    return llmc_model_write(f->model, f->state, f->tensor, first, count, values, error);
}

llmc_status llmc_model_fill(llmc_model *model, llmc_tensor_state state, llmc_tensor_reader reader,
                            const char *name, llmc_error *error) {
    const llmc_config *config = llmc_model_config(model);
    filling f = {.model = model, .state = state, .name = name};
    for (; f.tensor < llmc_tensor_count(config); f.tensor++) {
        LLMC_TRY(llmc_tensor_describe(config, f.tensor, &f.info, error));
        int64_t count = f.info.rows * f.info.columns;
        LLMC_TRY(llmc_stream_tensor(reader, f.tensor, 0, count, fill_piece, &f, error));
    }
    return LLMC_OK;
}

llmc_status llmc_check_same_tensors(const llmc_config *found, const llmc_config *wanted,
                                    const char *name, llmc_error *error) {
    bool same = llmc_tensor_count(found) == llmc_tensor_count(wanted);
    for (int64_t tensor = 0; same && tensor < llmc_tensor_count(found); tensor++) {
        llmc_tensor_info a = {0}, b = {0};
        LLMC_TRY(llmc_tensor_describe(found, tensor, &a, error));
        LLMC_TRY(llmc_tensor_describe(wanted, tensor, &b, error));
        same = a.role == b.role && a.rows == b.rows && a.columns == b.columns;
    }
    if (same) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: its tensors have other shapes than the model's",
                     name);
}

llmc_status llmc_source_load(const llmc_model_source *source, llmc_model *model,
                             llmc_error *error) {
    LLMC_REQUIRE(source->weights.read, error, "%s: has no weights to load", source->path);
    LLMC_TRY(
        llmc_check_same_tensors(&source->config, llmc_model_config(model), source->path, error));
    return llmc_model_fill(model, LLMC_STATE_WEIGHT, source->weights, source->path, error);
}
