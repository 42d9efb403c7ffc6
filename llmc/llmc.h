// llmc's models: build or load one, train it on your own batches, score it, sample it and save it.
// The conventions of ops.h hold here, except that every pointer is the host's.
#ifndef LLMC_LLMC_H
#define LLMC_LLMC_H

#include "llmc/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LLMC_VERSION "0.2.0"

// The LLMC_VERSION of the library that is linked.
LLMC_API const char *llmc_version(void);

// ---------------------------------------------------------------------------------------------
// Shapes

typedef enum llmc_family {
    LLMC_FAMILY_GPT2 = 0,    // learned positions, LayerNorm, GELU, biases
    LLMC_FAMILY_LLAMA = 1,   // RoPE, RMSNorm, SwiGLU
    LLMC_FAMILY_QWEN2 = 2,   // Llama with a bias on q, k and v
    LLMC_FAMILY_QWEN3 = 3,   // Llama with an RMSNorm on each q and k head
    LLMC_FAMILY_MISTRAL = 4, // Llama, often with a sliding window
    LLMC_FAMILY_SMOLLM3 = 5, // Llama with layers that have no RoPE
    // Qwen3 with GeGLU, a norm after each branch too, norms that scale by 1 + weight, and the
    // embedding times sqrt(width).
    LLMC_FAMILY_GEMMA3 = 6,
    LLMC_FAMILY_MINISTRAL = 7, // Mistral with the window in some layers only
} llmc_family;

// Which of RoPE's frequencies are divided by llmc_config.rope_factor.
typedef enum llmc_rope_scaling {
    LLMC_ROPE_LLAMA3 = 0, // the slow ones
    LLMC_ROPE_LINEAR = 1, // all
    LLMC_ROPE_YARN = 2,   // the slow ones; and q and k grow by rope_attention_factor
} llmc_rope_scaling;

// The matrices that LoRA can adapt. GPT-2 has one for q, k and v together, and no gate.
typedef enum llmc_lora_target {
    LLMC_LORA_Q = 1,
    LLMC_LORA_K = 2,
    LLMC_LORA_V = 4,
    LLMC_LORA_ATTENTION_OUT = 8,
    LLMC_LORA_GATE = 16,
    LLMC_LORA_UP = 32,
    LLMC_LORA_DOWN = 64,
    LLMC_LORA_ALL_LINEAR = 127, // all of a block's
    LLMC_LORA_EMBEDDING = 128,  // the tokens'
    LLMC_LORA_HEAD = 256,
    LLMC_LORA_TIED_HEAD = 512, // in place of the last: a tied head shares the embedding's adapter
} llmc_lora_target;

#define LLMC_MAX_LORA_RANK 4096
#define LLMC_MAX_LORA_LAYERS 256
#define LLMC_MAX_PATTERN 255

typedef struct llmc_config {
    size_t size;
    llmc_family family;
    int64_t vocabulary, max_length, layers, width, heads;
    int64_t kv_heads;    // fewer than `heads` for grouped-query attention (GQA); 0: heads
    int64_t head_size;   // 0: width / heads
    int64_t mlp_width;   // 0: 4 * width
    double norm_epsilon; // 0: 1e-5
    double rope_theta;   // 0: 10000
    // RoPE scaling, of the kind that rope_scaling names; a factor of 0 turns it off. A frequency is
    // slow if it makes fewer turns in the original length than the low-frequency factor, and fast
    // above the high one. YaRN calls these two beta_slow and beta_fast; 0: 1 and 32.
    double rope_factor, rope_low_frequency_factor, rope_high_frequency_factor;
    int64_t rope_original_length;
    bool untied_head;                              // the LM head has a weight of its own
    bool qkv_bias, attention_output_bias, qk_norm; // set for you where the family has them
    double softcap; // logits become softcap * tanh(logit / softcap); 0: off

    // LoRA: each target W acts as W + lora_alpha / lora_rank * B A, and only A and B are trained
    // and saved. To add a new adapter, set these in a copy of a bundle's config.
    int64_t lora_rank;                          // 0: no adapter
    double lora_alpha;                          // 0: 2 * lora_rank
    uint32_t lora_targets;                      // llmc_lora_target's bits; 0: all of a block's
    uint8_t lora_skipped[LLMC_MAX_LORA_LAYERS]; // by layer: the targets that it leaves out

    llmc_rope_scaling rope_scaling;
    double rope_attention_factor; // 0: 1 + ln(rope_factor) / 10
    int64_t query_scalar;         // scores are divided by its square root; 0: head_size
    int64_t window;               // the most keys that a query sees, its own included; 0: no limit
    double window_rope_theta;     // above 0, layers with the window take this theta, and no scaling
    // Which layers have the window, and which have RoPE: a '1' or '0' for each, repeated as often
    // as it takes, such as "111110". Empty: all.
    char window_pattern[LLMC_MAX_PATTERN + 1], rope_pattern[LLMC_MAX_PATTERN + 1];
} llmc_config;

