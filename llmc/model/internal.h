// What the model's files share. Each section calls only those above it.
//
// Shapes, as in llm.c: B sequences of T tokens, C channels, V classes. NH query heads and NKV
// key/value heads (fewer with GQA) have HS elements each. The MLP is F wide.
#ifndef LLMC_MODEL_INTERNAL_H
#define LLMC_MODEL_INTERNAL_H

#include "llmc/base/arena.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/model/lora.h"
#include "llmc/optim/optimizer.h"
#include "llmc/parallel/group.h"

// ---- The parameter table

// Which ranks update a tensor. All ranks hold all weights, but for the last kind.
typedef enum llmc_placement {
    LLMC_REPLICATED,     // each updates all of it
    LLMC_OWNED,          // ZeRO-1, a block's matrix: its owner updates it whole
    LLMC_ROW_SHARDED,    // ZeRO-1, an embedding or the LM head: each updates as many rows
    LLMC_VOCAB_PARALLEL, // each holds and updates its own rows alone
} llmc_placement;

typedef struct llmc_parameter {
    llmc_tensor_info info; // name, role, layer and shape
    const struct llmc_parameter *bias;
    bool frozen;    // and so with no gradient or state
    bool quantized; // `weight` is in NF4: see llmc_dequantize
    llmc_placement placement;
    int32_t owner;                          // the rank, if it is LLMC_OWNED
    int64_t stored_rows;                    // on each rank, with padding
    int64_t muon_rows[LLMC_MAX_MUON_PARTS]; // see llmc_optimizer_tensor
    // Among the weights, the gradients, the master weights or first moments, and the second
    // moments.
    int64_t offset, gradient_offset, state_offset, second_moment_offset;
    void *weight;    // NULL for a tensor that the model lacks
    float *gradient; // likewise, and for a frozen one
} llmc_parameter;

// Neighbours in the table whose gradients are reduced by one collective.
typedef struct llmc_bucket {
    const llmc_parameter *first;
    int64_t elements;
    int64_t stage; // when the backward pass has made them: a layer, or one of these
} llmc_bucket;
enum { LLMC_STAGE_HEAD = -1, LLMC_STAGE_VECTORS = -2, LLMC_STAGE_EMBEDDINGS = -3 };

// ---- Activations

typedef struct llmc_norm_buffers {
    void *input;      // (B, T, C): the residual stream
    void *out;        // (B, T, C)
    void *statistics; // (B, T, 2), fp32: the mean and 1 / deviation
} llmc_norm_buffers;

// A sandwich norm's, on a branch's output. What it makes is added at once, and so is not kept.
typedef struct llmc_branch_buffers {
    void *unnormed;   // (B, T, C); NULL in a family without these norms
    void *statistics; // as above
} llmc_branch_buffers;

// One block's activations. Those that are recomputed are one buffer for all blocks.
typedef struct llmc_block {
    llmc_norm_buffers attention_norm;
    void *qkv;         // (B, T, NH + 2 NKV, HS)
    void *unnormed_qk; // (B, T, NH + NKV, HS), with a q/k norm
    void *attention;   // (B, T, NH, HS)
    void *log_sum_exp; // (B, NH, T), fp32
    llmc_branch_buffers attention_out;
    llmc_norm_buffers mlp_norm;
    void *up;        // (B, T, F), or 2F with a gate
    void *activated; // (B, T, F)
    llmc_branch_buffers mlp_out;
    void *lora_hidden[LLMC_BLOCK_LAYERS]; // (B, T, rank) for each of a layer's targets
} llmc_block;

// Activation checkpointing: each level also recomputes what the ones before it do.
enum {
    LLMC_RECOMPUTE_NOTHING,
    LLMC_RECOMPUTE_ACTIVATION,
    LLMC_RECOMPUTE_NORMS,
    LLMC_RECOMPUTE_BLOCKS,
};

