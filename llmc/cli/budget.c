#include "llmc/cli/budget.h"

#include <inttypes.h>
#include <stdio.h>

#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/inputs.h"
#include "llmc/cli/output.h"

// What a GPU's libraries allocate after the plan is made, as they load their kernels.
#define GPU_MARGIN (256 * LLMC_MIB)

static const char *const HEAD_NAMES[] = {"fused", "lean", "full"};

llmc_status llmc_open_model_to_train(const llmc_train_flags *flags, llmc_bundle *bundle,
                                     llmc_error *error) {
    const char *name = flags->model;
    LLMC_REQUIRE(name, error,
                 "-e is needed, since gpt2_124M_bf16.bin is absent: try -e d12, -e demo for a "
                 "small byte-level model, or a Hugging Face folder");
    LLMC_TRY(llmc_open_model(&bundle->checkpoint, name, llmc_print_notice, error));
    llmc_model_source *source = &bundle->checkpoint.source;
    if (!source->has_weights) LLMC_TRY(llmc_bundle_open_tokenizer(bundle, flags->tokenizer, error));
    if (!flags->vocabulary || flags->vocabulary == source->config.vocabulary) return LLMC_OK;
    LLMC_REQUIRE(!source->has_weights, error,
                 "--vocab-size cannot change %s, which has weights for %" PRId64 " tokens", name,
                 source->config.vocabulary);
    source->config.vocabulary = flags->vocabulary;
    source->tokens = (llmc_special_tokens){.bos = -1};
    return llmc_config_complete(&source->config, error);
}

llmc_status llmc_choose_adapter(const llmc_train_flags *flags, llmc_config *config,
                                llmc_error *error) {
    llmc_config asked = *config;
    if (flags->lora_rank) asked.lora_rank = flags->lora_rank;
    if (flags->lora_alpha != 0) asked.lora_alpha = flags->lora_alpha;
    LLMC_REQUIRE(asked.lora_rank || (flags->lora_alpha == 0 && !flags->lora_targets), error,
                 "--lora-alpha and --lora-targets need --lora-rank");
    if (flags->lora_targets &&
        llmc_parse_lora_targets(&asked, flags->lora_targets, error) != LLMC_OK) {
        return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "--lora-targets: %s", error->message);
    }
    LLMC_TRY(llmc_config_complete(&asked, error));
    const char *differs = asked.lora_rank != config->lora_rank     ? "--lora-rank"
                          : asked.lora_alpha != config->lora_alpha ? "--lora-alpha"
                          : !llmc_same_targets(&asked, config)     ? "--lora-targets"
                                                                   : NULL;
    LLMC_REQUIRE(!config->lora_rank || !differs, error,
                 "%s cannot change an adapter that exists (rank %" PRId64 ", alpha %g). Leave it "
                 "out, or merge the adapter with llmc convert and train a new one on the result",
                 differs, config->lora_rank, config->lora_alpha);
    *config = asked;
    return LLMC_OK;
}

static llmc_status plan_with(const llmc_budget *budget, const llmc_model_options *options,
                             llmc_memory_plan *plan, llmc_error *error) {
    *plan = (llmc_memory_plan){.size = sizeof *plan};
    return llmc_plan_memory(&budget->device, &budget->config, options, plan, error);
}

static llmc_status count_micro_batches(const llmc_train_flags *flags, llmc_budget *budget,
                                       llmc_error *error) {
    int64_t tokens = budget->options.batch * budget->options.length;
    LLMC_REQUIRE(tokens <= INT32_MAX, error, "-b times -t is %" PRId64 ", and must be below 2^31",
                 tokens);
    tokens *= budget->options.ranks;
    LLMC_REQUIRE(!LLMC_IS_GIVEN(flags, step_tokens) || flags->step_tokens < 0 ||
                     flags->step_tokens % tokens == 0,
                 error,
                 "-d is %" PRId64 ", and must be a multiple of -b times -t%s, which is %" PRId64,
                 flags->step_tokens, budget->options.ranks > 1 ? " times the ranks" : "", tokens);
    // A resumed run's steps keep their size, as nearly as a new -b or number of ranks allows.
    budget->micro_batches = llmc_max((flags->step_tokens + tokens / 2) / tokens, 1);
    return LLMC_OK;
}

