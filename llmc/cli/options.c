#include "llmc/cli/options.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/error.h"
#include "llmc/base/file.h"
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
                              void *field, llmc_error *error) {
    if (value->kind == LLMC_VALUE_TEXT || value->kind == LLMC_VALUE_PATH) {
        *(const char **)field = text;
        return LLMC_OK;
    }
    if (value->kind == LLMC_VALUE_PATHS) {
        llmc_texts *list = field;
        LLMC_REQUIRE(list->count < LLMC_MAX_REPEATS, error,
                     "%s is given more than %d times: name a folder or a glob", flag,
                     LLMC_MAX_REPEATS);
        list->items[list->count++] = text;
        return LLMC_OK;
    }
    if (value->kind == LLMC_VALUE_INTEGER || value->kind == LLMC_VALUE_NUMBER) {
        return read_number(value, flag, text, field, error);
    }
    const char *choices = value->kind == LLMC_VALUE_CHOICE ? value->placeholder : "0|1";
    int index = choice_index(choices, text);
    LLMC_REQUIRE(index >= 0, error, "%s takes %s, not \"%s\"", flag, choices, text);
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

// The rows of all of a syntax's tables, each with its field's offset in the command's settings.
typedef struct flag_list {
    struct flag {
        const llmc_option *option;
        size_t offset;
    } at[LLMC_MAX_OPTIONS];
    int count;
} flag_list;

static flag_list list_flags(const llmc_syntax *syntax) {
    flag_list list = {0};
    for (const llmc_option_group *group = syntax->groups; group < groups_end(syntax); group++) {
        for (const llmc_option *option = group->options; option->long_name; option++) {
            assert(list.count < LLMC_MAX_OPTIONS);
            list.at[list.count++] = (struct flag){option, group->offset + option->value.offset};
        }
    }
    return list;
}

int llmc_given_place(const llmc_given *given, size_t offset) {
    for (int i = 0; i < given->count; i++) {
        if (given->offsets[i] == offset) return i + 1;
    }
    return 0;
}

void llmc_mark_given(llmc_given *given, size_t offset) {
    int kept = 0;
    for (int i = 0; i < given->count; i++) {
        if (given->offsets[i] != offset) given->offsets[kept++] = given->offsets[i];
    }
    given->offsets[kept] = offset;
    given->count = kept + 1;
}

static llmc_status set_defaults(const flag_list *flags, char *settings, llmc_error *error) {
    for (const struct flag *flag = flags->at; flag < flags->at + flags->count; flag++) {
        const llmc_option *option = flag->option;
        if (!option->initial) continue;
        LLMC_TRY(read_value(&option->value, option->long_name, option->initial,
                            settings + flag->offset, error));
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

static const struct flag *find_flag(const flag_list *flags, const char *word) {
    for (const struct flag *flag = flags->at; flag < flags->at + flags->count; flag++) {
        if (matching_name(flag->option, word)) return flag;
    }
    return NULL;
}

// Reads the flag at argv[*at], and moves *at to its last word.
static llmc_status read_flag(const flag_list *flags, int argc, char **argv, int *at, char *settings,
                             llmc_given *given, llmc_error *error) {
    const char *word = argv[*at], *attached = strchr(word, '=');
    const struct flag *flag = find_flag(flags, word);
    LLMC_REQUIRE(flag, error, "unknown flag %s", word);
    const llmc_value *value = &flag->option->value;
    const char *name = matching_name(flag->option, word), *text = "1";
    if (attached) {
        text = attached + 1;
    } else if (value->kind != LLMC_VALUE_SWITCH) {
        LLMC_REQUIRE(*at + 1 < argc, error, "%s needs a value: %s", name, value->placeholder);
        text = argv[++*at];
    }
    llmc_mark_given(given, flag->offset);
    return read_value(value, name, text, settings + flag->offset, error);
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

static llmc_status read_arguments(const llmc_syntax *syntax, int argc, char **argv, void *settings,
                                  llmc_arguments *arguments, llmc_error *error) {
    flag_list flags = list_flags(syntax);
    LLMC_TRY(set_defaults(&flags, settings, error));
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
            LLMC_TRY(read_flag(&flags, argc, argv, &at, settings, &arguments->given, error));
        }
    }
    LLMC_REQUIRE(arguments->operand_count >= syntax->fewest_operands, error, "too few arguments");
    return LLMC_OK;
}

llmc_arguments llmc_parse_arguments(const llmc_syntax *syntax, int argc, char **argv,
                                    void *settings) {
    llmc_arguments arguments = {.operands = argv + 1};
    llmc_error error;
    llmc_status status = read_arguments(syntax, argc, argv, settings, &arguments, &error);
    if (status != LLMC_OK) {
        llmc_set_message(&error, "%s\nusage: %s\n--help lists the flags.", error.message,
                         syntax->usage);
        arguments.finished = true;
    }
    if (arguments.finished) arguments.exit_status = llmc_exit_status(status, &error);
    return arguments;
}

// ---- Settings as words

void llmc_write_absolute(llmc_buffer *words, const char *path) {
    char here[LLMC_PATH_BYTES];
    bool exists = access(path, F_OK) == 0;
    bool is_relative = path[0] != '/' && strcmp(path, "-") != 0 && (exists || path[0] != '~');
    if (is_relative && getcwd(here, sizeof here)) {
        bool is_glob = !exists && strpbrk(path, "*?[");
        for (const char *c = here; *c; c++) {
            llmc_buffer_printf(words, is_glob && strchr("*?[\\", *c) ? "\\%c" : "%c", *c);
        }
        if (here[1]) llmc_buffer_append(words, "/", 1);
        if (strncmp(path, "./", 2) == 0) path += 2;
    }
    llmc_buffer_printf(words, "%s", path);
}

// The fewest digits that read back as the same number.
static void write_number(llmc_buffer *words, double number) {
    char text[32];
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, number);
        if (strtod(text, NULL) == number) break;
    }
    llmc_buffer_printf(words, "%s", text);
}