// The micro-batch, or the tokens being decoded, that the activations belong to.
typedef struct llmc_pass {
    int64_t sequences, length, rows; // B, T and B * T
    int64_t counted;                 // targets that are not ignored
    int64_t first_position;          // tokens in the KV cache before these
    int64_t loss_terms;              // in training, the first so many of `losses` sum to the loss
    bool has_documents, decoding, fp8;
    bool ends_step; // of many ranks, so the backward pass reduces the gradients
} llmc_pass;

// A pass as a CUDA graph: forward, backward, or backward that accumulates; with documents or not.
typedef struct llmc_graph {
    bool has_run;
    void *captured;
} llmc_graph;
enum { LLMC_GRAPHS = 6 };

// Sums that are kept on the device.
typedef struct llmc_totals {
    double loss;
    double squares, shard_squares; // of gradients that every rank has, and that only this one has
    double evaluated_loss;
} llmc_totals;

// With a vocabulary-parallel head, every rank works on every rank's micro-batch in turn.
typedef struct llmc_vocab_parallel {
    int64_t *bounds; // [ranks + 1]: each rank's first class; NULL if the head is not split
    llmc_vocabulary_shards shards; // the same, as the loss takes it
    void *peer_rows;               // (B, T, C): another rank's hidden states, or their gradient
    void *peer_losses;             // (B, T), fp32
    void *partial_dx; // (B, T, C), fp32: this rank's term of the hidden states' gradient
} llmc_vocab_parallel;

struct llmc_model {
    llmc_config config;
    llmc_model_options options;
    llmc_dtype dtype;
    const llmc_backend *backend;
    llmc_context context, head_context,
        update_context; // one device and stream, but a workspace each
    void *arena;
    llmc_group *group; // NULL in one process
    int32_t rank, ranks;

    llmc_parameter *parameters;     // as they lie in memory: the matrices, then the vectors
    llmc_optimizer_tensor *updated; // of each, what this rank updates
    int64_t parameter_count;
    const llmc_parameter **by_role; // [1 + layers, LLMC_TENSOR_ROLES]
    llmc_bucket *buckets;
    int64_t bucket_count;
    // The table points into these. All but `weights` are fp32; `master` is NULL in fp32.
    void *weights, *gradients, *master, *first_moment, *second_moment;
    int64_t weight_elements, gradient_elements, state_elements, second_moment_elements;
    bool *frozen; // the copy that options.frozen points at
    int64_t
        frozen_blocks; // the backward pass stops above so many, since nothing there or below trains
    bool has_weights;  // they were randomized or written
    void *offloaded;   // on the host: the master weights and the moments, with offload_optimizer
    llmc_lora_base base;

    // With NF4: one matrix in `dtype`, and its blocks' absmax while it is being quantized.
    void *dequantized, *absmax;
    const llmc_parameter *being_quantized; // some of it has been written to `dequantized`
    int64_t written_elements;

    llmc_pass pass;
    void *tokens, *labels, *document_starts; // (B, T): int32, int64, int32
    void *token_weights;                     // (B, T), fp32
    void *host_batches;                      // see llmc_rank_batch
    void *host_staging;                      // 8 bytes for each token
    void *rope_tables;                       // see llmc_rotations_of
    llmc_block *blocks;
    llmc_norm_buffers final_norm;
    void *embedding_lora_hidden, *head_lora_hidden; // (B, T, rank)
    void *losses;                                   // (B, T), fp32
    void *totals;                                   // llmc_totals
    llmc_vocab_parallel vocab_parallel;

    // The backward pass needs the gradients of three activations at a time.
    void *dresidual;    // (B, T, C)
    void *dhidden;      // of a norm's output, of the attention's, or of mlp_out.unnormed
    void *dprojected;   // of qkv, of up, or of attention_out.unnormed
    void *dlora_hidden; // and of an adapter's hidden

    void *fp8_scales, *fp8_scratch; // see fp8.c

    void *kv_cache; // (layers, decode_length, 2 NKV, HS): a token's keys, then its values
    void *logits;   // (V), fp32
    int64_t cached_tokens;

    llmc_graph graphs[LLMC_GRAPHS];

