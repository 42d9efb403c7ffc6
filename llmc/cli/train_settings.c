// A run's settings: recalled when it resumes, settled once its data is open, printed, and kept in
// its checkpoints and in run.json. train_flags.c has their table.
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/staging.h"
#include "llmc/checkpoint/shape.h"
#include "llmc/cli/train_job.h"
#include "llmc/model/recipe.h"

// Pretraining's rate undoes in a few steps much of what a trained model knows.
#define FINE_TUNING_RATE 2e-5
#define LORA_RATE 2e-4
#define FINE_TUNING_FINAL_FRACTION 0.1
#define FROM_SCRATCH ", from scratch"
enum { MAX_FINE_TUNING_WARMUP = 100 };

// ---- Recalling

// Release 0.1 stored no settings, but its run.json shows the main ones, in sentences.
static void migrate_format_1(const llmc_json *shown, llmc_buffer *words) {
    static const struct {
        const char *label, *pattern, *flags[4];
    } ROWS[] = {
        {"steps", "%31s of %31s tokens, in %*s x %31s", {"steps", "step-tokens", "batch-size"}},
        {"learning rate",
         "%31[^,], %31[^,], warm-up %31[^,], final fraction %31s",
         {"learning-rate", "schedule", "warmup-steps", "final-lr-fraction"}},
        {"AdamW",
         "betas %31s and %31[^,], weight decay %31[^,], clip %31s",
         {"beta1", "beta2", "weight-decay", "grad-clip"}},
    };
    for (size_t i = 0; i < LLMC_COUNT(ROWS); i++) {
        char values[4][32];
        const char *text = llmc_json_string(llmc_json_get(shown, ROWS[i].label), "");
        int count = sscanf(text, ROWS[i].pattern, values[0], values[1], values[2], values[3]);
        for (int j = 0; j < count; j++) {
            llmc_buffer_printf(words, "--%s=%s%c", ROWS[i].flags[j], values[j], '\0');
        }
    }
    const char *model = llmc_json_string(llmc_json_get(shown, "model"), NULL);
    if (!model) return;
    size_t length =
        strlen(model) - (llmc_ends_with(model, FROM_SCRATCH) ? strlen(FROM_SCRATCH) : 0);
    llmc_buffer_printf(words, "--model=%.*s%c", (int)length, model, '\0');
}

// The settings are in the checkpoint; or in run.json, if the run ended before its first one.
// `*is_whole` is false if there are none, or only those that release 0.1 showed.
static llmc_status find_settings(llmc_train_job *job, bool *is_whole, llmc_error *error) {
    const llmc_buffer *stored = &job->inputs.bundle.checkpoint.state.settings;
    *is_whole = stored->size > 0;
    if (*is_whole) llmc_buffer_append(&job->recalled, stored->bytes, stored->size);
    // With nothing saved, a command that names both a model and data is a new run.
    bool is_new = !job->resumes && job->flags.model && job->flags.train_data.count;
    if (*is_whole || !job->flags.resume || is_new) return LLMC_OK;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, job->flags.folder, LLMC_RUN_FILE, error));
    if (!llmc_is_file(path)) return LLMC_OK;
    llmc_json_document run = {0};
    llmc_status status = llmc_json_load(&run, path, LLMC_JSON_MAX_BYTES, error);
    if (status == LLMC_OK) {
        *is_whole = llmc_settings_from_json(&job->recalled, llmc_json_get(run.root, "flags"));
        if (!*is_whole) job->recalled.size = 0;
        if (!*is_whole && job->resumes) {
            migrate_format_1(llmc_json_get(run.root, "settings"), &job->recalled);
        }
    }
    llmc_json_free(&run);
    return status;
}