llmc_status llmc_make_budget(const llmc_train_flags *flags, const llmc_config *config,
                             const llmc_device_info *device, llmc_budget *budget,
                             llmc_error *error) {
    *budget = (llmc_budget){.device = *device, .config = *config};
    llmc_model_options *options = &budget->options;
    LLMC_TRY(llmc_start_model_options(&flags->compute, device, &budget->config, options, error));
    LLMC_TRY(llmc_choose_adapter(flags, &budget->config, error));
    LLMC_REQUIRE(!options->quantize || budget->config.lora_rank, error,
                 "--quantize needs --lora-rank, since quantized weights cannot be trained");
    options->adapter_seed = (uint64_t)flags->seed;
    LLMC_TRY(llmc_choose_length(config, flags->length, &options->length, error));
    options->batch = flags->batch;
    options->optimizer =
        flags->optimizer == LLMC_USE_MUON ? LLMC_OPTIMIZER_MUON : LLMC_OPTIMIZER_ADAMW;
    options->recipe = (llmc_recipe)flags->recipe;
    options->recompute = (int32_t)flags->recompute;
    options->head = (llmc_head_mode)flags->head;
    options->head_workspace_limit = (size_t)flags->head_workspace * LLMC_MIB;
    options->label_smoothing = (float)flags->label_smoothing;
    options->z_loss = (float)flags->z_loss;
    options->no_master_weights = !flags->master_weights;
    options->offload_optimizer = flags->offload;
    options->ranks = (int32_t)llmc_max(flags->launch.ranks, 1);
    options->shard_optimizer = flags->launch.zero_stage > 0;
    options->vocabulary_parallel = flags->launch.vocabulary_parallel;
    if (flags->sample_every > 0) {
        int64_t prompt = flags->samples_answer ? options->length : 0;
        options->decode_length = llmc_min(prompt + flags->sample_length - 1, config->max_length);
    }
    LLMC_TRY(count_micro_batches(flags, budget, error));
    llmc_model_options full = *options;
    full.head = LLMC_HEAD_FULL;
    LLMC_TRY(plan_with(budget, &full, &budget->full_head_plan, error));
    // Only the head differs from that plan, and only its limit can be refused.
    llmc_status status = plan_with(budget, options, &budget->plan, error);
    if (status != LLMC_ERROR_ARGUMENT) return status;
    return LLMC_FAIL(error, status, "raise --head-workspace, or lower -b: %s", error->message);
}

// ---- Fitting

static uint64_t usable_bytes(const llmc_device_info *device) {
    uint64_t margin = device->kind == LLMC_DEVICE_CUDA ? GPU_MARGIN : 0;
    return device->free_bytes > margin ? device->free_bytes - margin : 0;
}

static bool fits(const llmc_budget *budget, const llmc_model_options *options) {
    llmc_memory_plan plan;
    return plan_with(budget, options, &plan, NULL) == LLMC_OK &&
           plan.total <= usable_bytes(&budget->device);
}

// The largest batch that fits and divides the step's sequences, or 0.
static int64_t largest_batch(const llmc_budget *budget, llmc_model_options options) {
    int64_t sequences = budget->micro_batches * options.batch;
    int64_t fitting = 0, too_large = options.batch + 1;
    while (too_large - fitting > 1) {
        options.batch = (fitting + too_large) / 2;
        if (fits(budget, &options)) {
            fitting = options.batch;
        } else {
            too_large = options.batch;
        }
    }
    while (fitting > 0 && sequences % fitting != 0) fitting--;
    return fitting;
}

// Flags that would fit, as lines of a message.
typedef struct advice {
    const llmc_budget *asked;
    llmc_buffer lines;
} advice;

