// What the model's files share. N = sequences * length rows; C = width.
#ifndef LLMC_MODEL_MODEL_H
#define LLMC_MODEL_MODEL_H

#include "llmc/backend.h"
#include "llmc/base/arena.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/model/shares.h"
#include "llmc/parallel/group.h"

// One block's activations. Those that are recomputed are one buffer for all blocks.
typedef struct llmc_block {
    void *input;                // [N, C], the residual stream
    void *attention_norm;       // [N, C]
    void *attention_statistics; // fp32 [N, 2]
    void *qkv;                  // [N, qkv width]
    void *unnormed;             // [N, q and k widths], with a q/k norm
    void *attention;            // [N, q width]
    void *log_sum_exp;          // fp32 [N * heads]
    void *mlp_input;            // [N, C], the residual stream
    void *mlp_norm;             // [N, C]
    void *mlp_statistics;       // fp32 [N, 2]
    void *up;                   // [N, up width]
    void *activated;            // [N, MLP width]
} llmc_block;

enum {
    LLMC_TOTAL_LOSS,
    LLMC_TOTAL_SQUARED_GRADIENT,
    LLMC_TOTAL_SQUARED_PIECES, // of gradients that only this rank has
    LLMC_STEP_TOTALS,
    LLMC_TOTAL_EVALUATED = LLMC_STEP_TOTALS,
    LLMC_TOTALS
};

// Rows of zeros at the end of a split embedding.
enum { LLMC_BLANK_ROWS = 256 };

// The rows in the activation buffers.
typedef struct llmc_pass {
    int64_t sequences, length, rows;
    int64_t counted; // targets that are not ignored
    bool has_documents;
    bool decoding, fp8;
    bool ends_step; // of many ranks, so the backward pass reduces the gradients
    int64_t first_position;
} llmc_pass;

struct llmc_model {
    llmc_config config;
    llmc_model_options options;
    llmc_tensor_layout layout;
    llmc_dtype dtype;
    const llmc_backend *backend;
    llmc_context layers, head; // the same device and stream, each with its own workspace
    void *arena;

    llmc_group *group; // NULL in one process
    int32_t rank, ranks;
    llmc_segment *segments;
    int64_t segment_count, state_elements;

    // All but the first are fp32. `master` is NULL when `weights` is the only copy.
    void *weights, *gradients;                   // in `layout`
    void *master, *first_moment, *second_moment; // [state_elements]: the segments' pieces
    void *rotations;                             // see llmc_rope

    void *tokens, *labels, *document_starts; // [N]: int32, int64, int32
    int64_t *host_labels;
    // [layers + 1]. The last has only an input, and the final norm as its attention_norm.
    llmc_block *blocks;
    void *losses; // fp32 [N]
    void *totals; // double [LLMC_TOTALS]

    void *dresidual; // [N, C]
    void *dnarrow;   // the gradient of a norm's or the attention's output
    void *dwide;     // the gradient of qkv or up

    void *cache;  // [layers, decode_length, 2 * kv width]: keys, then values
    void *logits; // fp32 [vocabulary]
    int64_t cached_tokens;

    // With a split vocabulary; see vocabulary.c.
    int64_t *bounds; // [ranks + 1]; otherwise NULL
    llmc_vocabulary_shards shards;
    int32_t *batches;   // every rank's, on the host
    void *guest_rows;   // [N, C]: another rank's hidden states, or their gradient
    void *guest_losses; // fp32 [N]
    void *dx_share;     // fp32 [N, C]

    llmc_pass pass;
    int64_t micro_batches; // in the step under way
    bool awaits_backward;  // llmc_model_forward has run, and the activations must stay
    bool summarized;       // `summary` covers them all
    bool reduced;          // the gradients are sums over the ranks
    llmc_step_summary summary;
};

static inline llmc_status llmc_check_between_passes(const llmc_model *model, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    LLMC_REQUIRE(!model->awaits_backward, error,
                 "llmc_model_backward or llmc_model_discard_step must follow llmc_model_forward");
    return LLMC_OK;
}

static inline void *llmc_weight(const llmc_model *model, llmc_tensor_role role, int64_t layer) {
    if (!model->layout.of[role].columns || !model->weights) return NULL;
    return llmc_element(model->weights, model->dtype,
                        llmc_tensor_offset(&model->layout, role, layer));
}

static inline float *llmc_gradient(const llmc_model *model, llmc_tensor_role role, int64_t layer) {
    if (!model->layout.of[role].columns || !model->gradients) return NULL;
    return (float *)model->gradients + llmc_tensor_offset(&model->layout, role, layer);
}

static inline llmc_tensor_role llmc_head_role(const llmc_model *model) {
    return model->config.untied_head ? LLMC_TENSOR_HEAD : LLMC_TENSOR_TOKEN_EMBEDDING;
}

