// A Hugging Face folder or PEFT's, out of our tensors.
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/peft.h"
#include "llmc/io/safetensors.h"

static llmc_status write_values(void *writer, const float *values, int64_t first, int64_t count,
                                llmc_error *error) {
    (void)first;
    return llmc_safetensors_write(writer, values, count, error);
}

static llmc_status write_transposed(llmc_safetensors_writer *writer, llmc_tensor_reader reader,
                                    int64_t tensor, const llmc_hf_piece *piece, llmc_error *error) {
    float *values;
    llmc_status status =
        llmc_read_transposed(reader, tensor, piece->shape[1], piece->shape[0], &values, error);
    if (status == LLMC_OK) status = llmc_safetensors_write(writer, values, piece->count, error);
    free(values);
    return status;
}

static llmc_status write_weights(llmc_safetensors_writer *writer, const char *path,
                                 const llmc_export *model, llmc_error *error) {
    int64_t first = llmc_first_saved_tensor(model->config),
            tensors = llmc_tensor_count(model->config);
    for (int64_t tensor = first; tensor < tensors; tensor++) {
        llmc_hf_pieces pieces = llmc_hf_pieces_of(model->config, model->base, tensor);
        for (const llmc_hf_piece *piece = pieces.at; piece < pieces.at + pieces.count; piece++) {
            llmc_safetensors_declare(writer, piece->name, piece->rank, piece->shape);
        }
    }
    LLMC_TRY(llmc_safetensors_begin(writer, path, error));
    for (int64_t tensor = first; tensor < tensors; tensor++) {
        llmc_hf_pieces pieces = llmc_hf_pieces_of(model->config, model->base, tensor);
        for (const llmc_hf_piece *piece = pieces.at; piece < pieces.at + pieces.count; piece++) {
            LLMC_TRY(piece->transposed
                         ? write_transposed(writer, model->weights, tensor, piece, error)
                         : llmc_stream_tensor(model->weights, tensor, piece->first, piece->count,
                                              write_values, writer, error));
        }
    }
    return LLMC_OK;
}

static llmc_status write_files(llmc_safetensors_writer *writer, const char *folder,
                               const llmc_export *model, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    if (model->config->lora_rank) {
        LLMC_TRY(llmc_peft_write_config(folder, model, &writer->metadata, error));
        LLMC_TRY(llmc_path_join(path, folder, LLMC_ADAPTER_WEIGHTS, error));
    } else {
        LLMC_TRY(llmc_path_join(path, folder, "config.json", error));
        LLMC_TRY(llmc_hf_write_config(path, model, error));
        LLMC_TRY(llmc_path_join(path, folder, "model.safetensors", error));
    }
    return write_weights(writer, path, model, error);
}

llmc_status llmc_write_model_folder(const char *folder, const llmc_export *model,
                                    llmc_error *error) {
    LLMC_TRY(llmc_make_folder(folder, error));
    llmc_safetensors_writer writer = {.dtype = model->dtype};
    LLMC_TRY(llmc_safetensors_finish(&writer, write_files(&writer, folder, model, error), error));
    if (model->companions) LLMC_TRY(llmc_companions_write(model->companions, folder, error));
    return llmc_sync_folder(folder, error);
}