// The checkpoint is the model, so -e may be left out, or name files that are gone. One that is
// given and can be opened must have the checkpoint's shape.
static llmc_status check_model_flags(const llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    const llmc_bundle *bundle = &job->inputs.bundle;
    const llmc_config *saved = &bundle->checkpoint.source.config;
    llmc_checkpoint named = {0};
    llmc_error ignored;
    bool is_named = LLMC_IS_GIVEN(flags, model) &&
                    llmc_open_model(&named, flags->model, llmc_ignore_notice, &ignored) == LLMC_OK;
    llmc_config asked = is_named ? named.source.config : *saved;
    if (is_named && !named.source.has_weights && bundle->tokenizer) {
        int64_t grown = llmc_tokenizer_describe(bundle->tokenizer)->vocabulary;
        if (saved->vocabulary == grown && grown > asked.vocabulary) asked.vocabulary = grown;
    }
    llmc_checkpoint_close(&named);
    if (flags->vocabulary) asked.vocabulary = flags->vocabulary;
    if (!asked.lora_rank) asked = llmc_with_adapter_of(asked, saved); // -e may name its base
    LLMC_TRY(llmc_choose_adapter(flags, &asked, error));
    return llmc_check_same_shape(saved, &asked, flags->folder, error);
}

// Format 1, llm.c and llmc_model_save store no settings, so the command line gives the rest.
static llmc_status resume_without_settings(llmc_train_job *job, llmc_error *error) {
    llmc_train_flags *flags = &job->flags;
    const llmc_trainer_state *saved = &job->inputs.bundle.checkpoint.state;
    bool was_demo = saved->fingerprint && strstr(saved->fingerprint, " " LLMC_DEMO_TEXT_NAME "\n");
    LLMC_REQUIRE(!flags->is_demo || was_demo, error,
                 "%s holds a run that did not store its settings: give the flags that it began "
                 "with, -i among them",
                 flags->folder);
    if (!job->resumes) return LLMC_OK;
    llmc_note("this checkpoint holds no settings, so a flag that is left out has its default%s",
              job->recalled.size ? ", unless run.json shows its value" : "");
    LLMC_TRY(llmc_recall_train_flags(flags, &job->recalled, error));
    if (!LLMC_IS_GIVEN(flags, recipe)) flags->recipe = (int)saved->recipe;
    if (!LLMC_IS_GIVEN(flags, optimizer)) {
        flags->optimizer = saved->optimizer == LLMC_OPTIMIZER_MUON ? LLMC_USE_MUON : LLMC_USE_ADAMW;
    }
    flags->starts_recipe = flags->recipe != LLMC_RECIPE_NONE;
    if (!saved->fingerprint || !saved->fingerprint[0]) return LLMC_OK;
    if (!LLMC_IS_GIVEN(flags, length)) flags->length = saved->length;
    if (!LLMC_IS_GIVEN(flags, seed)) flags->seed = saved->seed;
    return LLMC_OK;
}

llmc_status llmc_job_recall_settings(llmc_train_job *job, llmc_error *error) {
    llmc_train_flags *flags = &job->flags;
    llmc_bundle *bundle = &job->inputs.bundle;
    bool is_whole;
    bool has_begun = job->resumes || (flags->resume && llmc_log_exists(flags->folder));
    LLMC_TRY(find_settings(job, &is_whole, error));
    LLMC_TRY(llmc_buffer_status(&job->recalled, error));
    LLMC_TRY(
        llmc_complete_train_flags(flags, is_whole ? &job->recalled : &(llmc_buffer){0}, error));
    if (has_begun && !is_whole) LLMC_TRY(resume_without_settings(job, error));
    if (!job->resumes) return LLMC_OK;
    // The checkpoint has its own copy of the tokenizer that the run began with.
    const char *tokenizer = LLMC_IS_GIVEN(flags, tokenizer) ? flags->tokenizer : NULL;
    LLMC_TRY(llmc_bundle_open_tokenizer(bundle, tokenizer, error));
    return check_model_flags(job, error);
}

// ---- Showing

double llmc_job_peak_tflops(const llmc_train_job *job) {
    double given = job->flags.peak_tflops;
    return given > 0 ? given : llmc_peak_tflops(job->budget.device.name);
}

// Printed, or with `json`, added there as an object's member and its comma.
__attribute__((format(printf, 3, 4))) static void row(llmc_buffer *json, const char *label,
                                                      const char *format, ...) {
    char text[LLMC_PATH_BYTES + 128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!json) {
        llmc_print_escaped(stdout, "%-18s%s\n", label, text);
        return;
    }
    llmc_buffer_printf(json, "    \"%s\": ", label);
    llmc_json_write_string(json, text, strlen(text));
    llmc_buffer_printf(json, ",\n");
}

static void corpus_row(llmc_buffer *json, const char *label, const llmc_corpus *corpus) {
    llmc_corpus_info info = llmc_corpus_describe(corpus);
    row(json, label, "%s: %" PRId64 " tokens", info.name, info.tokens);
}

