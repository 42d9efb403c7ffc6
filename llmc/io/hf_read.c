// Our tensors, out of a Hugging Face folder's.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/hf_files.h"
#include "llmc/io/huggingface.h"

typedef struct folder_weights {
    llmc_config config;
    llmc_hf_files files;
    // A tied model's file may hold the embedding, the head or both, which must then be equal.
    int64_t embedding;
    const llmc_stored_tensor *tied_head;
    // The transposed matrix that was read last, in our layout.
    const llmc_stored_tensor *transposed;
    float *transposed_values;
} folder_weights;

static const llmc_stored_tensor *find_piece(folder_weights *w, int64_t tensor,
                                            const llmc_hf_piece *piece) {
    const llmc_stored_tensor *stored = llmc_hf_files_use(&w->files, piece->name);
    return !stored && tensor == w->embedding ? w->tied_head : stored;
}

static llmc_status read_stored(void *stored, int64_t tensor, int64_t first, int64_t count,
                               float *values, llmc_error *error) {
    (void)tensor;
    return llmc_safetensors_read(stored, first, count, values, error);
}

static llmc_status transpose(folder_weights *w, const llmc_stored_tensor *stored,
                             llmc_error *error) {
    llmc_tensor_reader reader = {read_stored, (void *)stored};
    w->transposed = NULL;
    free(w->transposed_values);
    LLMC_TRY(llmc_read_transposed(reader, 0, stored->shape[0], stored->shape[1],
                                  &w->transposed_values, error));
    w->transposed = stored;
    return LLMC_OK;
}

static llmc_status check_tied_head(const llmc_stored_tensor *head, int64_t first, int64_t count,
                                   const float *embedding, llmc_error *error) {
    enum { BLOCK = 8192 };
    float values[BLOCK];
    for (int64_t done = 0; done < count; done += BLOCK) {
        int64_t block = llmc_min(BLOCK, count - done);
        LLMC_TRY(llmc_safetensors_read(head, first + done, block, values, error));
        if (memcmp((const void *)values, embedding + done, sizeof(float) * (size_t)block) != 0) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA,
                             "%s: lm_head.weight differs from the embedding, though config.json "
                             "ties them; set tie_word_embeddings to false",
                             head->file->path);
        }
    }
    return LLMC_OK;
}

static llmc_status read_weights(void *user, int64_t tensor, int64_t first, int64_t count,
                                float *values, llmc_error *error) {
    folder_weights *w = user;
    llmc_hf_pieces pieces = llmc_hf_pieces_of(&w->config, NULL, tensor);
    for (const llmc_hf_piece *piece = pieces.at; piece < pieces.at + pieces.count; piece++) {
        int64_t from = first - piece->first, share = llmc_min(count, piece->count - from);
        if (from < 0 || share <= 0) continue;
        const llmc_stored_tensor *stored = find_piece(w, tensor, piece);
        if (piece->transposed) {
            if (w->transposed != stored) LLMC_TRY(transpose(w, stored, error));
            memcpy(values, w->transposed_values + from, sizeof(float) * (size_t)share);
        } else {
            LLMC_TRY(llmc_safetensors_read(stored, from, share, values, error));
        }
        if (tensor == w->embedding && w->tied_head && stored != w->tied_head) {
            LLMC_TRY(check_tied_head(w->tied_head, from, share, values, error));
        }
        first += share;
        values += share;
        count -= share;
    }
    LLMC_REQUIRE(count == 0, error, "a read runs past the end of tensor %" PRId64, tensor);
    return LLMC_OK;
}

static void close_weights(void *user) {
    folder_weights *w = user;
    llmc_hf_files_close(&w->files);
    free(w->transposed_values);
    free(w);
}

typedef struct shape_text {
    char text[24 * LLMC_SAFETENSORS_MAX_RANK];
} shape_text;

static shape_text describe_shape(int rank, const int64_t *shape) {
    shape_text out = {{0}};
    for (int i = 0, used = 0; i < rank; i++) {
        used += snprintf(out.text + used, sizeof out.text - (size_t)used, "%s%" PRId64,
                         i ? ", " : "", shape[i]);
    }
    return out;
}

