// How much of the data a run takes, and which sequences each step and each rank gets.
#include <inttypes.h>
#include <math.h>

#include "llmc/cli/train_job.h"

// ---- The run's length. One in passes is counted in tokens, so it does not depend on a step's
// size.

// Checkpoint format 1 ended its one pass with the last whole step, and did not store that its
// length was a pass: a recalled -x that comes to one is taken for it.
static void keep_format_1_pass(llmc_train_job *job, const llmc_trainer_state *saved,
                               int64_t pass_tokens) {
    llmc_corpus_info info = llmc_corpus_describe(job->train_corpus);
    int64_t *steps = &job->flags.schedule.steps;
    int64_t left = llmc_max((info.has_examples ? pass_tokens : info.tokens) - saved->tokens, 0);
    int64_t old_step_tokens = llmc_max(saved->tokens / llmc_max(saved->step, 1), 1);
    bool was_a_pass = !LLMC_IS_GIVEN(&job->flags, schedule.steps) && left > 0 &&
                      *steps == saved->step + left / old_step_tokens;
    if (*steps < 0 || was_a_pass) *steps = saved->step + left / llmc_step_tokens(&job->budget);
}

static llmc_status count_steps(llmc_train_job *job, llmc_error *error) {
    llmc_train_flags *flags = &job->flags;
    const llmc_trainer_state *saved = &job->inputs.bundle.checkpoint.state;
    bool goes_on = job->resumes && saved->fingerprint; // llm.c's checkpoints count no tokens
    int64_t length = job->budget.options.length, step_tokens = llmc_step_tokens(&job->budget);
    int64_t pass = llmc_stream_describe(job->train_stream).epoch_sequences;
    if (goes_on && !saved->settings.size && flags->epochs == 0) {
        keep_format_1_pass(job, saved, pass * length);
    }
    job->schedule.steps = flags->schedule.steps;
    if (flags->schedule.steps >= 0) return LLMC_OK;

    // The small factor keeps 1.1 passes of 10 sequences from rounding up to 12.
    double sequences = ceil((flags->epochs > 0 ? flags->epochs : 1) * (double)pass * (1 - 1e-15));
    LLMC_REQUIRE(sequences * (double)length < (double)LLMC_LARGEST_COUNT, error,
                 "--epochs is %g, which is more tokens than llmc counts", flags->epochs);
    job->end_tokens = (int64_t)sequences * length;
    if (flags->overfit) job->end_tokens = llmc_round_up(job->end_tokens, step_tokens);
    int64_t left = llmc_max(job->end_tokens - (goes_on ? saved->tokens : 0), 0);
    job->schedule.steps = (goes_on ? saved->step : 0) + llmc_ceil_div(left, step_tokens);
    return LLMC_OK;
}

llmc_status llmc_job_settle_length(llmc_train_job *job, llmc_error *error) {
    if (job->validation_stream) {
        const llmc_model_options *options = &job->budget.options;
        int64_t all = llmc_stream_describe(job->validation_stream).epoch_sequences;
        int64_t at_once = options->batch * options->ranks, batches = job->flags.validation_batches;
        bool takes_all = batches < 0 || batches >= llmc_ceil_div(all, at_once);
        job->validation_sequences = takes_all ? all : batches * at_once;
    }
    return count_steps(job, error);
}

// A run in passes counts its schedule in steps of the size that it began with, so that the rate
// does not jump when a resume changes that size.
float llmc_job_learning_rate(const llmc_train_job *job) {
    if (!job->end_tokens) return llmc_learning_rate(&job->schedule, job->state.step);
    llmc_schedule schedule = job->schedule;
    schedule.steps = llmc_ceil_div(job->end_tokens, job->state.first_step_tokens);
    return llmc_learning_rate(&schedule, job->state.tokens / job->state.first_step_tokens);
}

// ---- Batches. Sequences are dealt to the ranks in turn, a micro-batch each.

// For a rank with nothing to read, whose passes the other ranks still wait for.
static llmc_batch empty_batch(void) {
    static const int32_t TOKEN = 0, TARGET = LLMC_IGNORE_INDEX;
    return (llmc_batch){.size = sizeof(llmc_batch),
                        .sequences = 1,
                        .length = 1,
                        .tokens = &TOKEN,
                        .targets = &TARGET};
}

// This rank's micro-batch of those that start at sequence `first`, cut short at `end`.
static llmc_status read_share(const llmc_train_job *job, llmc_stream *stream, int64_t first,
                              int64_t end, llmc_batch *batch, llmc_error *error) {
    int64_t own = first + llmc_group_rank(job->group) * job->budget.options.batch;
    int64_t count = llmc_min(job->budget.options.batch, end - own);
    *batch = empty_batch();
    return count > 0 ? llmc_stream_read(stream, own, count, batch, error) : LLMC_OK;
}

llmc_status llmc_job_validation_batch(llmc_train_job *job, int64_t first, llmc_batch *batch,
                                      llmc_error *error) {
    llmc_status read =
        read_share(job, job->validation_stream, first, job->validation_sequences, batch, error);
    return llmc_group_agree(job->group, read, error);
}

static int64_t first_position(const llmc_train_job *job) {
    return job->flags.overfit ? 0 : job->state.position;
}

// The sequence at which the run ends.
static int64_t end_position(const llmc_train_job *job) {
    if (!job->end_tokens) return INT64_MAX;
    int64_t left = job->end_tokens - job->state.tokens;
    return first_position(job) + llmc_ceil_div(left, job->budget.options.length);
}

llmc_status llmc_job_next_step(const llmc_train_job *job, llmc_step_data *data, llmc_error *error) {
    const llmc_model_options *options = &job->budget.options;
    int64_t first = first_position(job);
    int64_t sequences = llmc_min(llmc_step_sequences(&job->budget), end_position(job) - first);
    *data =
        (llmc_step_data){.micro_batches = llmc_ceil_div(sequences, options->batch * options->ranks),
                         .tokens = sequences * options->length,
                         .next_position = job->flags.overfit ? 0 : first + sequences};
    return llmc_stream_count_targets(job->train_stream, first, sequences, &data->targets, error);
}

// Leaves the batch in job->fetched, unless it is there already.
static llmc_status fetch(llmc_train_job *job, int64_t position, llmc_error *error) {
    if (job->fetched.tokens && job->fetched_position == position) return LLMC_OK;
    llmc_batch batch;
    job->fetched.tokens = NULL;
    LLMC_TRY(read_share(job, job->train_stream, position, end_position(job), &batch, error));
    job->fetched = batch;
    job->fetched_position = position;
    return LLMC_OK;
}

// A rank that cannot read its share goes on with empty batches, and tells the others afterwards.
llmc_status llmc_job_next_batch(llmc_train_job *job, int64_t micro, llmc_batch *batch,
                                llmc_error *error) {
    const llmc_model_options *options = &job->budget.options;
    int64_t position = first_position(job) + micro * options->batch * options->ranks;
    if (job->read_status == LLMC_OK) job->read_status = fetch(job, position, error);
    *batch = job->read_status == LLMC_OK ? job->fetched : empty_batch();
    return job->group ? LLMC_OK : job->read_status;
}

llmc_status llmc_job_read_ahead(llmc_train_job *job, const llmc_step_data *data,
                                llmc_error *error) {
    fetch(job, data->next_position, NULL); // if this fails, the next step tries again and says why
    return llmc_group_agree(job->group, job->read_status, error);
}
