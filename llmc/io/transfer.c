// Moving tensors between files and models in bounded memory.
#include <float.h>
#include <stdlib.h>

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/base/random.h"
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
    if (!values) return LLMC_NO_MEMORY(error);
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
    if (!*values) return LLMC_NO_MEMORY(error);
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
    uint64_t hash;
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

// From f->tensor on.
static llmc_status stream_tensors(const llmc_config *config, llmc_tensor_reader reader,
                                  llmc_values_taker *take, filling *f, llmc_error *error) {
    for (; f->tensor < llmc_tensor_count(config); f->tensor++) {
        LLMC_TRY(llmc_tensor_describe(config, f->tensor, &f->info, error));
        int64_t count = f->info.rows * f->info.columns;
        LLMC_TRY(llmc_stream_tensor(reader, f->tensor, 0, count, take, f, error));
    }
    return LLMC_OK;
}

llmc_status llmc_model_fill(llmc_model *model, llmc_tensor_state state, llmc_tensor_reader reader,
                            const char *name, llmc_error *error) {
    const llmc_config *config = llmc_model_config(model);
    filling f = {model, state, .tensor = llmc_first_saved_tensor(config), .name = name};
    return stream_tensors(config, reader, fill_piece, &f, error);
}

llmc_status llmc_check_same_tensors(const llmc_config *found, const llmc_config *wanted,
                                    const char *name, llmc_error *error) {
    llmc_config compared = found->lora_rank ? *wanted : llmc_without_adapter(*wanted);
    if (found->lora_rank != compared.lora_rank || found->lora_alpha != compared.lora_alpha ||
        !llmc_same_targets(found, &compared)) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: its adapter has another rank, alpha or targets than the model's",
                         name);
    }
    bool same = llmc_tensor_count(found) == llmc_tensor_count(&compared);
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

// ---- Loading, and an adapter's base

// The hash is of the values, so it outlives a new split into files or a wider type.
static llmc_status hash_piece(void *user, const float *values, int64_t first, int64_t count,
                              llmc_error *error) {
    filling *f = user;
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += (uint64_t)llmc_float_bits(values[i]) * ((uint32_t)i * 0x9e3779b2u + 1);
    }
    f->hash = llmc_random(f->hash, sum);
    return f->model ? fill_piece(f, values, first, count, error) : LLMC_OK;
}

// Reads the weights under any adapter, into `model` unless that is NULL.
static llmc_status read_base(const llmc_model_source *source, llmc_model *model, uint64_t *hash,
                             llmc_error *error) {
    const llmc_config base = llmc_without_adapter(source->config);
    filling f = {.model = model, .state = LLMC_STATE_WEIGHT, .name = source->base.name};
    const double settings[] = {(double)base.heads, base.norm_epsilon, base.rope_theta,
                               base.rope_factor};
    for (size_t i = 0; i < LLMC_COUNT(settings); i++) {
        f.hash = llmc_random(f.hash, llmc_float_bits((float)settings[i]));
    }
    // Checkpoints hold hashes from before these settings, so the usual values leave it as it is.
    for (int64_t layer = 0; layer < base.layers; layer++) {
        int64_t later[] = {llmc_window_of(&base, layer),
                           !llmc_pattern_has(base.rope_pattern, layer),
                           llmc_query_scalar(&base) - base.head_size, base.rope_scaling};
        for (size_t i = 0; i < LLMC_COUNT(later); i++) {
            if (later[i]) f.hash = llmc_random(f.hash + i, later[i] * base.layers + layer);
        }
    }
    LLMC_TRY(stream_tensors(&base, source->weights, hash_piece, &f, error));
    *hash = f.hash;
    if (!source->base.hash || source->base.hash == f.hash) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: its base model, %s, has changed since this adapter was trained. Put the "
                     "original back",
                     source->path, source->base.name);
}

llmc_status llmc_source_check_base(const llmc_model_source *source, llmc_error *error) {
    uint64_t hash;
    return source->base.hash ? read_base(source, NULL, &hash, error) : LLMC_OK;
}

llmc_status llmc_source_load(const llmc_model_source *source, llmc_model *model,
                             llmc_error *error) {
    LLMC_REQUIRE(source->weights.read, error, "%s: has no weights to load", source->path);
    const llmc_config *found = &source->config, *wanted = llmc_model_config(model);
    LLMC_TRY(llmc_check_same_tensors(found, wanted, source->path, error));
    if (wanted->lora_rank) {
        llmc_lora_base base = source->base;
        LLMC_TRY(read_base(source, model, &base.hash, error));
        *llmc_model_base(model) = base;
        if (!found->lora_rank) return LLMC_OK;
    }
    return llmc_model_fill(model, LLMC_STATE_WEIGHT, source->weights, source->path, error);
}