// Over the whole run, of which a resumed part may have had steps of another size.
static double count_passes(const llmc_train_job *job, int64_t pass_sequences) {
    const llmc_trainer_state *saved = &job->inputs.bundle.checkpoint.state;
    double tokens = (double)job->end_tokens;
    if (!job->end_tokens) {
        bool goes_on = job->resumes && saved->fingerprint;
        int64_t steps_left = job->schedule.steps - (goes_on ? saved->step : 0);
        tokens = (double)steps_left * (double)llmc_step_tokens(&job->budget);
        if (goes_on) tokens += (double)saved->tokens;
    }
    return tokens / (double)(pass_sequences * job->budget.options.length);
}

static const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

static void pass_rows(llmc_buffer *json, const llmc_train_job *job) {
    llmc_corpus_info info = llmc_corpus_describe(job->train_corpus);
    int64_t sequences = llmc_stream_describe(job->train_stream).epoch_sequences;
    char examples[48] = "";
    if (info.has_examples) {
        snprintf(examples, sizeof examples, "%" PRId64 " example%s, ", info.examples,
                 plural(info.examples));
    }
    row(json, "one pass", "%" PRId64 " file%s, %s%" PRId64 " sequence%s", info.files,
        plural(info.files), examples, sequences, plural(sequences));
    if (!job->flags.overfit) row(json, "passes", "%.4g", count_passes(job, sequences));
}

static void adapter_row(llmc_buffer *json, const llmc_config *config) {
    char targets[512] = "";
    size_t used = 0;
    llmc_module module;
    for (int64_t i = 0; llmc_module_at(config, i, &module); i++) {
        if (module.block > 0) continue;
        int64_t blocks = llmc_blocks_with_target(config, module);
        if (blocks == 0) continue;
        used += (size_t)snprintf(targets + used, sizeof targets - used, " %s", module.name);
        if (module.block < 0 || blocks == config->layers) continue;
        used += (size_t)snprintf(targets + used, sizeof targets - used, " (%" PRId64 " layer%s)",
                                 blocks, plural(blocks));
    }
    row(json, "LoRA", "rank %" PRId64 ", alpha %g, on%s%s", config->lora_rank, config->lora_alpha,
        targets, config->lora_targets & LLMC_LORA_TIED_HEAD ? " (tied)" : "");
}

static void list_settings(const llmc_train_job *job, llmc_buffer *json) {
    static const char *const SCHEDULES[] = {"cosine", "linear", "constant", "wsd", "trapezoid"};
    const llmc_train_flags *flags = &job->flags;
    const llmc_config *config = &job->budget.config;
    const llmc_schedule *schedule = &job->schedule;
    const llmc_model_source *source = &job->inputs.bundle.checkpoint.source;
    row(json, "model", "%s%s", flags->model, source->has_weights ? "" : FROM_SCRATCH);
    row(json, "shape",
        "%s: %" PRId64 " layers, width %" PRId64 ", %" PRId64 " heads, vocabulary %" PRId64,
        llmc_family_name(config->family), config->layers, config->width, config->heads,
        config->vocabulary);
    if (config->lora_rank) adapter_row(json, config);
    row(json, "tokenizer", "%s",
        job->inputs.bundle.tokenizer ? llmc_tokenizer_describe(job->inputs.bundle.tokenizer)->name
                                     : "none");
    corpus_row(json, "training data", job->train_corpus);
    if (job->validation_corpus) corpus_row(json, "validation data", job->validation_corpus);
    pass_rows(json, job);
    row(json, "steps", "%" PRId64 " of %" PRId64 " tokens, in %" PRId64 " x %" PRId64 " x %" PRId64,
        schedule->steps, llmc_step_tokens(&job->budget),
        job->budget.micro_batches * job->budget.options.ranks, job->budget.options.batch,
        job->budget.options.length);
    int64_t shortest = llmc_stream_describe(job->train_stream).shortest_piece;
    if (shortest) {
        row(json, "length warm-up", "from %" PRId64 ", over %" PRId64 " tokens", shortest,
            flags->length_warmup);
    }
    if (job->group) row(json, "ranks", "%d", (int)job->budget.options.ranks);
    if (flags->recipe)
        row(json, "recipe", "fast: the embeddings and vectors have rates of their own");
    row(json, "learning rate", "%g, %s, warm-up %" PRId64 ", final fraction %g", schedule->peak,
        SCHEDULES[schedule->kind], schedule->warmup, schedule->final_fraction);
    row(json, "AdamW", "betas %g and %g, weight decay %g, clip %g", flags->beta1, flags->beta2,
        flags->weight_decay, flags->gradient_clip);
    if (job->budget.options.optimizer == LLMC_OPTIMIZER_MUON) {
        row(json, "Muon", "on the blocks' matrices, momentum %g", flags->muon_momentum);
    }
    row(json, "seed", "%" PRId64, flags->seed);
    row(json, "run folder", "%s", flags->folder ? flags->folder : "none: nothing is saved");
    if (llmc_job_peak_tflops(job) > 0) {
        row(json, "peak for MFU", "%g TFLOPS", llmc_job_peak_tflops(job));
    } else {
        row(json, "peak for MFU", "unknown, so MFU reads 0: see --peak-tflops");
    }
}