// Fills in the defaults, and refuses a shape that cannot be built.
LLMC_API llmc_status llmc_config_complete(llmc_config *config, llmc_error *error);

// Matrices are [outputs, inputs]. QKV holds all q rows, then k, then v. With a gate, MLP_UP holds
// all gate rows, then all up rows. The vocabulary is never padded.
typedef enum llmc_tensor_role {
    LLMC_TENSOR_TOKEN_EMBEDDING = 0,
    LLMC_TENSOR_POSITION_EMBEDDING,
    LLMC_TENSOR_HEAD,
    LLMC_TENSOR_FINAL_NORM_WEIGHT,
    LLMC_TENSOR_FINAL_NORM_BIAS,
    LLMC_TENSOR_ATTENTION_NORM_WEIGHT,
    LLMC_TENSOR_ATTENTION_NORM_BIAS,
    LLMC_TENSOR_QKV_WEIGHT,
    LLMC_TENSOR_QKV_BIAS,
    LLMC_TENSOR_Q_NORM_WEIGHT,
    LLMC_TENSOR_K_NORM_WEIGHT,
    LLMC_TENSOR_ATTENTION_OUT_WEIGHT,
    LLMC_TENSOR_ATTENTION_OUT_BIAS,
    LLMC_TENSOR_MLP_NORM_WEIGHT,
    LLMC_TENSOR_MLP_NORM_BIAS,
    LLMC_TENSOR_MLP_UP_WEIGHT,
    LLMC_TENSOR_MLP_UP_BIAS,
    LLMC_TENSOR_MLP_DOWN_WEIGHT,
    LLMC_TENSOR_MLP_DOWN_BIAS,
    LLMC_TENSOR_ATTENTION_OUT_NORM_WEIGHT, // these two norm a branch before it is added
    LLMC_TENSOR_MLP_OUT_NORM_WEIGHT,
    // An adapter's. A is [rank, inputs] and B is [outputs, rank] for each target, one under
    // another. The embedding's are shaped as the head's, and so are the transposes of PEFT's B and
    // A.
    LLMC_TENSOR_QKV_LORA_A,
    LLMC_TENSOR_QKV_LORA_B,
    LLMC_TENSOR_ATTENTION_OUT_LORA_A,
    LLMC_TENSOR_ATTENTION_OUT_LORA_B,
    LLMC_TENSOR_MLP_UP_LORA_A,
    LLMC_TENSOR_MLP_UP_LORA_B,
    LLMC_TENSOR_MLP_DOWN_LORA_A,
    LLMC_TENSOR_MLP_DOWN_LORA_B,
    LLMC_TENSOR_EMBEDDING_LORA_A,
    LLMC_TENSOR_EMBEDDING_LORA_B,
    LLMC_TENSOR_HEAD_LORA_A,
    LLMC_TENSOR_HEAD_LORA_B,
} llmc_tensor_role;

typedef struct llmc_tensor_info {
    size_t size;
    llmc_tensor_role role;
    int64_t layer;         // -1 outside the blocks
    int64_t rows, columns; // a vector has one row
    bool is_matrix;        // matrices alone take weight decay
    char name[64];         // such as "block.3.qkv.weight"
} llmc_tensor_info;