    int64_t micro_batches; // done in the step under way
    bool awaits_backward;  // llmc_model_forward has run, and the activations must stay
    bool summarized;       // `summary` covers all the micro-batches
    bool reduced;          // the gradients are sums over the ranks
    llmc_step_summary summary;
};

static inline int64_t llmc_q_width(const llmc_config *config) {
    return config->heads * config->head_size;
}
static inline int64_t llmc_kv_width(const llmc_config *config) {
    return config->kv_heads * config->head_size;
}
static inline int64_t llmc_qkv_width(const llmc_config *config) {
    return llmc_q_width(config) + 2 * llmc_kv_width(config);
}
static inline int64_t llmc_up_width(const llmc_config *config) {
    return (llmc_is_gated(llmc_family_of(config)->activation) ? 2 : 1) * config->mlp_width;
}

// A block's parameters by role; for layer -1, those outside the blocks. No entry is NULL.
static inline const llmc_parameter **llmc_parameters_of(const llmc_model *model, int64_t layer) {
    return model->by_role + (1 + layer) * LLMC_TENSOR_ROLES;
}

static inline const llmc_parameter *llmc_head_parameter(const llmc_model *model) {
    bool untied = model->config.untied_head;
    return llmc_parameters_of(model, -1)[untied ? LLMC_TENSOR_HEAD : LLMC_TENSOR_TOKEN_EMBEDDING];
}

static inline llmc_positions llmc_positions_of(const llmc_model *model) {
    return (llmc_positions){
        .length = model->pass.length,
        .first = model->pass.first_position,
        .document_starts = model->pass.has_documents ? model->document_starts : NULL,
    };
}

static inline llmc_status llmc_check_between_passes(const llmc_model *model, llmc_error *error) {
    LLMC_REQUIRE(model, error, "model is NULL");
    LLMC_REQUIRE(!model->awaits_backward, error,
                 "llmc_model_backward or llmc_model_discard_step must follow llmc_model_forward");
    return LLMC_OK;
}

// ---- lora.c, whose other half is in lora.h

llmc_status llmc_complete_adapter(llmc_config *config, llmc_error *error);
// The adapter's tensors, numbered from 0, for tensors.c. The last call sets a role and a layer.
int64_t llmc_adapter_tensor_count(const llmc_config *config);
int64_t llmc_adapter_parameter_count(const llmc_config *config);
int64_t llmc_adapter_tensor_find(const llmc_config *config, llmc_tensor_role role, int64_t block);
void llmc_adapter_tensor_at(const llmc_config *config, int64_t index, llmc_tensor_info *info);
// The adapter on a linear layer, or on a block's matrix; zeroed if it has none.
llmc_lora llmc_lora_at(const llmc_model *model, int layer, int64_t block);
llmc_lora llmc_lora_of(const llmc_model *model, const llmc_parameter *weight);

// ---- config.c: fills in the defaults, and refuses what `target` cannot run

llmc_status llmc_complete_options(llmc_model_options *options, const llmc_config *config,
                                  const llmc_device_info *target, llmc_error *error);

// ---- tensors.c: what a config makes of each role

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): fields are in reading order
typedef struct llmc_role {
    const char *name;
    bool present, in_block, is_matrix;
    int64_t rows, columns;
    float mean, deviation; // of the initial weights
    llmc_tensor_role bias; // 0: none
} llmc_role;
llmc_role llmc_role_of(const llmc_config *config, llmc_tensor_role role);
// In lora.c. An adapter's rows may differ from block to block; for -1, they are those of all
// targets.
llmc_role llmc_adapter_role(const llmc_config *config, llmc_tensor_role role, int64_t block);

// ---- rope.c: the cosines and sines of every position, as llmc_rope takes them

int64_t llmc_rope_tables_bytes(const llmc_model *model);
llmc_status llmc_upload_rope_tables(llmc_model *model, llmc_error *error);
const float *llmc_rotations_of(const llmc_model *model, int64_t layer);

// ---- quantized.c

