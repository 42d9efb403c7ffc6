// One table describes a command's flags. It gives the parser, the defaults and --help; and for a
// training run, what is stored, recalled on resuming, compared between ranks and reported.
//
//     typedef struct settings { const char *out; int64_t threads; } settings;
//     static const llmc_option OPTIONS[] = {
//         {"-o", "--out", LLMC_TEXT(settings, out, "PATH"), NULL, "where to write"},
//         {NULL, "--threads", LLMC_INTEGER(settings, threads, 1, 64), "4", "how many threads"},
//         {0},
//     };
//     static const llmc_syntax SYNTAX = {
//         .usage = "llmc copy [FLAGS] INPUT...", .summary = "Copies files.",
//         .groups = {{"Flags", OPTIONS, 0}}, .fewest_operands = 1, .most_operands = INT_MAX};
//
//     int llmc_copy_command(int argc, char **argv) {
//         settings s = {0};
//         llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
//         if (arguments.finished) return arguments.exit_status;
//         llmc_error error;
//         return llmc_exit_status(copy(&s, arguments.operands, &error), &error);
//     }
#ifndef LLMC_CLI_OPTIONS_H
#define LLMC_CLI_OPTIONS_H

#include "llmc/base/buffer.h"

// A row leaves out its scope when that is the usual one.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

enum { LLMC_EXIT_FAILURE = 1, LLMC_EXIT_WRONG_CALL = 2 };

enum { LLMC_MAX_OPTIONS = 128, LLMC_MAX_REPEATS = 256 };

typedef struct llmc_texts {
    const char *items[LLMC_MAX_REPEATS];
    int count;
} llmc_texts;

typedef enum llmc_value_kind {
    LLMC_VALUE_TEXT,    // const char *
    LLMC_VALUE_PATH,    // const char *; it is stored as an absolute path
    LLMC_VALUE_PATHS,   // llmc_texts: paths or globs, one for each time that the flag is given
    LLMC_VALUE_INTEGER, // int64_t
    LLMC_VALUE_NUMBER,  // double, finite
    LLMC_VALUE_CHOICE,  // int: the index of the word in the placeholder, "one|two|three"
    LLMC_VALUE_BOOLEAN, // bool, given as 0 or 1
    LLMC_VALUE_SWITCH,  // bool, set by the flag alone, or as --flag=0 or --flag=1
} llmc_value_kind;

typedef struct llmc_value {
    llmc_value_kind kind;
    size_t offset; // of the field in the settings
    const char *placeholder;
    double least, most; // of an integer or a number, inclusive
} llmc_value;

// clang-format off
// Compiles only when the field has the type. NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LLMC_FIELD(type, field, kind) _Generic(((type *)0)->field, kind: offsetof(type, field))
#define LLMC_TEXT(type, field, what) \
    {LLMC_VALUE_TEXT, LLMC_FIELD(type, field, const char *), what, 0, 0}
#define LLMC_PATH(type, field) {LLMC_VALUE_PATH, LLMC_FIELD(type, field, const char *), "PATH", 0, 0}
#define LLMC_PATHS(type, field) {LLMC_VALUE_PATHS, LLMC_FIELD(type, field, llmc_texts), "PATH", 0, 0}
#define LLMC_INTEGER(type, field, least, most) \
    {LLMC_VALUE_INTEGER, LLMC_FIELD(type, field, int64_t), "N", least, most}
#define LLMC_NUMBER(type, field, least, most) \
    {LLMC_VALUE_NUMBER, LLMC_FIELD(type, field, double), "X", least, most}
#define LLMC_CHOICE(type, field, words) \
    {LLMC_VALUE_CHOICE, LLMC_FIELD(type, field, int), words, 0, 0}
#define LLMC_BOOLEAN(type, field) {LLMC_VALUE_BOOLEAN, LLMC_FIELD(type, field, bool), "0|1", 0, 0}
#define LLMC_SWITCH(type, field) {LLMC_VALUE_SWITCH, LLMC_FIELD(type, field, bool), "", 0, 0}
// clang-format on

// What a training run does with a flag. The zero value is the safe one.
typedef enum llmc_scope {
    LLMC_OF_RUN = 0, // stored in checkpoints, and equal on all ranks
    LLMC_OF_FILES,   // stored; ranks may name their own copies, whose contents are compared
    LLMC_OF_START,   // not stored, but equal on all ranks
    LLMC_OF_PROCESS, // neither
} llmc_scope;

typedef struct llmc_option {
    const char *short_name; // optional
    const char *long_name;  // NULL ends a table
    llmc_value value;
    const char *initial; // the default, as a user would type it; NULL leaves the field alone
    const char *help;
    llmc_scope scope;
} llmc_option;

typedef struct llmc_option_group {
    const char *title;
    const llmc_option *options;
    size_t offset; // of the struct that the group's fields belong to, in the command's settings
} llmc_option_group;

enum { LLMC_MAX_OPTION_GROUPS = 12 };

typedef struct llmc_syntax {
    const char *usage, *summary;
    llmc_option_group groups[LLMC_MAX_OPTION_GROUPS];
    int fewest_operands, most_operands;
} llmc_syntax;

// The fields that the command line set, by their offsets in the settings, the latest last.
typedef struct llmc_given {
    size_t offsets[LLMC_MAX_OPTIONS];
    int count;
} llmc_given;

// The field's place among them, from 1; or 0 if it was not given.
int llmc_given_place(const llmc_given *given, size_t offset);
void llmc_mark_given(llmc_given *given, size_t offset);

typedef struct llmc_arguments {
    bool finished; // --help or a complaint was printed: leave with `exit_status`
    int exit_status;
    char **operands; // the words that are not flags, in order; they are moved to argv + 1
    int operand_count;
    llmc_given given;
} llmc_arguments;

// argv[0] is the command's name. Takes "--flag value" and "--flag=value"; the last repeat wins,
// but for LLMC_PATHS; and "--" ends the flags.
llmc_arguments llmc_parse_arguments(const llmc_syntax *syntax, int argc, char **argv,
                                    void *settings);

// ---- Settings as words: a "--flag=value" for each value, with a NUL after each. That is how they
// are stored and compared.

// Adds a path or a glob in a form that means the same from any working directory.
void llmc_write_absolute(llmc_buffer *words, const char *path);
// Adds the flags that are stored (LLMC_OF_RUN and LLMC_OF_FILES), or those that ranks share
// (LLMC_OF_RUN and LLMC_OF_START). A flag that has no value is left out.
typedef enum llmc_word_use { LLMC_TO_STORE, LLMC_TO_SHARE } llmc_word_use;
void llmc_write_words(const llmc_syntax *syntax, const void *settings, llmc_word_use use,
                      llmc_buffer *words);
// Sets the flags in `words` that were not given. The settings then point into `words`.
llmc_status llmc_read_words(const llmc_syntax *syntax, const char *words, size_t size,
                            const llmc_given *given, void *settings, llmc_error *error);
// Visits each flag whose values differ. A flag's values come with spaces between, or as "unset".
typedef void llmc_difference_visitor(void *user, const llmc_option *option, const char *first,
                                     const char *second);
llmc_status llmc_compare_words(const llmc_syntax *syntax, const llmc_buffer *first,
                               const llmc_buffer *second, llmc_difference_visitor *visit,
                               void *user, llmc_error *error);

// A command's last call. Prints a failure's message, and gives 0, 2 for LLMC_ERROR_ARGUMENT or 1.
// Standard output that could not be written is a failure too.
int llmc_exit_status(llmc_status status, const llmc_error *error);

#endif