// These four take a completed config. Tensors are numbered from 0, an adapter's after all others.
LLMC_API int64_t llmc_parameter_count(const llmc_config *config);
LLMC_API int64_t llmc_tensor_count(const llmc_config *config);
// -1 when the model has no such tensor. `layer` counts only for a block's tensors.
LLMC_API int64_t llmc_tensor_find(const llmc_config *config, llmc_tensor_role role, int64_t layer);
LLMC_API llmc_status llmc_tensor_describe(const llmc_config *config, int64_t tensor,
                                          llmc_tensor_info *info, llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Many processes

// Processes that train one model, each on a device and on batches of its own. GPUs talk through
// NCCL, and CPUs through the rendezvous: MPI, TCP or a folder. See llmc_model_options.group.
typedef struct llmc_group llmc_group;

// The rendezvous: how the ranks find each other.
typedef enum llmc_meeting {
    LLMC_MEET_BY_MPI = 0,    // on MPI_COMM_WORLD; MPI is started unless the caller has done so
    LLMC_MEET_BY_TCP = 1,    // rank 0 listens on `place`, "HOST" or "HOST:PORT", and nowhere else
    LLMC_MEET_IN_FOLDER = 2, // `place` is a folder that all ranks see, and no other group uses
} llmc_meeting;

typedef struct llmc_group_options {
    size_t size;
    int32_t rank, ranks;
    llmc_meeting meeting;
    const char *place;
    double timeout_seconds; // the longest wait for other ranks; 0: 600
    // Optional. A wait in MPI or NCCL cannot be broken off, so when it lasts too long or a link
    // fails, this is called on another thread. It should end the process.
    void (*lost)(void *user, const char *message);
    void *user;
} llmc_group_options;

// Both wait for all ranks. The device outlives the group, and the group its models.
LLMC_API llmc_status llmc_group_open(llmc_device *device, const llmc_group_options *options,
                                     llmc_group **group, llmc_error *error);
// Accepts NULL.
LLMC_API void llmc_group_close(llmc_group *group);

// ---------------------------------------------------------------------------------------------
// Memory

typedef enum llmc_precision {
    LLMC_PRECISION_DEFAULT = 0, // bf16 on a GPU, fp32 on a CPU
    LLMC_PRECISION_FP32 = 1,
    LLMC_PRECISION_BF16 = 2, // mixed precision: gradients and moments are fp32; GPU only
    // As bf16, with most matmuls in FP8 while training; compute capability 8.9 and up.
    LLMC_PRECISION_FP8 = 3,
} llmc_precision;

typedef enum llmc_optimizer {
    LLMC_OPTIMIZER_DEFAULT = 0, // AdamW; with a recipe, Muon
    LLMC_OPTIMIZER_ADAMW = 1,
    // torch.optim.Muon with adjust_lr_fn="match_rms_adamw" on the blocks' matrices, each as
    // transformers or PEFT holds it, and AdamW on the rest. Those matrices have no second moment:
    // it reads as zeros, and writes to it are dropped.
    LLMC_OPTIMIZER_MUON = 2,
} llmc_optimizer;

typedef enum llmc_recipe {
    LLMC_RECIPE_NONE = 0,
    // For pretraining from scratch. It sets llmc_model_randomize's initial weights, and each
    // tensor's multiple of an update's rate and decay. llmc_recipe_update gives the rest.
    LLMC_RECIPE_FAST = 1,
} llmc_recipe;

typedef enum llmc_quantization {
    LLMC_QUANTIZE_NONE = 0,
    LLMC_QUANTIZE_NF4 = 1, // QLoRA's, with double quantization: 4.127 bits a weight
} llmc_quantization;

typedef struct llmc_model_options {
    size_t size;
    llmc_precision precision;
    int64_t batch;  // the most sequences in one call; 0: 1
    int64_t length; // the most tokens in each; 0: the config's max_length
    // Activation checkpointing: what the backward pass recomputes. 0: nothing; 1: the MLP's
    // activation; 2: also the norms' outputs; 3: all but each block's input. Gradients do not
    // change.
    int32_t recompute;
    llmc_head_mode head;
    size_t head_workspace_limit;   // bytes; 0: as in llmc_linear_logits
    float label_smoothing, z_loss; // in training alone
    float softcap;                 // above 0, it replaces the config's
    bool no_master_weights;        // bf16 weights are rounded stochastically instead
    bool inference_only;           // no gradients, moments or master weights
    int64_t decode_length;         // tokens in llmc_model_decode's cache; 0: no decoding
    void *stream;                  // as in llmc_context

    // With a group, all ranks make the same calls on their models in the same order, with the same
    // arguments but for the batches. A step's loss and gradient are sums over the ranks, and
    // `step_tokens` counts all their targets. A score is of the rank's own batch.
    llmc_group *group;
    int32_t ranks;            // for llmc_plan_memory with no group; 0: 1
    bool shard_optimizer;     // ZeRO-1: the ranks divide the moments and the master weights
    bool vocabulary_parallel; // each rank holds some rows of the LM head and a tied embedding

    // Optional, [llmc_tensor_count], and copied. A frozen tensor never changes in training, and has
    // no gradient, master copy or moments: those read as zeros, and writes to them are dropped.
    const bool *frozen;
    llmc_optimizer optimizer;
    llmc_recipe recipe;

    uint64_t adapter_seed; // for the A of a new adapter, whose B starts as zeros
    // Of the blocks' matrices, which must be frozen unless the model is inference_only. Write each
    // whole and in order; it reads back as the values that the model computes with.
    llmc_quantization quantize;
    // Master weights and moments stay in pinned host memory. The results are the same.
    bool offload_optimizer;
} llmc_model_options;

// Bytes of one arena. The parts sum to `total`.
typedef struct llmc_memory_plan {
    size_t size;
    uint64_t weights, master_weights, gradients, moments;
    uint64_t activations; // kept from the forward pass for the backward pass
    uint64_t scratch;     // shared in turn by the head, the backward pass and the decoding cache
    uint64_t total;
    uint64_t head_workspace; // the head's part of `scratch`
    // What one rank of many sends, if collectives go round a ring.
    uint64_t sent_per_step, sent_per_micro_batch;
    uint64_t offloaded; // on the host, and so no part of `total`
} llmc_memory_plan;

// What llmc_model_create would allocate on a device like `target`, which need not be present:
// its kind and hopper_kernels decide.
LLMC_API llmc_status llmc_plan_memory(const llmc_device_info *target, const llmc_config *config,
                                      const llmc_model_options *options, llmc_memory_plan *plan,
                                      llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Models

typedef struct llmc_model llmc_model;

// Allocates all of the model's buffers. A model that does not fit gives LLMC_ERROR_MEMORY
// before anything is allocated. `options` may be NULL. Its weights are zeros, and it refuses to
// train until they are loaded, randomized or written.
LLMC_API llmc_status llmc_model_create(llmc_device *device, const llmc_config *config,
                                       const llmc_model_options *options, llmc_model **model,
                                       llmc_error *error);
// Accepts NULL.
LLMC_API void llmc_model_destroy(llmc_model *model);
// The completed config and options; they live as long as the model.
LLMC_API const llmc_config *llmc_model_config(const llmc_model *model);
LLMC_API const llmc_model_options *llmc_model_settings(const llmc_model *model);
// The family's usual initialization, or the recipe's. A seed gives the same weights on every
// device.
LLMC_API llmc_status llmc_model_randomize(llmc_model *model, uint64_t seed, llmc_error *error);

typedef enum llmc_tensor_state {
    LLMC_STATE_WEIGHT = 0, // the master copy where there is one; a write sets both copies
    LLMC_STATE_GRADIENT = 1,
    LLMC_STATE_FIRST_MOMENT = 2,
    LLMC_STATE_SECOND_MOMENT = 3,
} llmc_tensor_state;

// Copy elements [first, first + count) of a tensor, in row-major order. In a group, each rank
// writes the whole range and keeps its share; a rank may read into NULL; and a step is summarized
// before its gradients are read.
LLMC_API llmc_status llmc_model_read(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                                     int64_t first, int64_t count, float *values,
                                     llmc_error *error);
LLMC_API llmc_status llmc_model_write(llmc_model *model, llmc_tensor_state state, int64_t tensor,
                                      int64_t first, int64_t count, const float *values,
                                      llmc_error *error);

typedef struct llmc_batch {
    size_t size;
    int64_t sequences, length; // no more tokens in all, or in each, than the options allow
    const int32_t *tokens;     // [sequences, length]
    const int32_t *targets;    // likewise; LLMC_IGNORE_INDEX leaves a token out of the loss
    // Optional, likewise: the index in its sequence at which each token's document starts.
    // Documents do not attend to each other, and each starts at position 0.
    const int32_t *document_starts;
    // In a group, marks a step's last micro-batch, so that gradients are summed over the ranks
    // during its backward pass and not after it.
    bool ends_step;
    // Optional, [sequences, length]: a finite factor of any sign on each token's loss, and so on
    // its gradient. A step's loss is still divided by the number of counted targets.
    const float *token_weights;
} llmc_batch;

typedef struct llmc_score {
    size_t size;
    double loss_sum;
    int64_t counted_tokens;
} llmc_score;

// The cross-entropy of a batch, times its token_weights, with no smoothing or z-loss.
// `token_losses`, [sequences, length], is optional.
LLMC_API llmc_status llmc_model_evaluate(llmc_model *model, const llmc_batch *batch,
                                         llmc_score *score, float *token_losses, llmc_error *error);

// A model's activations, in the order in which they are made.
typedef enum llmc_probe {
    LLMC_PROBE_BLOCK_INPUT,    // of layer 0, the embedding; `layers` gives the last block's output
    LLMC_PROBE_ATTENTION_NORM, // the norm's output
    LLMC_PROBE_QKV,            // after the q/k norm and RoPE
    LLMC_PROBE_ATTENTION,      // before the output projection
    LLMC_PROBE_MLP_INPUT,      // the residual stream after attention
    LLMC_PROBE_MLP_NORM,
    LLMC_PROBE_MLP_UP, // before the activation
    LLMC_PROBE_MLP_ACTIVATED,
    LLMC_PROBE_FINAL_NORM, // this and the next take no layer
    LLMC_PROBE_LOGITS,
} llmc_probe;

// The values for each token, in a model with this completed config.
LLMC_API int64_t llmc_probe_width(const llmc_config *config, llmc_probe probe);
// Copies `rows` tokens' activations, [rows, llmc_probe_width], from the last batch that was run.
// A model keeps them all with recompute 0; at other levels, the blocks' inputs and the last two;
// with inference_only, the last two alone. Logits are made on demand, in memory of their own.
LLMC_API llmc_status llmc_model_read_activations(llmc_model *model, llmc_probe probe, int64_t layer,
                                                 int64_t first_row, int64_t rows, float *values,
                                                 llmc_error *error);

// A step is llmc_model_forward and llmc_model_backward for each micro-batch, then llmc_model_update
// or llmc_model_discard_step. Neither pass waits for the device.

// Runs the model and its loss: the batch's summed loss / step_tokens, where `step_tokens` is the
// number of counted targets in the whole step, or 0 for this batch's own. The fused loss also makes
// the LM head's gradient, so llmc_model_backward or llmc_model_discard_step must come next.
LLMC_API llmc_status llmc_model_forward(llmc_model *model, const llmc_batch *batch,
                                        int64_t step_tokens, llmc_error *error);
// Adds that loss's gradient to the step's (gradient accumulation).
LLMC_API llmc_status llmc_model_backward(llmc_model *model, llmc_error *error);
// Both, in one call.
LLMC_API llmc_status llmc_model_accumulate(llmc_model *model, const llmc_batch *batch,
                                           int64_t step_tokens, llmc_error *error);

typedef struct llmc_step_summary {
    size_t size;
    double loss;
    double gradient_norm; // before clipping
} llmc_step_summary;

// Waits for the step's micro-batches so far. The figures may be non-finite.
LLMC_API llmc_status llmc_model_summarize_step(llmc_model *model, llmc_step_summary *summary,
                                               llmc_error *error);

typedef struct llmc_update {
    size_t size;
    int64_t step; // from 1, for Adam's bias correction
    float learning_rate, weight_decay;
    float beta1, beta2; // taken as they are when has_betas is set; otherwise 0.9 and 0.95
    bool has_betas;
    float epsilon;       // 0: 1e-8
    float gradient_clip; // the largest gradient norm; 0: no clipping
    uint64_t seed;       // for stochastic rounding
    float muon_momentum; // 0: 0.95
} llmc_update;

// Fills `update` as the model's recipe has it, for step `step`, from 1, of `steps` steps of
// `step_tokens` tokens over all ranks. Any field may then be changed.
LLMC_API llmc_status llmc_recipe_update(const llmc_model *model, int64_t step, int64_t steps,
                                        int64_t step_tokens, llmc_update *update,
                                        llmc_error *error);

// Clips, applies the optimizer and ends the step. With a non-finite loss or gradient it ends the
// step too, but changes nothing and returns LLMC_ERROR_NUMERIC.
LLMC_API llmc_status llmc_model_update(llmc_model *model, const llmc_update *update,
                                       llmc_error *error);
// Ends the step with no update.
LLMC_API void llmc_model_discard_step(llmc_model *model);
// Waits until the device has done all that was asked of the model.
LLMC_API llmc_status llmc_model_wait(llmc_model *model, llmc_error *error);

// Runs `count` tokens that follow the first `position` cached ones, caches them too, and gives the
// logits, [vocabulary], for the next. Evaluating, training or writing weights empties the cache.
LLMC_API llmc_status llmc_model_decode(llmc_model *model, const int32_t *tokens, int64_t count,
                                       int64_t position, float *logits, llmc_error *error);

typedef struct llmc_generation {
    size_t size;
    const int32_t *prompt;
    int64_t prompt_length; // at least 1
    int64_t most_tokens;   // the model's decode_length is at least prompt_length + most_tokens - 1
    // Applied in this order.
    double temperature; // divides the logits; 0: always the first likeliest token
    int64_t top_k;      // keep this many of the likeliest; 0: all
    double top_p;       // nucleus sampling: keep the likeliest that sum to this; 0: all
    uint64_t seed;
    // Takes each token as it is chosen, and returns false to stop, as at llmc_bundle_is_end.
    bool (*emit)(void *user, int32_t token);
    void *user;
    // The prompt's first tokens that the KV cache holds already, from an earlier call; at most all
    // but the last. The cache holds that call's prompt and the tokens it emitted, but for the last.
    int64_t cached_tokens;
    // As in transformers, and before the temperature: the logit of each token that is in the prompt
    // or was emitted is divided by this, or multiplied if it is negative. 0: none.
    double repetition_penalty;
    double min_p; // after top_p: keep the tokens at least this share as likely as the likeliest
} llmc_generation;

// Continues a prompt. Logits that are not finite give LLMC_ERROR_NUMERIC.
LLMC_API llmc_status llmc_generate(llmc_model *model, const llmc_generation *generation,
                                   llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Text

typedef struct llmc_tokenizer llmc_tokenizer; // never changes, so threads may share it

// `path` is a tokenizer.json, llm.c's tokenizer file (which only decodes), a folder with either,
// or the name of a model in the Hugging Face cache.
LLMC_API llmc_status llmc_tokenizer_load(const char *path, llmc_tokenizer **tokenizer,
                                         llmc_error *error);
// Accepts NULL.
LLMC_API void llmc_tokenizer_destroy(llmc_tokenizer *tokenizer);

// Sets `*count` to the number of ids in `length` bytes of text, and writes as many as `capacity`
// allows. It adds no BOS or EOS. With a capacity of 0, `ids` may be NULL.
LLMC_API llmc_status llmc_tokenize(const llmc_tokenizer *tokenizer, const char *text, size_t length,
                                   int32_t *ids, int64_t capacity, int64_t *count,
                                   llmc_error *error);
// The other way, as snprintf: `*length` is the whole text's, and what fits is written with a NUL.
// More ids only add to the text, though its last character may lack bytes until then. An id that
// the tokenizer lacks gives no text.
LLMC_API llmc_status llmc_detokenize(const llmc_tokenizer *tokenizer, const int32_t *ids,
                                     int64_t count, char *text, size_t capacity, size_t *length,
                                     llmc_error *error);

// ---------------------------------------------------------------------------------------------
// Loading and saving

// A model's files, open: its shape, and its weights and tokenizer where it has them.
typedef struct llmc_bundle llmc_bundle; // one thread at a time

typedef struct llmc_bundle_options {
    size_t size;
    const char *tokenizer; // as for llmc_tokenizer_load, in place of the model's own
    // Optional. Told of each damaged checkpoint that is passed over in a run folder.
    void (*notice)(const char *message);
} llmc_bundle_options;

// `name` is whatever the command line's --model takes: a Hugging Face or PEFT folder or a name in
// the cache, a run folder, an llm.c file, a config.json, a preset, a descriptor such as "d12", or
// "demo". A shape of 257 tokens with no tokenizer gets one for bytes. `options` may be NULL.
LLMC_API llmc_status llmc_bundle_open(const char *name, const llmc_bundle_options *options,
                                      llmc_bundle **bundle, llmc_error *error);
// Accepts NULL. Models that were loaded from it live on.
LLMC_API void llmc_bundle_close(llmc_bundle *bundle);

typedef struct llmc_bundle_info {
    size_t size;
    const llmc_config *config;       // completed; it lives as long as the bundle
    const llmc_tokenizer *tokenizer; // likewise; NULL if there is none
    int32_t prompt_token;            // goes before a prompt; -1 where nothing does
    int32_t start_token; // goes before each document, and starts a sample with no prompt
    int32_t end_token;   // follows a reply; -1 if it is not known
    bool has_weights;
} llmc_bundle_info;

// Fills `info`.
LLMC_API llmc_status llmc_bundle_describe(const llmc_bundle *bundle, llmc_bundle_info *info,
                                          llmc_error *error);
// Whether generation stops at `token`: the end of a document or of a chat turn.
LLMC_API bool llmc_bundle_is_end(const llmc_bundle *bundle, int32_t token);

// Sets the weights of a model that was made with the bundle's config, or with that and a new
// adapter. A bundle with no weights is an error: see llmc_model_randomize.
LLMC_API llmc_status llmc_model_load(llmc_model *model, const llmc_bundle *bundle,
                                     llmc_error *error);

// How far a run is. Each count is at least 0 and below 10^15.
typedef struct llmc_run_position {
    size_t size;
    int64_t step;          // steps done, so the next llmc_update.step is one more
    int64_t tokens;        // in those steps
    int64_t next_sequence; // your place in your data
} llmc_run_position;

// Adds a checkpoint to a run folder, in the trainer's format, and makes the folder if need be. The
// step must be later than those already there. With a bundle, its tokenizer is saved too. With
// LoRA it is a PEFT folder, which names the base that was loaded, and does not hold it. A failure
// leaves the earlier checkpoints whole. In a group, all ranks call this and the next, and get the
// same status; rank 0 alone writes.
LLMC_API llmc_status llmc_model_save(llmc_model *model, const llmc_bundle *bundle,
                                     const char *folder, const llmc_run_position *position,
                                     llmc_error *error);
// Drops a step that is under way, loads the weights and the moments of the folder's newest sound
// checkpoint, and sets damaged later ones aside. The configs and the optimizers must match. With no
// folder or no checkpoint, it zeroes `position` and leaves the model.
LLMC_API llmc_status llmc_model_resume(llmc_model *model, const char *folder,
                                       llmc_run_position *position, llmc_error *error);

#ifdef __cplusplus
}
#endif
#endif
