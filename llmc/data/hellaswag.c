#include "llmc/data/hellaswag.h"

#include <inttypes.h>
#include <stdlib.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/io/magic.h"

enum { HEADER_BYTES = 1024, MAX_EXAMPLES = 65535, MAX_MIB = 256 };
enum { ENDINGS = 4, RECORD_MARK = 65535 };
// A record's 16-bit words. The context and each ending are a length, then that many tokens.
enum { MARK_WORD, BYTES_WORD, INDEX_WORD, LABEL_WORD, ENDINGS_WORD, CONTEXT_WORD };

typedef struct example {
    const uint16_t *context, *endings[ENDINGS]; // each at its length
    int label;
    int64_t longest; // context and ending
} example;

struct llmc_hellaswag {
    char *bytes;
    example *examples;
    int64_t count;
};

// Why the record that starts `words` is wrong, or NULL.
static const char *read_record(const uint16_t *words, size_t left, int64_t vocabulary,
                               example *read) {
    if (left <= CONTEXT_WORD || words[BYTES_WORD] / 2u > left) return "is cut short";
    if (words[MARK_WORD] != RECORD_MARK) return "does not start with 65535";
    if (words[ENDINGS_WORD] != ENDINGS) return "does not have four endings";
    if (words[LABEL_WORD] >= ENDINGS) return "has a label that is not 0 to 3";
    *read = (example){.context = words + CONTEXT_WORD, .label = words[LABEL_WORD]};
    size_t at = CONTEXT_WORD, size = words[BYTES_WORD] / 2u;
    for (int part = -1; part < ENDINGS; part++) {
        if (at >= size || words[at] >= size - at) return "runs past its stated length";
        if (words[at] == 0) return "has an empty context or ending";
        for (size_t i = 1; i <= words[at]; i++) {
            if (words[at + i] >= vocabulary) return "has a token beyond the model's vocabulary";
        }
        if (part >= 0) {
            read->endings[part] = words + at;
            read->longest = llmc_max(read->longest, *read->context + words[at]);
        }
        at += 1u + words[at];
    }
    return 2 * at == words[BYTES_WORD] ? NULL : "ends before its stated length";
}

static llmc_status read_set(llmc_hellaswag *set, const char *path, int64_t vocabulary,
                            int64_t length, llmc_error *error) {
    size_t size;
    LLMC_TRY(llmc_read_file(path, MAX_MIB * LLMC_MIB, &set->bytes, &size, error));
    llmc_file_start start = llmc_start_of(set->bytes, size);
    const int32_t *header = start.words;
    if (size < HEADER_BYTES || header[0] != LLMC_HELLASWAG_MAGIC || header[1] != 1 ||
        header[2] < 1 || header[2] > MAX_EXAMPLES) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: has %zu bytes, magic %d, version %d and %d examples; expected "
                         "llm.c's HellaSwag file (magic %d, version 1)",
                         path, size, header[0], header[1], header[2], LLMC_HELLASWAG_MAGIC);
    }
    set->count = header[2];
    set->examples = calloc((size_t)set->count, sizeof *set->examples);
    if (!set->examples) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    int64_t longest = 0;
    size_t at = HEADER_BYTES;
    for (int64_t i = 0; i < set->count; i++) {
        const uint16_t *words = (const uint16_t *)(set->bytes + at);
        const char *fault = read_record(words, (size - at) / 2, vocabulary, &set->examples[i]);
        if (fault) {
            return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: example %" PRId64 ", at byte %zu, %s",
                             path, i, at, fault);
        }
        longest = llmc_max(longest, set->examples[i].longest);
        at += words[BYTES_WORD];
    }
    LLMC_REQUIRE(longest - 1 <= length, error,
                 "%s: its longest example needs -t %" PRId64 " or more", path, longest - 1);
    return LLMC_OK;
}

llmc_status llmc_hellaswag_load(const char *path, int64_t vocabulary, int64_t length,
                                llmc_hellaswag **set, llmc_error *error) {
    *set = calloc(1, sizeof **set);
    if (!*set) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    llmc_status status = read_set(*set, path, vocabulary, length, error);
    if (status != LLMC_OK) {
        llmc_hellaswag_destroy(*set);
        *set = NULL;
    }
    return status;
}

void llmc_hellaswag_destroy(llmc_hellaswag *set) {
    if (!set) return;
    free(set->bytes);
    free(set->examples);
    free(set);
}