static void write_choice(llmc_buffer *words, const char *choices, int index) {
    for (; index > 0; index--) choices = strchr(choices, '|') + 1;
    llmc_buffer_append(words, choices, strcspn(choices, "|"));
}

// A text is unset while it is NULL, and a number while it is below its range.
static int count_values(const llmc_value *value, const void *field) {
    switch (value->kind) {
    case LLMC_VALUE_TEXT:
    case LLMC_VALUE_PATH: return *(const char *const *)field != NULL;
    case LLMC_VALUE_PATHS: return ((const llmc_texts *)field)->count;
    case LLMC_VALUE_INTEGER: return (double)*(const int64_t *)field >= value->least;
    case LLMC_VALUE_NUMBER: return *(const double *)field >= value->least;
    default: return 1;
    }
}

static void write_value(llmc_buffer *words, const llmc_value *value, const void *field, int index) {
    switch (value->kind) {
    case LLMC_VALUE_TEXT: llmc_buffer_printf(words, "%s", *(const char *const *)field); break;
    case LLMC_VALUE_PATH: llmc_write_absolute(words, *(const char *const *)field); break;
    case LLMC_VALUE_PATHS:
        llmc_write_absolute(words, ((const llmc_texts *)field)->items[index]);
        break;
    case LLMC_VALUE_INTEGER: llmc_buffer_printf(words, "%" PRId64, *(const int64_t *)field); break;
    case LLMC_VALUE_NUMBER: write_number(words, *(const double *)field); break;
    case LLMC_VALUE_CHOICE: write_choice(words, value->placeholder, *(const int *)field); break;
    case LLMC_VALUE_BOOLEAN:
    case LLMC_VALUE_SWITCH: llmc_buffer_printf(words, "%d", *(const bool *)field); break;
    }
}

static bool serves(const llmc_option *option, llmc_word_use use) {
    return option->scope == LLMC_OF_RUN ||
           option->scope == (use == LLMC_TO_STORE ? LLMC_OF_FILES : LLMC_OF_START);
}

void llmc_write_words(const llmc_syntax *syntax, const void *settings, llmc_word_use use,
                      llmc_buffer *words) {
    flag_list flags = list_flags(syntax);
    for (const struct flag *flag = flags.at; flag < flags.at + flags.count; flag++) {
        const llmc_option *option = flag->option;
        const void *field = (const char *)settings + flag->offset;
        if (!serves(option, use)) continue;
        for (int i = 0; i < count_values(&option->value, field); i++) {
            llmc_buffer_printf(words, "%s=", option->long_name);
            write_value(words, &option->value, field, i);
            llmc_buffer_append(words, "", 1);
        }
    }
}

llmc_status llmc_read_words(const llmc_syntax *syntax, const char *words, size_t size,
                            const llmc_given *given, void *settings, llmc_error *error) {
    flag_list flags = list_flags(syntax);
    for (size_t at = 0; at < size; at += strlen(words + at) + 1) {
        const char *word = words + at, *equals = strchr(word, '=');
        const struct flag *flag = equals ? find_flag(&flags, word) : NULL;
        // Above all, a stored word cannot choose the folder that is written or where ranks meet.
        LLMC_REQUIRE(flag && serves(flag->option, LLMC_TO_STORE), error,
                     "%s is no setting of this llmc's: it may be a later release's", word);
        if (llmc_given_place(given, flag->offset) > 0) continue;
        LLMC_TRY(read_value(&flag->option->value, flag->option->long_name, equals + 1,
                            (char *)settings + flag->offset, error));
    }
    return LLMC_OK;
}

static void gather_values(const llmc_buffer *words, const llmc_option *option, llmc_buffer *out) {
    out->size = 0;
    for (size_t at = 0; at < words->size; at += strlen(words->bytes + at) + 1) {
        const char *word = words->bytes + at, *equals = strchr(word, '=');
        if (!equals || !matching_name(option, word)) continue;
        llmc_buffer_printf(out, "%s%s", out->size ? " " : "", equals + 1);
    }
    if (out->size == 0) llmc_buffer_printf(out, "unset");
}

llmc_status llmc_compare_words(const llmc_syntax *syntax, const llmc_buffer *first,
                               const llmc_buffer *second, llmc_difference_visitor *visit,
                               void *user, llmc_error *error) {
    flag_list flags = list_flags(syntax);
    llmc_buffer a = {0}, b = {0};
    for (const struct flag *flag = flags.at; flag < flags.at + flags.count; flag++) {
        gather_values(first, flag->option, &a);
        gather_values(second, flag->option, &b);
        if (a.failed || b.failed) break;
        if (strcmp(a.bytes, b.bytes) != 0) visit(user, flag->option, a.bytes, b.bytes);
    }
    llmc_status status = llmc_buffer_status(a.failed ? &a : &b, error);
    llmc_buffer_free(&a);
    llmc_buffer_free(&b);
    return status;
}

// ---- Leaving

int llmc_exit_status(llmc_status status, const llmc_error *error) {
    bool output_lost = fflush(stdout) != 0 || ferror(stdout);
    if (status != LLMC_OK) {
        llmc_print_escaped(stderr, "llmc: %s\n", error->message);
        return status == LLMC_ERROR_ARGUMENT ? LLMC_EXIT_WRONG_CALL : LLMC_EXIT_FAILURE;
    }
    if (output_lost) fputs("llmc: standard output could not be written\n", stderr);
    return output_lost ? LLMC_EXIT_FAILURE : 0;
}