int64_t llmc_quantized_bytes(const llmc_model *model, const llmc_parameter *parameter);
// Where a weight's values are in the model's type. For a quantized one, that buffer serves all,
// and llmc_dequantize must fill it first. For any other, that call does nothing.
static inline void *llmc_values_of(const llmc_model *model, const llmc_parameter *parameter) {
    return parameter->quantized ? model->dequantized : parameter->weight;
}
llmc_status llmc_dequantize(llmc_model *model, const llmc_parameter *parameter, llmc_error *error);
// After values [first, stop) were put there. The last ones complete the matrix, which is quantized.
llmc_status llmc_quantize_written(llmc_model *model, const llmc_parameter *parameter, int64_t first,
                                  int64_t stop, llmc_error *error);

// ---- parameters.c

// Makes the table and its buckets; then, once the model has its arena, sets the pointers.
llmc_status llmc_make_parameters(llmc_model *model, llmc_error *error);
void llmc_bind_parameters(llmc_model *model);

// The rows of a tensor that a rank has the weights of, and those among them that it updates.
typedef struct llmc_rows {
    int64_t first, count;
} llmc_rows;
llmc_rows llmc_held_rows(const llmc_model *model, const llmc_parameter *parameter, int32_t rank);
llmc_rows llmc_updated_rows(const llmc_model *model, const llmc_parameter *parameter, int32_t rank);

// ---- state.c

// Device values of any type, as host floats.
llmc_status llmc_model_download(llmc_model *model, const void *from, llmc_dtype dtype,
                                int64_t count, float *values, llmc_error *error);
// Gives the tensors from `first_tensor` on their initial values.
llmc_status llmc_initialize(llmc_model *model, int64_t first_tensor, uint64_t seed,
                            llmc_error *error);

// ---- data_parallel.c

// If the pass ends a step of many ranks, these reduce a stage's gradients beside the stream's later
// work, and wait for all stages.
llmc_status llmc_start_reducing(llmc_model *model, int64_t stage, llmc_error *error);
llmc_status llmc_finish_reducing(llmc_model *model, llmc_error *error);
// The step's loss and gradient norm, the same on every rank.
llmc_status llmc_summarize_ranks(llmc_model *model, llmc_error *error);
// After an update with ZeRO, gives all ranks the weights that each has changed.
llmc_status llmc_all_gather_weights(llmc_model *model, llmc_error *error);
void llmc_count_traffic(const llmc_model *model, llmc_memory_plan *plan);

// ---- batch.c

// Checks a batch, uploads it and makes it the pass. The second takes tokens to decode.
llmc_status llmc_take_batch(llmc_model *model, const llmc_batch *batch, llmc_error *error);
llmc_status llmc_take_tokens(llmc_model *model, const int32_t *tokens, int64_t count,
                             llmc_error *error);

// A rank's micro-batch, on the host. Only a vocabulary-parallel model has the other ranks'.
typedef struct llmc_rank_batch {
    int64_t rows, counted;
    bool is_weighted;
    struct {
        int32_t token, target;
        float weight;
    } at[];
} llmc_rank_batch;
size_t llmc_rank_batch_bytes(const llmc_model *model);
llmc_rank_batch *llmc_batch_of_rank(const llmc_model *model, int32_t rank);
llmc_status llmc_upload_targets(llmc_model *model, const llmc_rank_batch *batch, llmc_error *error);
// A collective on a (B, T, C) tensor of the root's micro-batch.
llmc_status llmc_exchange_rows(llmc_model *model, llmc_collective_kind kind, int32_t root,
                               const void *rows, llmc_dtype dtype, llmc_error *error);

// ---- embedding.c: from the pass's tokens to `out`, (B, T, C), and back from its gradient

enum { LLMC_BLANK_ROWS = 256 }; // of zeros, after a rank's rows of a vocabulary-parallel embedding
llmc_status llmc_embed_forward(llmc_model *model, void *out, llmc_error *error);
llmc_status llmc_embed_backward(llmc_model *model, const void *dout, llmc_error *error);
float llmc_token_scale(const llmc_model *model); // the factor on a token's row

