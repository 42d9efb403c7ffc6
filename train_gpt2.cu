// Trains a GPT-2 or a Llama. This is the whole training loop, and the only one: train_gpt2.c and
// `llmc train` compile this same file as C, so it keeps to what C and C++ share.
//
//     parse the flags; open the device, the ranks, the model and the data; resume
//     for each step
//         save, validate and sample, when they are due
//         for each micro-batch: next batch; forward, with the loss; backward
//         gradient norm; learning rate; skip or update
//         print and log
//
// The llmc_model_* calls are the public ones of llmc/llmc.h, so your own program can do the same;
// llmc/model/transformer.c has the passes behind them, and llmc/cuda/ the kernels. The llmc_job_*
// calls are the command line's chores (flags, files, signals, printing): see llmc/cli/train_job.h.
//
// B is the sequences in a micro-batch (-b), T the tokens in a sequence (-t), and V the vocabulary.
// With many GPUs, each has a process of its own, a "rank", and every rank runs this file.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "llmc/cli/process.h"
#include "llmc/cli/train_job.h"

#ifndef DEFAULT_DEVICE
#define DEFAULT_DEVICE LLMC_USE_CUDA
#endif

// ---------------------------------------------------------------------------------------------
// Setting up

static llmc_status set_up(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    llmc_inputs *inputs = &job->inputs;

    // The model is the checkpoint in -o if the run resumes, and otherwise what -e names. Only its
    // shape is read here.
    if (!job->resumes) LLMC_TRY(llmc_open_model_to_train(flags, &inputs->bundle, error));

    // Memory is planned before any is allocated, so a run that cannot fit stops at once, and is
    // told which flags would fit.
    LLMC_TRY(llmc_job_plan(job, error));
    LLMC_TRY(llmc_job_open_data(job, error));
    LLMC_TRY(llmc_job_settle(job, error)); // the run's length and learning rate

    // One allocation holds the weights, gradients, optimizer state and activations, so
    // memory does not grow as the run goes on.
    if (flags->profile) LLMC_TRY(llmc_profile_attach(inputs->device, &job->profile, error));
    llmc_model_options options = job->budget.options;
    options.group = job->group;
    LLMC_TRY(
        llmc_model_create(inputs->device, &job->budget.config, &options, &inputs->model, error));

    if (job->resumes) return llmc_job_resume(job, error); // with the optimizer and the data's place
    if (inputs->bundle.checkpoint.source.has_weights) {
        return llmc_model_load(inputs->model, &inputs->bundle, error);
    }
    return llmc_model_randomize(inputs->model, (uint64_t)flags->seed, error);
}

// ---------------------------------------------------------------------------------------------
// Between steps: validation, HellaSwag and samples. A signal abandons any of them, and the resumed
// run does it again.

// The mean cross-entropy on held-out data: forward passes alone, and each token at most once.
static llmc_status validate(llmc_train_job *job, llmc_error *error) {
    const int64_t B = job->budget.options.batch, ranks = job->budget.options.ranks;
    double sums[2] = {0, 0}; // of the tokens' losses, and of the tokens
    for (int64_t first = 0; first < job->validation_sequences; first += B * ranks) {
        if (llmc_job_should_stop(job)) return LLMC_OK;
        llmc_progress_show_scoring(&job->progress, first, job->validation_sequences);
        llmc_batch batch;
        llmc_score score = {.size = sizeof score};
        LLMC_TRY(llmc_job_validation_batch(job, first, &batch, error));
        LLMC_TRY(llmc_model_evaluate(job->inputs.model, &batch, &score, NULL, error));
        sums[0] += score.loss_sum;
        sums[1] += (double)score.counted_tokens;
    }
    LLMC_TRY(llmc_group_sum(job->group, sums, 2, error));
    double loss = sums[1] > 0 ? sums[0] / sums[1] : 0;
    llmc_job_print(job, "val loss %f\n", loss);
    return llmc_job_agree(job, llmc_log_validation(&job->log, job->state.step, loss, error), error);
}