// Adds a line if some batch fits and is larger than `*best`.
static void suggest(advice *to, const llmc_budget *tried, int64_t *best) {
    const llmc_model_options *options = &tried->options, *asked = &to->asked->options;
    int64_t batch = largest_batch(tried, *options);
    if (batch <= *best) return;
    *best = batch;
    llmc_buffer_printf(&to->lines, "\n  -b %" PRId64, batch);
    if (options->length != asked->length) {
        llmc_buffer_printf(&to->lines, " -t %" PRId64, options->length);
    }
    llmc_buffer_printf(
        &to->lines, " -r %d -d %" PRId64 "%s%s%s%s%s", (int)options->recompute,
        llmc_step_tokens(tried), options->head != asked->head ? " --head lean" : "",
        options->no_master_weights != asked->no_master_weights ? " -w 0" : "",
        options->offload_optimizer != asked->offload_optimizer ? " --offload optimizer" : "",
        tried->config.lora_rank != to->asked->config.lora_rank ? " --lora-rank 16" : "",
        options->quantize != asked->quantize ? " --quantize nf4" : "");
}

// Each level of recomputation that allows a larger batch; or with `first_only`, the lowest that
// allows any. The lean head comes last. Returns whether anything fits.
static bool suggest_levels(advice *to, llmc_budget tried, bool first_only) {
    int64_t best = 0;
    for (; tried.options.recompute <= 3 && !(best && first_only); tried.options.recompute++) {
        suggest(to, &tried, &best);
    }
    tried.options.recompute = 3;
    tried.options.head = LLMC_HEAD_LEAN;
    if (!best) suggest(to, &tried, &best);
    return best > 0;
}

static void suggest_less_state(advice *to, const llmc_budget *budget) {
    llmc_budget tried = *budget;
    tried.options.recompute = 3;
    tried.options.head = LLMC_HEAD_LEAN;
    tried.options.no_master_weights = true;
    suggest(to, &tried, &(int64_t){0});
    tried = *budget;
    tried.options.offload_optimizer = true;
    if (tried.device.kind == LLMC_DEVICE_CUDA) suggest_levels(to, tried, true);
}

// LoRA, or else QLoRA, with less state or shorter sequences if need be.
static void suggest_adapter(advice *to) {
    enum { SHORTEST_ADVISED = 256 };
    llmc_budget tried = *to->asked;
    if (!tried.config.lora_rank) {
        tried.config.lora_rank = 16;
        if (suggest_levels(to, tried, true)) return;
    }
    tried.options.quantize = LLMC_QUANTIZE_NF4;
    if (suggest_levels(to, tried, true)) return;
    if (!to->asked->options.quantize) suggest_less_state(to, &tried);
    while (!to->lines.size && tried.options.length / 2 >= SHORTEST_ADVISED) {
        tried.options.length /= 2;
        tried.micro_batches *= 2;
        suggest_levels(to, tried, true);
    }
}

static void add_advice(advice *found, const char *heading, llmc_error *error) {
    if (found->lines.size)
        llmc_set_message(error, "%s%s%s", error->message, heading, found->lines.bytes);
    llmc_buffer_free(&found->lines);
}

static double in_mib(uint64_t bytes) { return (double)bytes / LLMC_MIB; }

llmc_status llmc_check_fit(const llmc_budget *budget, llmc_error *error) {
    const llmc_memory_plan *plan = &budget->plan;
    if (plan->total <= usable_bytes(&budget->device)) return LLMC_OK;
    llmc_set_message(error, "this run needs %.0f MiB, and %s has %.0f MiB to spare.",
                     in_mib(plan->total), budget->device.name,
                     in_mib(usable_bytes(&budget->device)));
    advice found = {.asked = budget};
    bool state_fits = suggest_levels(&found, *budget, false);
    if (!state_fits) suggest_less_state(&found, budget);
    if (!found.lines.size) {
        bool could_shard = budget->options.ranks > 1 && !budget->options.shard_optimizer;
        llmc_set_message(error,
                         "%s No -b or -r would fit: the weights, their gradients and the optimizer "
                         "take %.0f MiB, and the rest shrinks with -t%s",
                         error->message, in_mib(plan->total - plan->activations - plan->scratch),
                         could_shard ? ". -z 1 divides the optimizer over the ranks" : "");
    }
    add_advice(&found, " These would fit, and take the same steps:", error);
    if (!state_fits) suggest_adapter(&found);
    add_advice(&found, "\nTo fine-tune an adapter on frozen weights, this would fit:", error);
    return LLMC_ERROR_MEMORY;
}