static llmc_status check_piece(const llmc_stored_tensor *stored, const llmc_hf_piece *piece,
                               llmc_error *error) {
    if (!stored->is_float) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: tensor \"%s\" is %.20s; llmc reads F32, F16 and BF16",
                         stored->file->path, stored->name, stored->type);
    }
    shape_text found = describe_shape(stored->rank, stored->shape);
    shape_text wanted = describe_shape(piece->rank, piece->shape);
    if (strcmp(found.text, wanted.text) == 0) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: tensor \"%s\" has the shape [%s], where config.json gives [%s]",
                     stored->file->path, stored->name, found.text, wanted.text);
}

// If even the first tensor is missing, the file probably names them all another way.
static llmc_status refuse_missing(const llmc_hf_files *files, const char *folder, int64_t tensor,
                                  const char *name, llmc_error *error) {
    if (tensor == 0 && files->entry_count > 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: has no tensor \"%s\", which its config.json calls for; its tensors "
                         "have names such as \"%.200s\"",
                         folder, name, files->entries[0].tensor->name);
    }
    return LLMC_FAIL(error, LLMC_ERROR_DATA,
                     "%s: has no tensor \"%s\", which its config.json calls for", folder, name);
}

static llmc_status check_tensors(folder_weights *w, llmc_model_source *source, llmc_error *error) {
    for (int64_t tensor = 0; tensor < llmc_tensor_count(&w->config); tensor++) {
        llmc_hf_pieces pieces = llmc_hf_pieces_of(&w->config, NULL, tensor);
        for (const llmc_hf_piece *piece = pieces.at; piece < pieces.at + pieces.count; piece++) {
            const llmc_stored_tensor *stored = find_piece(w, tensor, piece);
            if (!stored) return refuse_missing(&w->files, source->path, tensor, piece->name, error);
            LLMC_TRY(check_piece(stored, piece, error));
            if (tensor == w->embedding && w->tied_head) {
                LLMC_TRY(check_piece(w->tied_head, piece, error));
            }
            source->dtype =
                tensor == 0 || source->dtype == stored->dtype ? stored->dtype : LLMC_F32;
        }
    }
    return LLMC_OK;
}

static bool is_for_images(const char *name) {
    return strstr(name, "vision_tower.") == name || strstr(name, "multi_modal_projector.") == name;
}

// Older files hold masks and frequencies that follow from the config.
static llmc_status check_leftovers(const llmc_hf_files *files, bool has_vision_tower,
                                   llmc_error *error) {
    for (size_t i = 0; i < files->entry_count; i++) {
        const llmc_hf_entry *entry = &files->entries[i];
        if (entry->used || llmc_ends_with(entry->name, ".attn.bias") ||
            llmc_ends_with(entry->name, ".attn.masked_bias") ||
            llmc_ends_with(entry->name, "rotary_emb.inv_freq") ||
            (has_vision_tower && is_for_images(entry->name))) {
            continue;
        }
        return LLMC_FAIL(
            error, LLMC_ERROR_DATA,
            "%s: tensor \"%.200s\" has no place in the model that config.json describes",
            entry->tensor->file->path, entry->tensor->name);
    }
    return LLMC_OK;
}

llmc_status llmc_hf_open_weights(llmc_model_source *source, llmc_error *error) {
    folder_weights *w = calloc(1, sizeof *w);
    if (!w) return LLMC_NO_MEMORY(error);
    source->weights = (llmc_tensor_reader){read_weights, w};
    source->close_weights = close_weights;
    w->config = source->config;
    w->embedding = llmc_tensor_find(&w->config, LLMC_TENSOR_TOKEN_EMBEDDING, -1);
    LLMC_TRY(llmc_hf_files_open(&w->files, source->path, error));
    if (!w->config.untied_head) w->tied_head = llmc_hf_files_use(&w->files, "lm_head.weight");
    LLMC_TRY(check_tensors(w, source, error));
    return check_leftovers(&w->files, source->base.has_vision_tower, error);
}