// Each example has four endings. The model is right if the true one has the lowest mean loss.
static llmc_status score_hellaswag(llmc_train_job *job, llmc_error *error) {
    const int64_t STRETCH = 64; // examples between two looks for a signal
    const int64_t examples = llmc_hellaswag_count(job->hellaswag);
    // The ranks share the examples, unless they share the vocabulary: then every forward pass
    // needs them all.
    llmc_group *sharers = job->budget.options.vocabulary_parallel ? NULL : job->group;
    double correct = 0;
    for (int64_t at = 0; at < examples; at += STRETCH * llmc_group_ranks(sharers)) {
        if (llmc_job_should_stop(job)) return LLMC_OK;
        llmc_progress_show_scoring(&job->progress, at, examples);
        int64_t first = llmc_min(at + STRETCH * llmc_group_rank(sharers), examples);
        int64_t count = llmc_min(STRETCH, examples - first), right = 0;
        llmc_status status =
            llmc_hellaswag_score(job->hellaswag, job->inputs.model, first, count, &right, error);
        LLMC_TRY(llmc_job_agree(job, status, error));
        correct += (double)right;
    }
    LLMC_TRY(llmc_group_sum(sharers, &correct, 1, error));
    double accuracy = correct / (double)examples;
    llmc_job_print(job, "HellaSwag: %.0f/%" PRId64 " = %f\n", correct, examples, accuracy);
    llmc_status logged = llmc_log_hellaswag(&job->log, job->state.step, accuracy, error);
    return llmc_job_agree(job, logged, error);
}

// Draws text from the model, one token at a time through the KV cache, and prints it as it comes.
static llmc_status sample(llmc_train_job *job, llmc_error *error) {
    int32_t start = llmc_start_token(&job->inputs.bundle);
    llmc_generation generation = {
        .size = sizeof generation,
        .prompt = &start,
        .prompt_length = 1,
        .most_tokens = job->budget.options.decode_length,
        .temperature = 1,
        .seed = llmc_random((uint64_t)job->flags.seed, (uint64_t)job->state.step),
        .emit = llmc_job_print_token,
        .user = job,
    };
    // When fine-tuning on examples, the model answers a held-out prompt instead.
    LLMC_TRY(llmc_job_agree(job, llmc_job_choose_prompt(job, &generation, error), error));
    llmc_job_begin_sample(job, &generation);
    llmc_status status = llmc_generate(job->inputs.model, &generation, error);
    return llmc_job_agree(job, llmc_job_end_sample(job, status, error), error);
}

// ---------------------------------------------------------------------------------------------
// One step

// One bad batch can wreck a long run, so an update is skipped when the loss or the gradient norm is
// not finite; and with -sl or -sg, when its z-score among the last 128 steps is too high.
static llmc_skip_reason check_step(llmc_train_job *job, llmc_step_record *step) {
    if (!isfinite(step->loss) || !isfinite(step->gradient_norm)) return LLMC_SKIPPED_NON_FINITE;
    step->loss_z = llmc_window_add(&job->state.losses, step->loss);
    step->gradient_z = llmc_window_add(&job->state.norms, step->gradient_norm);
    double loss_limit = job->flags.loss_z_limit, gradient_limit = job->flags.gradient_z_limit;
    if (loss_limit > 0 && step->loss_z > loss_limit) return LLMC_SKIPPED_LOSS_OUTLIER;
    if (gradient_limit > 0 && step->gradient_z > gradient_limit) {
        return LLMC_SKIPPED_GRADIENT_OUTLIER;
    }
    return LLMC_NOT_SKIPPED;
}

