// What a run on examples adds: one date for its chat template, samples that answer a prompt, and a
// saved model that stops where its replies did.
#include "llmc/cli/train_job.h"
#include "llmc/text/chat/chat.h"

// What release 0.1 wrote into Llama 3's system prompt, whatever the day.
#define FORMAT_1_CHAT_DATE "2024-07-26"

// How many sequences are searched for a prompt, since one may hold only plain text.
enum { SEQUENCES_TRIED = 16 };

llmc_status llmc_job_fix_chat_date(llmc_train_job *job, llmc_error *error) {
    llmc_bundle *bundle = &job->inputs.bundle;
    const llmc_chat_info *chat = llmc_chat_describe(bundle->tokenizer);
    if (!job->flags.chat_date && chat->writes_date) {
        bool is_format_1 = job->resumes && bundle->checkpoint.state.settings.size == 0;
        job->flags.chat_date = is_format_1 ? FORMAT_1_CHAT_DATE : chat->date;
    }
    return llmc_use_chat_date(bundle->tokenizer, job->flags.chat_date, error);
}

llmc_status llmc_job_add_end_tokens(llmc_train_job *job, llmc_error *error) {
    llmc_bundle *bundle = &job->inputs.bundle;
    if (!bundle->tokenizer || !llmc_corpus_describe(job->train_corpus).has_examples) return LLMC_OK;
    const llmc_chat_info *chat = llmc_chat_describe(bundle->tokenizer);
    const int32_t ends[] = {chat->ends[1], chat->ends[0], bundle->tokenizer->info.eos};
    for (size_t i = 0; i < LLMC_COUNT(ends); i++) {
        if (ends[i] < 0 || ends[i] >= job->budget.config.vocabulary) continue;
        LLMC_TRY(llmc_bundle_add_end_token(bundle, ends[i], error));
    }
    if (!chat->built_in) return LLMC_OK;
    return llmc_companions_set(&bundle->companions, "chat_template.jinja", chat->built_in,
                               strlen(chat->built_in), error);
}

// Counts the examples that start in a sequence. The prompt of number `wanted`, up to its first
// reply, becomes the generation's.
static int64_t find_prompts(const llmc_batch *batch, int64_t length, int64_t wanted,
                            llmc_generation *generation) {
    int64_t count = 0, answered = -1; // the start of the latest example whose reply has begun
    for (int64_t t = 0; t < length; t++) {
        int64_t start = batch->document_starts[t];
        if (batch->targets[t] == LLMC_IGNORE_INDEX || start == answered) continue;
        answered = start;
        if (t == start) continue; // plain text, or the rest of an example that was cut
        if (count++ != wanted) continue;
        generation->prompt = batch->tokens + start;
        generation->prompt_length = t + 1 - start;
    }
    return count;
}

llmc_status llmc_job_choose_prompt(llmc_train_job *job, llmc_generation *generation,
                                   llmc_error *error) {
    if (!job->flags.samples_answer) return LLMC_OK;
    const llmc_model_options *options = &job->budget.options;
    llmc_stream *stream = job->train_stream;
    if (job->validation_stream && job->validation_corpus &&
        llmc_corpus_describe(job->validation_corpus).has_examples) {
        stream = job->validation_stream;
    }
    job->fetched = (llmc_batch){0}; // the training stream may reuse its arrays
    int64_t sequences = llmc_stream_describe(stream).epoch_sequences;
    int64_t turn = llmc_ceil_div(job->state.step, job->flags.sample_every) - 1;
    int64_t count = 0;
    for (int64_t i = 0; i < llmc_min(sequences, SEQUENCES_TRIED) && count == 0; i++) {
        llmc_batch batch = {.size = sizeof batch};
        LLMC_TRY(llmc_stream_read(stream, (turn + sequences + i) % sequences, 1, &batch, error));
        count = find_prompts(&batch, options->length, -1, generation);
        if (count > 0) find_prompts(&batch, options->length, turn / sequences % count, generation);
    }
    if (count > 0) generation->temperature = 0;
    generation->most_tokens = llmc_min(job->flags.sample_length - 1,
                                       options->decode_length - generation->prompt_length + 1);
    return LLMC_OK;
}
