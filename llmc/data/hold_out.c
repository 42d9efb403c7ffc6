// The default validation data, by stratified sampling: the corpus is cut into equal stretches, and
// each gives one sequence or one example. Checkpoints rely on the choice, so it must not change.
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/random.h"
#include "llmc/data/store.h"

enum { HELD_OUT_SHARE = 20, MAX_HELD_OUT = 1 << 20 };

typedef struct splitter {
    const llmc_store *store;
    llmc_corpus *held_out;
    llmc_buffer kept;    // the ranges that are left to train on
    int64_t kept_from;   // where the next of them starts
    int64_t length, cap; // in tokens: of a sequence, and of all that is held out
    int64_t stride;      // the sequences or documents in a stretch
    int64_t seen, owed;  // documents: visited so far, and due to be held out
} splitter;

// A fixed offset could fall on the same source in each stretch, where sources alternate.
static int64_t offset_in(const splitter *s, int64_t stretch) {
    return (int64_t)(llmc_random(LLMC_KEY_DATA_ORDER, (uint64_t)stretch) % (uint64_t)s->stride);
}

// Whether these tokens are most of some file, which training would then hardly see.
static bool takes_a_file(const llmc_store *store, int64_t first, int64_t end) {
    const llmc_part *last = llmc_part_at(store, end - 1);
    for (const llmc_part *part = llmc_part_at(store, first); part <= last; part++) {
        int64_t taken = llmc_min(end, part->start + part->tokens) - llmc_max(first, part->start);
        if (2 * taken > part->tokens) return true;
    }
    return false;
}

static void take(splitter *s, int64_t first, int64_t tokens) {
    int64_t shared = !s->store->has_examples; // see llmc_corpus
    llmc_add_range(&s->kept, s->kept_from, first + shared);
    llmc_add_range(&s->held_out->ranges, first, first + tokens + shared);
    s->kept_from = first + tokens;
    s->held_out->tokens += tokens;
}

// Blocks start at multiples of the length, so that neither side's sequences need padding. A corpus
// too small to spare a whole sequence gives one shorter block.
static void take_sequences(splitter *s) {
    enum { TRIES = 4 }; // more would not help where most files are shorter than a sequence
    int64_t block = llmc_min(s->length, s->cap), blocks = s->cap / block;
    s->stride = llmc_max((s->store->tokens - 1) / s->length / blocks, 1);
    for (int64_t stretch = 0; stretch < blocks; stretch++) {
        int64_t offset = offset_in(s, stretch), first = 0;
        for (int attempt = 0; attempt < TRIES; attempt++) {
            first = (stretch * s->stride + (offset + attempt) % s->stride) * s->length;
            if (!takes_a_file(s->store, first + 1, first + 1 + block)) break;
        }
        take(s, first, block);
    }
}

// A document that is due, but cannot be spared, passes its turn to the next.
static void take_document(void *user, llmc_document document) {
    splitter *s = user;
    int64_t index = s->seen++;
    s->owed |= index % s->stride == offset_in(s, index / s->stride);
    if (!s->owed || s->held_out->tokens + document.tokens > s->cap) return;
    if (!document.is_example && document.tokens > s->length) return;       // such as a book
    bool has_small_files = 2 * s->store->part_count > s->store->documents; // then some must go
    int64_t end = document.first + document.tokens;
    if (!has_small_files && takes_a_file(s->store, document.first, end)) return;
    take(s, document.first, document.tokens);
    s->held_out->examples += document.is_example;
    s->owed = 0;
}

static llmc_status split(splitter *s, llmc_error *error) {
    const llmc_store *store = s->store;
    if (store->has_examples) {
        s->stride = llmc_min(llmc_ceil_div(store->tokens, s->cap), store->documents);
        LLMC_TRY(llmc_visit_documents(store, take_document, s, error));
    } else {
        take_sequences(s);
    }
    llmc_add_range(&s->kept, s->kept_from, store->tokens);
    LLMC_TRY(llmc_buffer_status(&s->kept, error));
    return llmc_buffer_status(&s->held_out->ranges, error);
}

llmc_status llmc_corpus_hold_out(llmc_corpus *corpus, int64_t length, llmc_corpus **held_out,
                                 llmc_error *error) {
    *held_out = NULL;
    splitter s = {.store = corpus->store,
                  .length = length,
                  .cap = llmc_min(corpus->tokens / HELD_OUT_SHARE, MAX_HELD_OUT)};
    if (s.cap < 2) return LLMC_OK;
    s.held_out = llmc_corpus_create_held_out(corpus);
    if (!s.held_out) return LLMC_NO_MEMORY(error);
    llmc_status status = split(&s, error);
    if (status != LLMC_OK || s.held_out->tokens == 0) {
        llmc_corpus_close(s.held_out);
        llmc_buffer_free(&s.kept);
        return status;
    }
    llmc_buffer_free(&corpus->ranges);
    corpus->ranges = s.kept;
    corpus->tokens -= s.held_out->tokens;
    corpus->examples -= s.held_out->examples;
    corpus->split_length = length;
    *held_out = s.held_out;
    return LLMC_OK;
}