static llmc_status take_step(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    llmc_model *model = job->inputs.model;
    llmc_trainer_state *state = &job->state;
    llmc_step_record step = {.step = state->step + 1};
    llmc_profile_begin_step(job->profile);
    double started = llmc_seconds();

    // Gradient accumulation: a step (-d) may hold more tokens than fit in memory at once, so it is
    // cut into micro-batches whose gradients add up. Each divides its loss by the targets of the
    // whole step, over all ranks. The sum is then the gradient of the step's mean loss, however
    // the step was cut.
    llmc_step_data data;
    LLMC_TRY(llmc_job_next_step(job, &data, error));
    for (int64_t micro = 0; micro < data.micro_batches; micro++) {
        // Tokens (B, T), and as targets (B, T) the token that follows each.
        llmc_batch batch;
        LLMC_TRY(llmc_job_next_batch(job, micro, &batch, error));
        batch.ends_step = micro == data.micro_batches - 1;
        // Forward: embeddings, blocks, LM head and loss. The head is fused with the cross-entropy,
        // so the (B, T, V) logits never exist whole.
        LLMC_TRY(llmc_model_forward(model, &batch, data.targets, error));
        // Backward: adds to the step's gradient. In the pass that ends the step, the ranks sum
        // each block's gradients while the next block's are being made.
        LLMC_TRY(llmc_model_backward(model, error));
    }
    // A GPU has only queued those kernels, so the next step's first batch is read while they run.
    LLMC_TRY(llmc_job_read_ahead(job, &data, error));

    // Wait for the mean loss and the norm of the whole gradient.
    llmc_step_summary summary = {.size = sizeof summary};
    LLMC_TRY(llmc_model_summarize_step(model, &summary, error));
    step.loss = summary.loss;
    step.gradient_norm = summary.gradient_norm;
    step.learning_rate = llmc_job_learning_rate(job); // a warm-up, then a decay
    step.skipped = check_step(job, &step);

    // Clip the gradient and apply AdamW or Muon. Either branch leaves the gradient empty for the
    // next step.
    if (step.skipped) {
        llmc_model_discard_step(model);
    } else {
        llmc_update update = {
            .size = sizeof update,
            .step = step.step,
            .learning_rate = (float)step.learning_rate,
            .weight_decay = (float)flags->weight_decay,
            .beta1 = (float)flags->beta1,
            .beta2 = (float)flags->beta2,
            .has_betas = true,
            .gradient_clip = (float)flags->gradient_clip,
            .seed = (uint64_t)flags->seed,
            .muon_momentum = (float)flags->muon_momentum,
        };
        llmc_status status = llmc_model_update(model, &update, error);
        // The update itself refuses a finite gradient whose square would overflow Adam's moment.
        if (status == LLMC_ERROR_NUMERIC) step.skipped = LLMC_SKIPPED_NON_FINITE;
        if (status != LLMC_ERROR_NUMERIC) LLMC_TRY(status);
    }
    LLMC_TRY(llmc_model_wait(model, error)); // so that the step's time includes its update
    step.seconds = llmc_seconds() - started;
    // A finite loss with a gradient that overflows may come from an untrained embedding row.
    if (step.skipped == LLMC_SKIPPED_NON_FINITE && isfinite(step.loss)) {
        LLMC_TRY(llmc_job_check_embeddings(job, error));
    }

    // With the model's tensors, this state is all that a checkpoint needs to go on bit for bit.
    state->step = step.step;
    state->tokens += data.tokens;
    state->position = data.next_position;
    state->non_finite_steps =
        step.skipped == LLMC_SKIPPED_NON_FINITE ? state->non_finite_steps + 1 : 0;

    step.tokens = state->tokens;
    LLMC_TRY(llmc_profile_end_step(job->profile, step.seconds, error));
    llmc_job_print_step(job, &step, data.tokens);
    return llmc_job_agree(job, llmc_log_step(&job->log, &step, error), error);
}

// ---------------------------------------------------------------------------------------------
// The loop