// ---- Printing

static llmc_dtype dtype_of(const llmc_budget *budget) {
    return budget->options.precision == LLMC_PRECISION_FP32 ? LLMC_F32 : LLMC_BF16;
}

static uint64_t sent_in_a_step(const llmc_budget *budget) {
    return budget->plan.sent_per_step +
           (uint64_t)budget->micro_batches * budget->plan.sent_per_micro_batch;
}

// Printed, or with `json`, added there.
static void list_parts(const llmc_budget *budget, llmc_buffer *json) {
    const llmc_memory_plan *plan = &budget->plan;
    uint64_t logits = (uint64_t)(budget->options.batch * budget->options.length) *
                      (uint64_t)budget->config.vocabulary * llmc_dtype_bytes(dtype_of(budget));
    const struct {
        const char *key, *label;
        uint64_t bytes;
    } parts[] = {{"weights", "weights", plan->weights},
                 {"master_weights", "master weights", plan->master_weights},
                 {"gradients", "gradients", plan->gradients},
                 {"moments", "optimizer moments", plan->moments},
                 {"activations", "activations", plan->activations},
                 {"scratch", "scratch", plan->scratch},
                 {"head_workspace", "  of which the head", plan->head_workspace},
                 {"total", "total", plan->total},
                 {"offloaded", plan->offloaded ? "and on the host" : NULL, plan->offloaded},
                 {"whole_logits", "whole logits would be", logits},
                 {"total_with_full_head", "total with --head full", budget->full_head_plan.total}};
    for (size_t i = 0; i < LLMC_COUNT(parts); i++) {
        if (json) {
            llmc_buffer_printf(json, ", \"%s_bytes\": %" PRIu64, parts[i].key, parts[i].bytes);
        } else if (parts[i].label) {
            printf("  %-24s%10.1f MiB\n", parts[i].label, in_mib(parts[i].bytes));
        }
    }
}

void llmc_print_budget(const llmc_budget *budget) {
    const llmc_model_options *options = &budget->options;
    printf("memory plan for %" PRId64 " parameters on %s: %s, -b %" PRId64 " -t %" PRId64
           " -r %d --head %s\n",
           llmc_parameter_count(&budget->config), budget->device.name,
           llmc_precision_name(options->precision), options->batch, options->length,
           (int)options->recompute, HEAD_NAMES[options->head]);
    if (budget->config.lora_rank) {
        printf("LoRA of rank %" PRId64 " trains %" PRId64 " of them, on a frozen base%s\n",
               budget->config.lora_rank, llmc_saved_parameter_count(&budget->config),
               options->quantize ? " in NF4" : "");
    }
    list_parts(budget, NULL);
    if (options->ranks == 1) return;
    printf("that is for each of %d ranks, with -z %d%s; each sends %.1f MiB in a step\n",
           (int)options->ranks, options->shard_optimizer,
           options->vocabulary_parallel ? " --vocab-parallel" : "", in_mib(sent_in_a_step(budget)));
}

void llmc_write_budget_json(llmc_buffer *json, const llmc_budget *budget) {
    const llmc_model_options *options = &budget->options;
    llmc_buffer_printf(
        json,
        "{\"device\": \"%s\", \"precision\": \"%s\", \"head\": \"%s\", \"recompute\": %d, "
        "\"batch_size\": %" PRId64 ", \"sequence_length\": %" PRId64 ", \"vocab_size\": %" PRId64
        ", \"parameters\": %" PRId64,
        budget->device.kind == LLMC_DEVICE_CUDA ? "cuda" : "cpu",
        llmc_precision_name(options->precision), HEAD_NAMES[options->head], (int)options->recompute,
        options->batch, options->length, budget->config.vocabulary,
        llmc_parameter_count(&budget->config));
    llmc_buffer_printf(json, ", \"trained_parameters\": %" PRId64 ", \"fits\": %s",
                       llmc_saved_parameter_count(&budget->config),
                       budget->plan.total <= usable_bytes(&budget->device) ? "true" : "false");
    list_parts(budget, json);
    llmc_buffer_printf(json, ", \"ranks\": %d, \"sent_per_step_bytes\": %" PRIu64 "}",
                       (int)options->ranks, sent_in_a_step(budget));
}

