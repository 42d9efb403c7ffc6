#include <inttypes.h>
#include <stdlib.h>

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/io/binary.h"
#include "llmc/io/legacy.h"
#include "llmc/io/presets.h"

enum { MAGIC, VERSION, MAX_LENGTH, VOCABULARY, LAYERS, HEADS, WIDTH, PADDED_VOCABULARY };
enum { VERSION_FP32 = 3, VERSION_BF16 = 5 };

static const llmc_tensor_role ORDER[] = {
    LLMC_TENSOR_TOKEN_EMBEDDING,
    LLMC_TENSOR_POSITION_EMBEDDING,
    LLMC_TENSOR_ATTENTION_NORM_WEIGHT,
    LLMC_TENSOR_ATTENTION_NORM_BIAS,
    LLMC_TENSOR_QKV_WEIGHT,
    LLMC_TENSOR_QKV_BIAS,
    LLMC_TENSOR_ATTENTION_OUT_WEIGHT,
    LLMC_TENSOR_ATTENTION_OUT_BIAS,
    LLMC_TENSOR_MLP_NORM_WEIGHT,
    LLMC_TENSOR_MLP_NORM_BIAS,
    LLMC_TENSOR_MLP_UP_WEIGHT,
    LLMC_TENSOR_MLP_UP_BIAS,
    LLMC_TENSOR_MLP_DOWN_WEIGHT,
    LLMC_TENSOR_MLP_DOWN_BIAS,
    LLMC_TENSOR_FINAL_NORM_WEIGHT,
    LLMC_TENSOR_FINAL_NORM_BIAS,
};

// The tensors of one role: `layers` of them, each of `count` elements and `padding` zeros.
typedef struct group {
    int64_t layers, count, padding;
} group;

static group group_of(const llmc_legacy_tensors *tensors, llmc_tensor_role role) {
    const llmc_config *config = &tensors->config;
    llmc_tensor_info info = {0};
    llmc_tensor_describe(config, llmc_tensor_find(config, role, 0), &info, NULL);
    int64_t rows = role == LLMC_TENSOR_TOKEN_EMBEDDING ? tensors->padded_vocabulary : info.rows;
    return (group){info.layer < 0 ? 1 : config->layers, info.rows * info.columns,
                   (rows - info.rows) * info.columns};
}

int64_t llmc_legacy_element_count(const llmc_legacy_tensors *tensors) {
    return llmc_parameter_count(&tensors->config) +
           group_of(tensors, LLMC_TENSOR_TOKEN_EMBEDDING).padding;
}

static llmc_status read_tensor(void *user, int64_t tensor, int64_t first, int64_t count,
                               float *values, llmc_error *error) {
    const llmc_legacy_tensors *tensors = user;
    llmc_tensor_info info = {0};
    LLMC_TRY(llmc_tensor_describe(&tensors->config, tensor, &info, error));
    LLMC_REQUIRE(first >= 0 && count <= info.rows * info.columns - first, error,
                 "a read runs past the end of %s", info.name);
    int64_t before = 0, size = 0;
    for (size_t i = 0; i < LLMC_COUNT(ORDER) && size == 0; i++) {
        group g = group_of(tensors, ORDER[i]);
        bool is_ours = ORDER[i] == info.role;
        before += (g.count + g.padding) * (is_ours ? llmc_max(info.layer, 0) : g.layers);
        if (is_ours) size = g.count + g.padding;
    }
    int64_t share = size / tensors->parts;
    if (share == 0 || size % tensors->parts != 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: %s cannot be split over %" PRId64 " ranks",
                         tensors->files->path, info.name, tensors->parts);
    }
    for (int64_t done = 0; done < count;) {
        int64_t at = first + done, run = llmc_min(count - done, share - at % share);
        uint64_t element = (uint64_t)(before / tensors->parts + at % share);
        LLMC_TRY(llmc_read_floats(&tensors->files[at / share],
                                  tensors->start + element * llmc_dtype_bytes(tensors->dtype),
                                  tensors->dtype, run, values + done, error));
        done += run;
    }
    return LLMC_OK;
}

llmc_tensor_reader llmc_legacy_reader(llmc_legacy_tensors *tensors) {
    return (llmc_tensor_reader){read_tensor, tensors};
}

llmc_status llmc_legacy_open(llmc_file *file, const char *path, int32_t magic, const char *kind,
                             llmc_legacy_header *header, llmc_error *error) {
    *header = (llmc_legacy_header){0};
    LLMC_TRY(llmc_file_open(file, path, error));
    if (file->size >= 4) LLMC_TRY(llmc_file_read(file, 0, header, 4, error));
    if (header->words[MAGIC] != magic) return llmc_refuse_foreign_file(file, kind, error);
    return llmc_file_read(file, 0, header, sizeof *header, error);
}

static llmc_status read_shape(llmc_legacy_tensors *weights, const int32_t *words, const char *path,
                              llmc_error *error) {
    weights->config = (llmc_config){.size = sizeof weights->config,
                                    .vocabulary = words[VOCABULARY],
                                    .max_length = words[MAX_LENGTH],
                                    .layers = words[LAYERS],
                                    .width = words[WIDTH],
                                    .heads = words[HEADS]};
    llmc_error cause;
    if (llmc_config_complete(&weights->config, &cause) != LLMC_OK) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: its header is damaged: %s", path,
                         cause.message);
    }
    weights->padded_vocabulary = words[PADDED_VOCABULARY];
    if (weights->padded_vocabulary >= weights->config.vocabulary) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: its header is damaged: %" PRId32 " tokens are padded to %" PRId32, path,
                     words[VOCABULARY], words[PADDED_VOCABULARY]);
}