static inline bool llmc_is_split(const llmc_model *model, llmc_tensor_role role) {
    return model->bounds && role == llmc_head_role(model);
}

static inline int64_t llmc_held_classes(const llmc_model *model) {
    if (!model->bounds) return model->config.vocabulary;
    return model->bounds[model->rank + 1] - model->bounds[model->rank];
}

// plan.c: completes the config and options in `model`, and lists its buffers with their offsets.
// The caller frees `buffers`, and calls llmc_model_free_plan, also after a failure.
typedef struct llmc_model_plan {
    llmc_arena_buffer *buffers;
    int64_t count;
    llmc_memory_plan memory;
} llmc_model_plan;
llmc_status llmc_model_make_plan(llmc_model *model, const llmc_device_info *target,
                                 const llmc_config *config, const llmc_model_options *options,
                                 llmc_model_plan *plan, llmc_error *error);
void llmc_model_free_plan(llmc_model *model);
// Gives the blocks that share a buffer its address, once the first block has it.
void llmc_model_share_buffers(llmc_model *model);

// rotations.c
int64_t llmc_rotated_positions(const llmc_model *model);
llmc_status llmc_model_upload_rotations(llmc_model *model, llmc_error *error);

// batch.c: checks a batch, uploads it and makes it the pass.
llmc_status llmc_model_take_batch(llmc_model *model, const llmc_batch *batch, llmc_error *error);
llmc_status llmc_model_upload_tokens(llmc_model *model, const int32_t *tokens, int64_t count,
                                     llmc_error *error);
llmc_status llmc_model_upload_labels(llmc_model *model, const int32_t *targets, int64_t count,
                                     llmc_error *error);

// forward.c: from the pass's tokens to the final norm's output.
llmc_status llmc_transformer_forward(llmc_model *model, llmc_error *error);
// A block again, from its kept input up to the MLP's activation.
llmc_status llmc_block_recompute(llmc_model *model, int64_t layer, llmc_error *error);

// head.c: training leaves the loss in losses[0] and the gradient in dresidual; scoring leaves each
// row's loss in `losses`.
llmc_status llmc_head_train(llmc_model *model, int64_t step_tokens, llmc_error *error);
llmc_status llmc_head_score(llmc_model *model, llmc_error *error);
llmc_status llmc_head_workspace(const llmc_model *model, llmc_device *device, size_t *bytes,
                                llmc_error *error);
typedef struct llmc_head_call {
    llmc_linear_logits logits;
    llmc_loss loss;
} llmc_head_call;
llmc_status llmc_head_run(llmc_model *model, llmc_head_call call, llmc_error *error);
// Logits of some of the pass's rows, by way of `staging`: fp32 [rows, vocabulary] on the device.
llmc_status llmc_head_logits(llmc_model *model, int64_t first_row, int64_t rows, void *staging,
                             float *logits, llmc_error *error);

// backward.c: from dresidual to every gradient but the head's.
llmc_status llmc_transformer_backward(llmc_model *model, llmc_error *error);

// exchange.c, for a model with a group. Segments [first, stop) are summed beside the stream's later
// work, which must leave their gradients alone until llmc_finish_reducing.
llmc_status llmc_start_reducing(llmc_model *model, int64_t first, int64_t stop, llmc_error *error);
llmc_status llmc_finish_reducing(llmc_model *model, llmc_error *error);
// The whole step's loss and squared gradient norm, the same on every rank.
llmc_status llmc_total_over_ranks(llmc_model *model, double totals[LLMC_STEP_TOTALS],
                                  llmc_error *error);
// Sends an updated piece to the other ranks, until llmc_group_join.
llmc_status llmc_start_spreading(llmc_model *model, const llmc_segment *segment, llmc_error *error);

// vocabulary.c, for a model with `bounds`. A batch is exchanged once its tokens are kept.
size_t llmc_batch_entry_bytes(const llmc_model *model);
void llmc_keep_tokens(llmc_model *model, const int32_t *tokens, int64_t count);
llmc_status llmc_exchange_batches(llmc_model *model, const int32_t *targets, llmc_error *error);
llmc_status llmc_split_embedding_forward(llmc_model *model, llmc_error *error);
llmc_status llmc_split_embedding_backward(llmc_model *model, llmc_error *error);
llmc_status llmc_split_head(llmc_model *model, llmc_head_call call, llmc_error *error);
int llmc_gather_statistics(void *user, const void *send, void *receive, size_t bytes, void *stream);
// Fills in the other ranks' columns of one row.
llmc_status llmc_exchange_logits(llmc_model *model, float *logits, llmc_error *error);

// state.c: device values of any type as host floats.
llmc_status llmc_model_download(llmc_model *model, const void *from, llmc_dtype dtype,
                                int64_t count, float *values, llmc_error *error);

#endif