// ---- llmc plan: the memory of a run, with no GPU and no data

static llmc_status describe_target(const llmc_train_flags *train_flags, llmc_device_info *target,
                                   llmc_error *error) {
    const llmc_compute_flags *flags = &train_flags->compute;
    *target = (llmc_device_info){.size = sizeof *target,
                                 .kind = LLMC_DEVICE_CUDA,
                                 .compute_capability = 90,
                                 .processors = 132,
                                 .hopper_kernels = !flags->portable,
                                 .name = "an H100 80GB",
                                 .total_bytes = 81000 * LLMC_MIB,
                                 .free_bytes = 80400 * LLMC_MIB};
    if (train_flags->gpu_memory > 0) {
        LLMC_REQUIRE(flags->device != LLMC_USE_CPU, error,
                     "--gpu-memory is for a GPU, and --device is cpu");
        // A card shows about 1% less than its name says, and CUDA's context takes 600 MiB.
        snprintf(target->name, sizeof target->name, "a GPU of %g GB", train_flags->gpu_memory);
        target->total_bytes = (uint64_t)(0.99 * train_flags->gpu_memory * 1024) * LLMC_MIB;
        target->free_bytes = target->total_bytes - 600 * LLMC_MIB;
        target->hopper_kernels = false;
    }
    if (flags->device != LLMC_USE_CPU) return LLMC_OK;
    llmc_device *device = NULL;
    llmc_status status = llmc_open_device(flags, &device, target, error);
    llmc_device_close(device);
    return status;
}

static llmc_status print_json(const llmc_budget *budget, llmc_error *error) {
    llmc_buffer json = {0};
    llmc_write_budget_json(&json, budget);
    llmc_status status = llmc_buffer_status(&json, error);
    if (status == LLMC_OK) puts(json.bytes);
    llmc_buffer_free(&json);
    return status;
}

// With -y 1, a run that has a checkpoint is planned with its own model and settings.
static llmc_status open_planned(llmc_train_flags *flags, llmc_bundle *bundle, llmc_error *error) {
    int64_t newest = -1;
    if (flags->resume && llmc_is_folder(flags->folder)) {
        LLMC_TRY(llmc_run_newest(flags->folder, INT64_MAX, &newest, error));
    }
    if (newest >= 0) {
        LLMC_TRY(llmc_run_open(flags->folder, INT64_MAX, false, &bundle->checkpoint,
                               llmc_print_notice, error));
    }
    LLMC_TRY(llmc_complete_train_flags(flags, &bundle->checkpoint.state.settings, error));
    return newest >= 0 ? LLMC_OK : llmc_open_model_to_train(flags, bundle, error);
}

static llmc_status print_plan(llmc_train_flags *flags, llmc_bundle *bundle, llmc_error *error) {
    llmc_device_info target;
    llmc_budget budget;
    LLMC_TRY(open_planned(flags, bundle, error));
    LLMC_TRY(describe_target(flags, &target, error));
    LLMC_TRY(llmc_make_budget(flags, &bundle->checkpoint.source.config, &target, &budget, error));
    if (flags->json) {
        LLMC_TRY(print_json(&budget, error));
    } else {
        llmc_print_budget(&budget);
    }
    if (llmc_check_fit(&budget, error) != LLMC_OK) llmc_print_notice(error->message);
    return LLMC_OK;
}

int llmc_plan_command(int argc, char **argv) {
    llmc_train_flags flags;
    llmc_arguments arguments =
        llmc_parse_train_flags(LLMC_FOR_PLANNING, LLMC_USE_ANY_DEVICE, argc, argv, &flags);
    if (arguments.finished) return arguments.exit_status;
    llmc_bundle bundle = {0};
    llmc_error error;
    llmc_status status = print_plan(&flags, &bundle, &error);
    llmc_bundle_clear(&bundle);
    return llmc_exit_status(status, &error);
}