int64_t llmc_hellaswag_count(const llmc_hellaswag *set) { return set->count; }

// Row r is ending r % 4 of example r / 4. Rows are short, so a batch holds as many as its tokens
// allow, padded to the longest of them.
typedef struct scorer {
    const example *examples;
    llmc_model *model;
    int64_t most_tokens, most_length;
    int32_t *tokens, *targets;
    float *losses;
    double best_loss; // among the endings so far of the example being scored
    int64_t best_ending, correct;
} scorer;

static llmc_batch shape_batch(const scorer *s, int64_t row, int64_t end_row) {
    enum { LENGTH_STEP = 32 }; // few shapes, since a back end may plan for each
    llmc_batch batch = {.size = sizeof batch, .tokens = s->tokens, .targets = s->targets};
    for (; row < end_row; row++, batch.sequences++) {
        int64_t needed = s->examples[row / ENDINGS].longest - 1;
        int64_t padded = llmc_min(llmc_round_up(needed, LENGTH_STEP), s->most_length);
        int64_t length = llmc_max(batch.length, padded);
        if (needed > length || length * (batch.sequences + 1) > s->most_tokens) break;
        batch.length = length;
    }
    return batch;
}

static void fill_row(const example *e, int64_t ending, int64_t length, int32_t *tokens,
                     int32_t *targets) {
    int64_t context = *e->context, total = context + *e->endings[ending];
    for (int64_t i = 0; i < length; i++) {
        tokens[i] = 0;
        targets[i] = LLMC_IGNORE_INDEX;
    }
    for (int64_t i = 0; i < total; i++) {
        int32_t id = i < context ? e->context[1 + i] : e->endings[ending][1 + i - context];
        if (i + 1 < total) tokens[i] = id;
        if (i >= context) targets[i - 1] = id;
    }
}

static void judge_row(scorer *s, const example *e, int64_t ending, const float *losses) {
    double sum = 0;
    for (int64_t i = 0; i < *e->endings[ending]; i++) sum += losses[*e->context - 1 + i];
    double mean = sum / *e->endings[ending];
    if (ending == 0 || mean < s->best_loss) {
        s->best_loss = mean;
        s->best_ending = ending;
    }
    s->correct += ending == ENDINGS - 1 && s->best_ending == e->label;
}

static llmc_status score_rows(scorer *s, int64_t row, int64_t end_row, llmc_error *error) {
    while (row < end_row) {
        llmc_batch batch = shape_batch(s, row, end_row);
        LLMC_REQUIRE(batch.sequences > 0, error,
                     "HellaSwag example %" PRId64 " is longer than the model's sequences",
                     row / ENDINGS);
        for (int64_t i = 0; i < batch.sequences; i++) {
            fill_row(&s->examples[(row + i) / ENDINGS], (row + i) % ENDINGS, batch.length,
                     s->tokens + i * batch.length, s->targets + i * batch.length);
        }
        llmc_score score = {.size = sizeof score};
        LLMC_TRY(llmc_model_evaluate(s->model, &batch, &score, s->losses, error));
        for (int64_t i = 0; i < batch.sequences; i++, row++) {
            judge_row(s, &s->examples[row / ENDINGS], row % ENDINGS, s->losses + i * batch.length);
        }
    }
    return LLMC_OK;
}

llmc_status llmc_hellaswag_score(const llmc_hellaswag *set, llmc_model *model, int64_t first,
                                 int64_t count, int64_t *correct, llmc_error *error) {
    LLMC_REQUIRE(first >= 0 && count >= 0 && count <= set->count - first, error,
                 "HellaSwag has no %" PRId64 " examples from %" PRId64 " on", count, first);
    const llmc_model_options *settings = llmc_model_settings(model);
    scorer s = {set->examples, model, .most_tokens = settings->batch * settings->length,
                .most_length = settings->length};
    s.tokens = malloc((size_t)s.most_tokens * sizeof *s.tokens);
    s.targets = malloc((size_t)s.most_tokens * sizeof *s.targets);
    s.losses = malloc((size_t)s.most_tokens * sizeof *s.losses);
    llmc_status status = s.tokens && s.targets && s.losses
                             ? score_rows(&s, first * ENDINGS, (first + count) * ENDINGS, error)
                             : LLMC_NO_MEMORY(error);
    *correct = s.correct;
    free(s.tokens);
    free(s.targets);
    free(s.losses);
    return status;
}
