// The regular expressions that split text into words before merging, written as scanners.
#ifndef LLMC_TEXT_SPLIT_H
#define LLMC_TEXT_SPLIT_H

typedef enum llmc_split_pattern {
    LLMC_SPLIT_NONE = 0,
    LLMC_SPLIT_GPT2,
    LLMC_SPLIT_LLAMA3,
    LLMC_SPLIT_QWEN,   // Llama 3's, with one digit to a word instead of three
    LLMC_SPLIT_TEKKEN, // Mistral's since Nemo, in which a capital starts a new word
} llmc_split_pattern;

// LLMC_SPLIT_NONE for an expression that has no scanner.
llmc_split_pattern llmc_split_pattern_of(const char *expression);
// The end of the word that starts at `at`, which is before `end`.
const char *llmc_word_end(llmc_split_pattern pattern, const char *at, const char *end);
// The end of the digit at `at`, or else of the text before the next digit.
const char *llmc_digit_piece_end(const char *at, const char *end);

#endif
