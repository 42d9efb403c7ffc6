#include "llmc/data/packing.h"

#include "llmc/base/common.h"
#include "llmc/base/error.h"

typedef struct packer {
    llmc_packing *packing;
    int64_t length;
    int64_t sequence, document; // where the open sequence starts, and its last document
    int32_t earlier_targets, document_targets;
    bool has_prompt, is_split; // of that document
} packer;

static llmc_status close_sequence(packer *p, int64_t end, int32_t targets, llmc_error *error) {
    if (targets == 0) return LLMC_OK;
    llmc_span span = {p->sequence, (int32_t)(end - p->sequence), targets};
    p->packing->count++;
    return llmc_spool_append(&p->packing->spans, &span, sizeof span, error);
}

// The word at `place` does not fit. Its document moves to the next sequence; or, if it fills this
// one alone, it goes on there from its last word.
static llmc_status overflow(packer *p, int64_t place, llmc_error *error) {
    if (p->document > p->sequence) {
        LLMC_TRY(close_sequence(p, p->document, p->earlier_targets, error));
    } else {
        LLMC_TRY(close_sequence(p, place, p->document_targets, error));
        p->packing->split_examples += p->has_prompt && !p->is_split;
        p->is_split = true;
        p->document = place - 1;
        p->document_targets = 0;
    }
    p->sequence = p->document;
    p->earlier_targets = 0;
    return LLMC_OK;
}

static llmc_status add_word(packer *p, int64_t place, uint32_t word, llmc_error *error) {
    if (word & LLMC_WORD_STARTS_DOCUMENT) {
        p->earlier_targets += p->document_targets;
        p->document = place;
        p->document_targets = 0;
        p->has_prompt = word & LLMC_WORD_IS_PROMPT;
        p->is_split = false;
    }
    if (place - p->sequence > p->length) LLMC_TRY(overflow(p, place, error));
    p->document_targets += place > p->sequence && llmc_is_packed_target(word);
    return LLMC_OK;
}

llmc_status llmc_pack(llmc_packing *packing, const llmc_corpus *corpus, int64_t length,
                      llmc_error *error) {
    packer p = {.packing = packing, .length = length};
    int64_t end = corpus->tokens;
    uint32_t words[LLMC_SCAN_WORDS];
    for (int64_t first = 0; first < end; first += LLMC_SCAN_WORDS) {
        int64_t count = llmc_min(LLMC_SCAN_WORDS, end - first);
        LLMC_TRY(llmc_corpus_read(corpus, first, count, words, error));
        for (int64_t i = 0; i < count; i++) LLMC_TRY(add_word(&p, first + i, words[i], error));
    }
    return close_sequence(&p, end, p.earlier_targets + p.document_targets, error);
}
