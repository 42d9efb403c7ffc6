#include "llmc/cli/options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/cli/output.h"

enum { HELP_COLUMN = 36 };

// ---- Values

static int choice_index(const char *words, const char *text) {
    for (int index = 0;; index++) {
        size_t length = strcspn(words, "|");
        if (length == strlen(text) && strncmp(words, text, length) == 0) return index;
        if (!words[length]) return -1;
        words += length + 1;
    }
}

static llmc_status read_number(const llmc_value *value, const char *flag, const char *text,
                               void *field, llmc_error *error) {
    bool whole = value->kind == LLMC_VALUE_INTEGER;
    char *end;
    errno = 0;
    int64_t integer = whole ? strtoll(text, &end, 10) : 0;
    double number = whole ? (double)integer : strtod(text, &end);
    LLMC_REQUIRE(end != text && !*end && !isspace((unsigned char)*text) && isfinite(number), error,
                 "%s takes %s, not \"%s\"", flag, whole ? "a whole number" : "a number", text);
    LLMC_REQUIRE(number >= value->least, error, "%s is %s, and must be at least %.16g", flag, text,
                 value->least);
    LLMC_REQUIRE(number <= value->most, error, "%s is %s, and must be at most %.16g", flag, text,
                 value->most);
    LLMC_REQUIRE(errno == 0, error, "%s is %s, which is out of range", flag, text);
    if (whole) {
        *(int64_t *)field = integer;
    } else {
        *(double *)field = number;
    }
    return LLMC_OK;
}

static llmc_status read_value(const llmc_value *value, const char *flag, const char *text,
                              char *settings, llmc_error *error) {
    void *field = settings + value->offset;
    if (value->kind == LLMC_VALUE_TEXT) {
        *(const char **)field = text;
        return LLMC_OK;
    }
    if (value->kind == LLMC_VALUE_INTEGER || value->kind == LLMC_VALUE_NUMBER) {
        return read_number(value, flag, text, field, error);
    }
    int index = choice_index(value->placeholder, text);
    LLMC_REQUIRE(index >= 0, error, "%s takes %s, not \"%s\"", flag, value->placeholder, text);
    if (value->kind == LLMC_VALUE_CHOICE) {
        *(int *)field = index;
    } else {
        *(bool *)field = index == 1;
    }
    return LLMC_OK;
}

// ---- Flags

static const llmc_option_group *groups_end(const llmc_syntax *syntax) {
    int count = 0;
    while (count < LLMC_MAX_OPTION_GROUPS && syntax->groups[count].options) count++;
    return syntax->groups + count;
}

static llmc_status set_defaults(const llmc_syntax *syntax, char *settings, llmc_error *error) {
    for (const llmc_option_group *group = syntax->groups; group < groups_end(syntax); group++) {
        for (const llmc_option *option = group->options; option->long_name; option++) {
            if (!option->initial) continue;
            LLMC_TRY(read_value(&option->value, option->long_name, option->initial,
                                settings + group->offset, error));
        }
    }
    return LLMC_OK;
}

// The name under which `option` appears at the start of `word`, or NULL.
static const char *matching_name(const llmc_option *option, const char *word) {
    if (option->short_name && strcmp(word, option->short_name) == 0) return option->short_name;
    size_t length = strcspn(word, "=");
    bool same = length == strlen(option->long_name) && !strncmp(word, option->long_name, length);
    return same ? option->long_name : NULL;
}

// Reads the flag at argv[*at], and moves *at to its last word.
static llmc_status read_flag(const llmc_syntax *syntax, int argc, char **argv, int *at,
                             char *settings, llmc_error *error) {
    const char *word = argv[*at];
    for (const llmc_option_group *group = syntax->groups; group < groups_end(syntax); group++) {
        for (const llmc_option *option = group->options; option->long_name; option++) {
            const char *flag = matching_name(option, word);
            if (!flag) continue;
            const char *attached = strchr(word, '=');
            if (option->value.kind == LLMC_VALUE_SWITCH) {
                LLMC_REQUIRE(!attached, error, "%s takes no value", flag);
                *(bool *)(settings + group->offset + option->value.offset) = true;
                return LLMC_OK;
            }
            LLMC_REQUIRE(attached || *at + 1 < argc, error, "%s needs a value: %s", flag,
                         option->value.placeholder);
            const char *text = attached ? attached + 1 : argv[++*at];
            return read_value(&option->value, flag, text, settings + group->offset, error);
        }
    }
    return LLMC_FAIL(error, LLMC_ERROR_ARGUMENT, "unknown flag %s", word);
}

static void print_option(const llmc_option *option) {
    const char *short_name = option->short_name ? option->short_name : "";
    int width = printf("  %s%-*s%s %s", short_name, 5 - (int)strlen(short_name),
                       *short_name ? "," : "", option->long_name, option->value.placeholder);
    if (width >= HELP_COLUMN) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s", HELP_COLUMN - width, "", option->help);
    if (option->initial) printf(" (default %s)", option->initial);
    putchar('\n');
}

static void print_help(const llmc_syntax *syntax) {
    printf("usage: %s\n\n%s\n", syntax->usage, syntax->summary);
    for (const llmc_option_group *group = syntax->groups; group < groups_end(syntax); group++) {
        printf("\n%s:\n", group->title);
        for (const llmc_option *option = group->options; option->long_name; option++) {
            print_option(option);
        }
    }
}

static llmc_status read_words(const llmc_syntax *syntax, int argc, char **argv, void *settings,
                              llmc_arguments *arguments, llmc_error *error) {
    LLMC_TRY(set_defaults(syntax, settings, error));
    bool flags_ended = false;
    for (int at = 1; at < argc; at++) {
        char *word = argv[at];
        if (flags_ended || word[0] != '-' || !word[1]) {
            LLMC_REQUIRE(arguments->operand_count < syntax->most_operands, error,
                         "unexpected argument \"%s\" (quote a value that holds a space or a *)",
                         word);
            arguments->operands[arguments->operand_count++] = word;
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
        } else if (strcmp(word, "--help") == 0) {
            print_help(syntax);
            arguments->finished = true;
            return LLMC_OK;
        } else {
            LLMC_TRY(read_flag(syntax, argc, argv, &at, settings, error));
        }
    }
    LLMC_REQUIRE(arguments->operand_count >= syntax->fewest_operands, error, "too few arguments");
    return LLMC_OK;
}

llmc_arguments llmc_parse_arguments(const llmc_syntax *syntax, int argc, char **argv,
                                    void *settings) {
    llmc_arguments arguments = {.operands = argv + 1};
    llmc_error error;
    llmc_status status = read_words(syntax, argc, argv, settings, &arguments, &error);
    if (status != LLMC_OK) {
        llmc_set_message(&error, "%s\nusage: %s\n--help lists the flags.", error.message,
                         syntax->usage);
        arguments.finished = true;
    }
    if (arguments.finished) arguments.exit_status = llmc_exit_status(status, &error);
    return arguments;
}

int llmc_exit_status(llmc_status status, const llmc_error *error) {
    bool output_lost = fflush(stdout) != 0 || ferror(stdout);
    if (status != LLMC_OK) {
        llmc_print_escaped(stderr, "llmc: %s\n", error->message);
        return status == LLMC_ERROR_ARGUMENT ? LLMC_EXIT_WRONG_CALL : LLMC_EXIT_FAILURE;
    }
    if (output_lost) fputs("llmc: standard output could not be written\n", stderr);
    return output_lost ? LLMC_EXIT_FAILURE : 0;
}
