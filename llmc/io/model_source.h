// Where models come from, and the files that they are written to.
#ifndef LLMC_IO_MODEL_SOURCE_H
#define LLMC_IO_MODEL_SOURCE_H

#include "llmc/base/buffer.h"
#include "llmc/base/file.h"
#include "llmc/model/lora.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---------------------------------------------------------------------------------------------
// Tensors in transit

// Gives elements [first, first + count) of a tensor, numbered and laid out as in llmc.h.
typedef struct llmc_tensor_reader {
    llmc_status (*read)(void *user, int64_t tensor, int64_t first, int64_t count, float *values,
                        llmc_error *error);
    void *user;
} llmc_tensor_reader;

llmc_tensor_reader llmc_model_weights(llmc_model *model);
// Hands elements [first, first + count) of a tensor to `take`, a few MiB at a time.
typedef llmc_status llmc_values_taker(void *user, const float *values, int64_t first, int64_t count,
                                      llmc_error *error);
llmc_status llmc_stream_tensor(llmc_tensor_reader reader, int64_t tensor, int64_t first,
                               int64_t count, llmc_values_taker *take, void *user,
                               llmc_error *error);
// Reads a [rows, columns] tensor whole, as [columns, rows]. Free `*values` after a failure too.
llmc_status llmc_read_transposed(llmc_tensor_reader reader, int64_t tensor, int64_t rows,
                                 int64_t columns, float **values, llmc_error *error);
// LLMC_ERROR_DATA, starting with `name`, unless the two have tensors of the same roles and shapes.
// `wanted` may have an adapter that `found` lacks.
llmc_status llmc_check_same_tensors(const llmc_config *found, const llmc_config *wanted,
                                    const char *name, llmc_error *error);
// Sets one state of all the model's tensors, or with an adapter of that alone, a few MiB at a time.
// A non-finite value is refused with a message that starts with `name`.
llmc_status llmc_model_fill(llmc_model *model, llmc_tensor_state state, llmc_tensor_reader reader,
                            const char *name, llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Reading

typedef struct llmc_special_tokens {
    int32_t bos; // -1: none
    int32_t eos[16];
    int32_t eos_count;
    bool has_pad;
    int32_t pad;
} llmc_special_tokens;

bool llmc_is_end_token(const llmc_special_tokens *tokens, int32_t id);
// Leaves the list as it is if it has the id or is full, or if the id is negative.
void llmc_add_end_token(llmc_special_tokens *tokens, int32_t id);

typedef enum llmc_source_kind {
    LLMC_SOURCE_SHAPE = 0, // with no weights: a descriptor, a preset or a config.json alone
    LLMC_SOURCE_FOLDER,    // a Hugging Face folder or PEFT's, perhaps in the hub's cache
    LLMC_SOURCE_LEGACY,    // an llm.c model file
} llmc_source_kind;

typedef struct llmc_model_source {
    llmc_source_kind kind;
    llmc_config config; // completed
    bool has_weights;
    llmc_tensor_reader weights; // for one thread at a time
    void (*close_weights)(void *user);
    llmc_dtype dtype;                      // the weights' type in their files; fp32 if they differ
    llmc_special_tokens tokens;            // from config.json; all in range
    llmc_special_tokens generation_tokens; // from generation_config.json, with its EOS ids alone
    char notice[256];                      // for the user, once, before training; often empty
    char path[LLMC_PATH_BYTES];            // the file or the folder; otherwise the name
    // The tokenizer.json beside the config, or the gpt2_tokenizer.bin beside an llm.c file.
    char tokenizer[LLMC_PATH_BYTES]; // empty if there is none
    // What an adapter on these weights names as its base. The hash is the one that it was saved
    // with.
    llmc_lora_base base;
    // The folders of the tokenizer's files and of the generation config: `path`, or the base's
    // where an adapter comes without them. Empty unless the model is in a folder.
    char tokenizer_folder[LLMC_PATH_BYTES], generation_folder[LLMC_PATH_BYTES];
} llmc_model_source;

#define LLMC_VISION_NOTICE "the model's vision tower is left out: llmc takes the text model alone"

// Whether the folder has a config.json or an adapter_config.json.
bool llmc_is_model_folder(const char *folder);
// Resolves a --model argument, and checks every tensor's name, shape and span. A model's path
// wins over a descriptor, a preset or a hub name. LLMC_ERROR_ARGUMENT: `name` is none of them.
llmc_status llmc_source_open(llmc_model_source *source, const char *name, llmc_error *error);
// Needs has_weights, and a model with the source's tensors, or with those and a new adapter. It
// refuses an adapter whose base has changed, which the second call does alone.
llmc_status llmc_source_load(const llmc_model_source *source, llmc_model *model, llmc_error *error);
llmc_status llmc_source_check_base(const llmc_model_source *source, llmc_error *error);
// Closes the weights' files; the other fields stay. Accepts a zeroed, failed or closed source.
void llmc_source_close(llmc_model_source *source);

// config.json's model_type, such as "gpt2" or "llama"
const char *llmc_family_name(llmc_family family);

// Loads the moments, and the master weights if there are any, from the state_STEP_RANK.bin files
// of an llm.c run, sharded or not. Load its model_STEP.bin first.
llmc_status llmc_legacy_load_state(const char *folder, int64_t step, llmc_model *model,
                                   llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Writing

// The small files that travel with a model: its tokenizer's, its chat template and its generation
// config. They are held in memory, so that they outlive the folder that they came from.
typedef struct llmc_companions {
    llmc_buffer files[12]; // zeroed, there are none
} llmc_companions;

// `path` is a folder, or the tokenizer.json in one; a tokenizer file of another name comes alone.
// What was held before is dropped.
llmc_status llmc_companions_read(llmc_companions *companions, const char *path, llmc_error *error);
// Takes the folder's generation_config.json, unless one is held already.
llmc_status llmc_companions_keep_generation_config(llmc_companions *companions, const char *folder,
                                                   llmc_error *error);
// Adds the EOS ids to those of the generation config, if there is one.
llmc_status llmc_companions_add_end_tokens(llmc_companions *companions,
                                           const llmc_special_tokens *tokens, llmc_error *error);
// Makes an empty generation config unless there is one.
llmc_status llmc_companions_need_generation_config(llmc_companions *companions, llmc_error *error);
// Holds a file that the caller made, such as "tokenizer.json" or "tokenizer_config.json".
llmc_status llmc_companions_set(llmc_companions *companions, const char *name, const void *bytes,
                                size_t size, llmc_error *error);
llmc_status llmc_companions_write(const llmc_companions *companions, const char *folder,
                                  llmc_error *error);
void llmc_companions_free(llmc_companions *companions);

typedef struct llmc_export {
    const llmc_config *config;
    llmc_tensor_reader weights;
    llmc_dtype dtype;
    const llmc_special_tokens *tokens; // optional
    const llmc_companions *companions; // optional
    const llmc_lora_base *base;        // with an adapter
} llmc_export;

// Writes and syncs config.json, model.safetensors and the companions, in a folder that it makes
// if need be; for an adapter, PEFT's two files take the place of the first two. Both writers leave
// temporary names and clearing up after a failure to the caller.
llmc_status llmc_write_model_folder(const char *folder, const llmc_export *model,
                                    llmc_error *error);
// An llm.c model file: GPT-2 alone, in fp32 or bf16.
llmc_status llmc_write_legacy_model(const char *path, const llmc_export *model, llmc_error *error);

#ifdef __cplusplus
}
#endif
#endif