llmc_status llmc_legacy_open_model(llmc_file *file, const char *path, llmc_legacy_tensors *weights,
                                   llmc_error *error) {
    llmc_legacy_header header;
    LLMC_TRY(llmc_legacy_open(file, path, LLMC_LEGACY_MODEL_MAGIC, "an llm.c GPT-2 model file",
                              &header, error));
    int32_t version = header.words[VERSION];
    if (version != VERSION_FP32 && version != VERSION_BF16) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: is of version %" PRId32 "; llmc reads 3 (fp32) and 5 (bf16)", path,
                         version);
    }
    *weights = (llmc_legacy_tensors){.dtype = version == VERSION_FP32 ? LLMC_F32 : LLMC_BF16,
                                     .files = file,
                                     .parts = 1,
                                     .start = sizeof header};
    LLMC_TRY(read_shape(weights, header.words, path, error));
    uint64_t size = sizeof header +
                    (uint64_t)llmc_legacy_element_count(weights) * llmc_dtype_bytes(weights->dtype);
    if (file->size == size) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: is %s: it has %" PRIu64 " bytes, and its header calls for %" PRIu64, path,
                     file->size < size ? "cut short" : "too long", file->size, size);
}

typedef struct model_file {
    llmc_legacy_tensors weights; // first, so that the reader's `user` is the whole struct
    llmc_file file;
} model_file;

static void close_model(void *user) {
    model_file *model = user;
    llmc_file_close(&model->file);
    free(model);
}

llmc_status llmc_legacy_open_source(llmc_model_source *source, llmc_error *error) {
    model_file *model = calloc(1, sizeof *model);
    if (!model) return LLMC_NO_MEMORY(error);
    source->weights = llmc_legacy_reader(&model->weights);
    source->close_weights = close_model;
    LLMC_TRY(llmc_legacy_open_model(&model->file, source->path, &model->weights, error));
    source->config = model->weights.config;
    source->dtype = model->weights.dtype;
    if (source->config.vocabulary == LLMC_GPT2_VOCABULARY) source->tokens = LLMC_GPT2_TOKENS;
    return LLMC_OK;
}

// ---------------------------------------------------------------------------------------------
// Writing

typedef struct sink {
    llmc_file file;
    llmc_dtype dtype;
} sink;

static llmc_status write_values(void *user, const float *values, int64_t first, int64_t count,
                                llmc_error *error) {
    (void)first;
    sink *out = user;
    return llmc_write_floats(&out->file, out->dtype, count, values, error);
}

static llmc_status write_model(sink *out, const llmc_export *model, llmc_error *error) {
    static const float zeros[4096];
    const llmc_config *config = model->config;
    llmc_legacy_tensors layout = {
        .config = *config,
        .padded_vocabulary = llmc_round_up(config->vocabulary, LLMC_LEGACY_VOCABULARY_MULTIPLE)};
    llmc_legacy_header header = {
        {LLMC_LEGACY_MODEL_MAGIC, out->dtype == LLMC_F32 ? VERSION_FP32 : VERSION_BF16,
         (int32_t)config->max_length, (int32_t)config->vocabulary, (int32_t)config->layers,
         (int32_t)config->heads, (int32_t)config->width, (int32_t)layout.padded_vocabulary}};
    LLMC_TRY(llmc_file_write(&out->file, &header, sizeof header, error));
    for (size_t i = 0; i < LLMC_COUNT(ORDER); i++) {
        group g = group_of(&layout, ORDER[i]);
        for (int64_t layer = 0; layer < g.layers; layer++) {
            LLMC_TRY(llmc_stream_tensor(model->weights, llmc_tensor_find(config, ORDER[i], layer),
                                        0, g.count, write_values, out, error));
        }
        for (int64_t left = g.padding; left > 0; left -= LLMC_COUNT(zeros)) {
            LLMC_TRY(write_values(out, zeros, 0, llmc_min(left, LLMC_COUNT(zeros)), error));
        }
    }
    return LLMC_OK;
}

// What the header has no word for, or NULL.
static const char *inexpressible_part(const llmc_export *model) {
    const llmc_config *c = model->config;
    if (c->family != LLMC_FAMILY_GPT2) return "any family but GPT-2; use a Hugging Face folder";
    if (c->softcap != 0) return "a softcap on the logits";
    if (c->untied_head) return "an untied head";
    if (c->mlp_width != 4 * c->width) return "an MLP that is not four times the width";
    if ((float)c->norm_epsilon != 1e-5f) return "a norm epsilon other than 1e-5";
    if (c->kv_heads != c->heads || c->heads * c->head_size != c->width) return "these heads";
    return model->dtype == LLMC_F16 ? "fp16 weights" : NULL;
}

llmc_status llmc_write_legacy_model(const char *path, const llmc_export *model, llmc_error *error) {
    const char *part = inexpressible_part(model);
    if (part) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED, "an llm.c model file cannot hold %s", part);
    }
    sink out = {.dtype = model->dtype};
    LLMC_TRY(llmc_file_create(&out.file, path, error));
    return llmc_file_finish(&out.file, write_model(&out, model, error), error);
}