llmc_status llmc_job_write_settings(const llmc_train_job *job, llmc_error *error) {
    const llmc_budget *budget = &job->budget;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, job->flags.folder, LLMC_RUN_FILE, error));
    llmc_buffer json = {0};
    llmc_buffer_printf(&json, "{\n  \"steps\": %" PRId64 ",\n  \"memory\": ", job->schedule.steps);
    llmc_write_budget_json(&json, budget);
    llmc_buffer_printf(&json, ",\n  \"flags\": ");
    llmc_settings_to_json(&json, &job->state.settings);
    llmc_buffer_printf(&json, ",\n  \"settings\": {\n");
    list_settings(job, &json);
    row(&json, "parameters", "%" PRId64, llmc_parameter_count(&budget->config));
    row(&json, "device", "%s, %s, -r %d", budget->device.name,
        llmc_precision_name(budget->options.precision), (int)budget->options.recompute);
    llmc_buffer_printf(&json, "    \"llmc\": \"" LLMC_VERSION "\"\n  }\n}\n");
    llmc_status status = llmc_buffer_status(&json, error);
    if (status == LLMC_OK) status = llmc_replace_file(path, json.bytes, json.size, error);
    llmc_buffer_free(&json);
    return status;
}

// ---- Settling

// llm.c's own model files keep llm.c's defaults.
bool llmc_job_takes_fine_tuning_defaults(const llmc_train_job *job) {
    const llmc_model_source *source = &job->inputs.bundle.checkpoint.source;
    bool is_new = !job->resumes && !job->recalled.size;
    bool is_lora = job->budget.config.lora_rank > 0;
    bool is_trained = source->has_weights && (is_lora || source->kind != LLMC_SOURCE_LEGACY);
    return is_new && is_trained && !LLMC_IS_GIVEN(&job->flags, schedule.peak);
}

static void choose_fine_tuning_rate(llmc_train_job *job) {
    if (!llmc_job_takes_fine_tuning_defaults(job)) return;
    llmc_train_flags *flags = &job->flags;
    llmc_schedule *schedule = &flags->schedule;
    schedule->peak = job->budget.config.lora_rank ? LORA_RATE : FINE_TUNING_RATE;
    if (schedule->kind != LLMC_SCHEDULE_CONSTANT) {
        int64_t warmup = llmc_min(llmc_ceil_div(job->schedule.steps, 10), MAX_FINE_TUNING_WARMUP);
        if (!LLMC_IS_GIVEN(flags, schedule.warmup)) schedule->warmup = warmup;
        if (!LLMC_IS_GIVEN(flags, schedule.final_fraction)) {
            schedule->final_fraction = FINE_TUNING_FINAL_FRACTION;
        }
    }
    llmc_note("trained weights and no -l, so the learning rate is fine-tuning's: -l %g -u %" PRId64
              " -q %g",
              schedule->peak, schedule->warmup, schedule->final_fraction);
}

