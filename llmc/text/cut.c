// Where a long text can be cut, so that threads encode its pieces apart.
#include "llmc/text/parts.h"
#include "llmc/text/unicode.h"

// Whether a word ends at `at` whatever lies around its two characters.
static bool word_must_end(const llmc_tokenizer *tokenizer, llmc_character before,
                          llmc_character after, const char *at) {
    enum { MARK = 0x2581 };
    if (before.kind == LLMC_CLASS_SPACE) return false; // an added token may swallow it
    if (tokenizer->bpe.by_characters) {
        return !llmc_bpe_joins(&tokenizer->bpe, before.code == MARK ? ' ' : at[-1],
                               after.code == MARK ? ' ' : at[0]);
    }
    // A combining mark goes on with Tekken's word.
    if (tokenizer->pattern == LLMC_SPLIT_TEKKEN && llmc_case_of(after)) return false;
    bool ends_run = (before.kind == LLMC_CLASS_LETTER || before.kind == LLMC_CLASS_NUMBER) &&
                    after.kind != before.kind;
    return (ends_run || after.code == ' ') &&
           (tokenizer->normalizer != LLMC_NORMALIZE_NFC ||
            (llmc_is_nfc_stable(before.code) && llmc_is_nfc_stable(after.code)));
}

static bool touches_added_token(const llmc_tokenizer *tokenizer, const char *text, const char *at,
                                const char *end) {
    for (int64_t back = 0; back <= llmc_min(at - text, LLMC_LONGEST_ADDED_BYTES); back++) {
        llmc_added_token token;
        size_t length = llmc_added_match(&tokenizer->all_added, at - back, end, &token);
        if (length > 0 && length >= (size_t)back) return true;
    }
    return false;
}

const char *llmc_find_cut(const llmc_tokenizer *tokenizer, const char *text, const char *from,
                          const char *end) {
    if (tokenizer->never_cut) return end;
    while (from < end && llmc_is_continuation(*from)) from++;
    llmc_character before = {.kind = LLMC_CLASS_SPACE};
    for (const char *at = from; end - at > LLMC_LONGEST_ADDED_BYTES; at += before.bytes) {
        llmc_character after = llmc_character_at(at, end);
        if (word_must_end(tokenizer, before, after, at) &&
            !touches_added_token(tokenizer, text, at, end)) {
            return at;
        }
        before = after;
    }
    return end;
}