// ---- lora_vocabulary.c

// The term that the embedding's adapter adds, (B, T, C); and its gradients, from the sum's.
llmc_status llmc_embedding_lora_forward(llmc_model *model, void *out, llmc_error *error);
llmc_status llmc_embedding_lora_backward(llmc_model *model, void *dout, llmc_error *error);

static inline bool llmc_head_has_lora(const llmc_config *config) {
    return config->lora_targets & (LLMC_LORA_HEAD | LLMC_LORA_TIED_HEAD);
}
llmc_lora llmc_head_lora(const llmc_model *model);
// With an adapter on the head, these two stand in for the fused loss.
size_t llmc_head_lora_workspace(const llmc_model *model, const llmc_device_info *target,
                                const llmc_linear_logits *logits, const llmc_loss *loss);
llmc_status llmc_head_lora_run(llmc_model *model, const llmc_loss *loss, llmc_error *error);

// ---- lm_head.c: from the final norm's output

// Leaves the loss's terms in `losses`, and its gradient in dresidual and in the head's parameter.
llmc_status llmc_head_train(llmc_model *model, int64_t step_tokens, llmc_error *error);
// Leaves each token's loss in `losses`.
llmc_status llmc_head_score(llmc_model *model, llmc_error *error);
// Logits of some of the pass's rows, by way of `staging`: fp32 (rows, V) on the device.
llmc_status llmc_head_logits(llmc_model *model, int64_t first_row, int64_t rows, void *staging,
                             float *logits, llmc_error *error);
llmc_status llmc_head_workspace(const llmc_model *model, const llmc_device_info *target,
                                size_t *bytes, llmc_error *error);

// ---- fp8.c: a block's linear layers in a pass that is in FP8

llmc_status llmc_fp8_forward(llmc_model *model, const llmc_parameter *weight, void *out,
                             llmc_error *error);
llmc_status llmc_fp8_backward(llmc_model *model, const llmc_parameter *weight, const void *dout,
                              void *din, llmc_error *error);
// Has the norm of this weight cast its results for the layers around it.
void llmc_fp8_join_norm(const llmc_model *model, const llmc_parameter *weight, llmc_norm *op);
// Whether such a pass keeps an activation in FP8 alone; and some rows of one that it does.
bool llmc_fp8_holds(llmc_probe probe);
llmc_status llmc_fp8_read(llmc_model *model, llmc_probe probe, int64_t block, llmc_rows rows,
                          float *values, llmc_error *error);
size_t llmc_fp8_workspace(const llmc_model *model, const llmc_device_info *target);
int64_t llmc_fp8_scales_bytes(const llmc_model *model);
int64_t llmc_fp8_scratch_bytes(const llmc_model *model);

// ---- transformer.c: from the pass's tokens to the final norm's output, and back from dresidual

llmc_status llmc_transformer_forward(llmc_model *model, llmc_error *error);
llmc_status llmc_transformer_backward(llmc_model *model, llmc_error *error);
size_t llmc_transformer_workspace(const llmc_model *model, const llmc_device_info *target);

// ---- graphs.c: those two passes in training

typedef enum llmc_direction { LLMC_FORWARD, LLMC_BACKWARD } llmc_direction;
llmc_status llmc_run_pass(llmc_model *model, llmc_direction direction, llmc_error *error);
void llmc_free_graphs(llmc_model *model);

// ---- memory_plan.c

// Lists the model's buffers with their offsets. The caller frees `buffers`, also after a failure.
typedef struct llmc_model_plan {
    llmc_arena_buffer *buffers;
    int64_t count;
    llmc_arena_buffer offloaded[3]; // in an arena of their own, on the host
    int64_t offloaded_count;
    llmc_memory_plan memory;
} llmc_model_plan;
llmc_status llmc_make_plan(llmc_model *model, const llmc_device_info *target, llmc_model_plan *plan,
                           llmc_error *error);
// Gives every buffer its address in the model's arenas.
void llmc_bind_plan(llmc_model *model, const llmc_model_plan *plan);

#endif