static void take_recipe_settings(llmc_train_job *job) {
    llmc_train_flags *flags = &job->flags;
    llmc_recipe_settings recipe = llmc_fast_settings(&job->budget.config, job->schedule.steps,
                                                     llmc_step_tokens(&job->budget));
#define TAKE(field) flags->field = LLMC_IS_GIVEN(flags, field) ? flags->field : recipe.field
    TAKE(schedule.peak);
    TAKE(schedule.warmup);
    TAKE(schedule.final_fraction);
    TAKE(length_warmup);
    TAKE(weight_decay);
    TAKE(beta1);
    TAKE(beta2);
    TAKE(muon_momentum);
    TAKE(gradient_clip);
#undef TAKE
    if (LLMC_IS_GIVEN(flags, schedule_kind)) return;
    flags->schedule_kind = (int)(flags->schedule.kind = recipe.schedule.kind);
}

static const char *recalled_model(const llmc_train_job *job) {
    static const char PREFIX[] = "--model=";
    const llmc_buffer *words = &job->recalled;
    for (size_t at = 0; at < words->size; at += strlen(words->bytes + at) + 1) {
        const char *word = words->bytes + at;
        if (strncmp(word, PREFIX, strlen(PREFIX)) == 0) return word + strlen(PREFIX);
    }
    return NULL;
}

static void note_change(void *user, const llmc_option *option, const char *was, const char *now) {
    const llmc_train_job *job = user;
    bool is_known = job->inputs.bundle.checkpoint.state.settings.size || strcmp(was, "unset") != 0;
    if (is_known) llmc_note("%s changes from %s to %s", option->long_name, was, now);
}

// -e and --tokenizer may be paths or names. A folder that shares a preset's name is no model.
static llmc_status store_settings(llmc_train_job *job, llmc_error *error) {
    const llmc_model_source *source = &job->inputs.bundle.checkpoint.source;
    llmc_train_flags stored = job->flags;
    llmc_buffer model = {0}, tokenizer = {0};
    bool is_path = llmc_is_file(stored.model) || llmc_is_model_folder(stored.model) ||
                   (llmc_is_folder(stored.model) && source->has_weights);
    if (is_path && !job->resumes) {
        llmc_write_absolute(&model, stored.model);
        stored.model = model.bytes;
    }
    if (stored.tokenizer && (llmc_is_file(stored.tokenizer) || llmc_is_folder(stored.tokenizer))) {
        llmc_write_absolute(&tokenizer, stored.tokenizer);
        stored.tokenizer = tokenizer.bytes;
    }
    llmc_syntax syntax = llmc_train_syntax(LLMC_FOR_TRAINING);
    llmc_buffer *words = &job->state.settings;
    llmc_write_words(&syntax, &stored, LLMC_TO_STORE, words);
    words->failed |= model.failed || tokenizer.failed;
    llmc_buffer_free(&model);
    llmc_buffer_free(&tokenizer);
    LLMC_TRY(llmc_buffer_status(words, error));
    if (!job->recalled.size) return LLMC_OK;
    return llmc_compare_words(&syntax, &job->recalled, words, note_change, job, error);
}

llmc_status llmc_job_settle(llmc_train_job *job, llmc_error *error) {
    llmc_train_flags *flags = &job->flags;
    const llmc_checkpoint *checkpoint = &job->inputs.bundle.checkpoint;
    LLMC_TRY(llmc_job_settle_length(job, error));
    choose_fine_tuning_rate(job);
    if (flags->starts_recipe) take_recipe_settings(job);
    llmc_stream_warm_up(job->train_stream, flags->length_warmup / job->budget.options.length);
    int64_t steps = job->schedule.steps, step_tokens = llmc_step_tokens(&job->budget);
    job->schedule = flags->schedule;
    job->schedule.steps = steps;

    // What a default came to is stored, so that a resume finds the same.
    flags->length = job->state.length = job->budget.options.length;
    flags->step_tokens = step_tokens <= INT32_MAX ? step_tokens : -1;
    job->state.seed = flags->seed;
    job->state.first_step_tokens = job->resumes ? checkpoint->state.first_step_tokens : 0;
    if (!job->state.first_step_tokens) job->state.first_step_tokens = step_tokens;
    // A resumed run keeps its base model's name, whatever -e says now.
    if (job->resumes && recalled_model(job)) flags->model = recalled_model(job);
    if (!flags->model) flags->model = checkpoint->source.path;
    LLMC_TRY(store_settings(job, error));

    list_settings(job, NULL);
    llmc_print_budget(&job->budget);
    return LLMC_OK;
}