// Skipping updates rides out a bad batch, but not a model that has diverged.
static llmc_status check_divergence(const llmc_train_job *job, llmc_error *error) {
    const int64_t MAX_IN_A_ROW = 10;
    if (job->state.non_finite_steps < llmc_min(MAX_IN_A_ROW, job->schedule.steps)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_NUMERIC,
                     "stopped at step %" PRId64 ": the loss or the gradient was not finite in the "
                     "last %" PRId64 " steps, whose updates were skipped. A lower learning rate, a "
                     "longer warm-up or an earlier checkpoint may help",
                     job->state.step, job->state.non_finite_steps);
}

// Goes round once more than there are steps, to save, validate and sample the finished model.
static llmc_status loop(llmc_train_job *job, llmc_error *error) {
    const llmc_train_flags *flags = &job->flags;
    while (!llmc_job_should_stop(job)) {
        bool is_last = job->state.step >= job->schedule.steps;
        bool is_first = job->state.step == 0 && !is_last;

        // Saving comes first, so that nothing that could fail stands between a step and its
        // checkpoint. A thread writes the files while training goes on.
        LLMC_TRY(llmc_job_save_if_due(job, error));

        if (llmc_job_is_due(job, flags->validate_every)) {
            if (job->validation_stream) LLMC_TRY(validate(job, error));
            if (job->hellaswag && !is_first) LLMC_TRY(score_hellaswag(job, error));
        }
        if (llmc_job_is_due(job, flags->sample_every) && !is_first && !llmc_job_should_stop(job)) {
            LLMC_TRY(sample(job, error));
        }
        if (is_last || llmc_job_should_stop(job)) break;

        LLMC_TRY(take_step(job, error));
        LLMC_TRY(check_divergence(job, error));
    }
    // A broken link between the ranks also ends the loop. This reports it.
    return llmc_job_agree(job, LLMC_OK, error);
}

static llmc_status train(llmc_train_job *job, llmc_error *error) {
    // With -y 1, the run in -o supplies every setting that the command line leaves out.
    LLMC_TRY(llmc_job_start(job, error));

    // Each rank sets up by itself. If one fails, all stop with its message; and ranks that were
    // set up differently are refused, since they would drift apart or wait for each other for ever.
    LLMC_TRY(llmc_group_agree(job->group, set_up(job, error), error));
    LLMC_TRY(llmc_job_compare_ranks(job, error));
    // An open file would keep its space on the disk after its checkpoint was pruned.
    llmc_checkpoint_close(&job->inputs.bundle.checkpoint);
    if (job->flags.folder) {
        llmc_job_catch_signals(); // from here on, Ctrl-C finishes the step and saves it
        LLMC_TRY(llmc_group_agree(job->group, llmc_job_start_saving(job, error), error));
    }

    // However the loop ends, the last whole step is saved, unless the device or the disk failed.
    llmc_status status = loop(job, error);
    LLMC_TRY(llmc_job_finish(job, status, error));
    return llmc_job_print_summary(job, error);
}

int main(int argc, char **argv) {
    llmc_reserve_standard_streams();
    llmc_train_job job = {0};
    llmc_arguments arguments =
        llmc_parse_train_flags(LLMC_FOR_TRAINING, DEFAULT_DEVICE, argc, argv, &job.flags);
    if (arguments.finished) return arguments.exit_status; // --help, or a wrong flag
    setvbuf(stdout, NULL, _IOLBF, 0);
    // With -o, the result is the folder, and losing the output is no failure: Ctrl-C ends a `tee`
    // first, and the save must outlive it.
    if (job.flags.folder) llmc_survive_failed_writes();

    llmc_error error;
    llmc_status status = train(&job, &error);
    // An error is printed before anything is closed: a launcher kills every rank once one has left.
    int exit_status = status == LLMC_OK && job.flags.folder ? 0 : llmc_exit_status(status, &error);
    llmc_job_close(&job);
    return exit_status;
}
