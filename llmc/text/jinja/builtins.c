// The filters, tests, methods and globals. The tables at the end list all that llmc knows.
#include <math.h>
#include <stdlib.h>

#include "llmc/text/jinja/internal.h"
#include "llmc/text/unicode.h"

enum { MAX_PARAMETERS = 4 };

// Arguments reach `run` in call->at by their parameters' places, and a missing one is undefined.
// The one parameter "*" stands for any arguments, which arrive as they were given.
struct jinja_builtin {
    const char *name;
    jinja_value (*run)(jinja_machine *m, const jinja_call *call);
    int variant; // tells apart the builtins that share a function
    const char *parameters[MAX_PARAMETERS];
};

static bool is_given(jinja_value argument) { return argument.type > JINJA_NONE; }

static jinja_value need_string(jinja_machine *m, jinja_value argument) {
    if (argument.type != JINJA_STRING) llmc_jinja_refuse(m, "take as a string", argument);
    return argument;
}

static int64_t need_integer(jinja_machine *m, jinja_value argument) {
    if (!jinja_is_integer(argument)) llmc_jinja_refuse(m, "take as an integer", argument);
    return argument.integer;
}

// A limit such as split's, where a negative or missing one means none.
static int64_t limit_of(jinja_machine *m, jinja_value argument) {
    return is_given(argument) && need_integer(m, argument) >= 0 ? argument.integer : INT64_MAX;
}

// ---- Strings

static llmc_character character_at(jinja_value string, size_t at) {
    return llmc_character_at(string.text + at, string.text + string.length);
}

// Python counts the four ASCII separators as white space, which Unicode does not.
static bool is_space(llmc_character c) {
    return c.kind == LLMC_CLASS_SPACE || (c.code >= 0x1c && c.code <= 0x1f);
}

static bool is_stripped(jinja_machine *m, jinja_value string, size_t at, jinja_value characters) {
    llmc_character c = character_at(string, at);
    jinja_spend(m, 1);
    if (!is_given(characters)) return is_space(c);
    jinja_value one = jinja_substring(string, at, at + c.bytes);
    return llmc_jinja_search(m, need_string(m, characters), one, 0) >= 0;
}

enum { LEFT = 1, RIGHT = 2 };

static jinja_value strip(jinja_machine *m, const jinja_call *call) {
    jinja_value string = llmc_jinja_to_string(m, call->self);
    size_t from = 0, to = string.length;
    while ((call->variant & LEFT) && from < to && is_stripped(m, string, from, call->at[0])) {
        from += character_at(string, from).bytes;
    }
    while ((call->variant & RIGHT) && from < to) {
        size_t last = to - 1;
        while (last > from && to - last < 4 && llmc_is_continuation(string.text[last])) last--;
        if (!is_stripped(m, string, last, call->at[0])) break;
        to = last;
    }
    return jinja_substring(string, from, to);
}

// startswith and endswith, of a string or of any in a tuple.
static jinja_value has_affix(jinja_machine *m, const jinja_call *call) {
    bool is_tuple = call->at[0].type == JINJA_TUPLE;
    size_t length = call->self.length, count = is_tuple ? call->at[0].length : 1;
    for (size_t i = 0; i < count; i++) {
        jinja_value affix = need_string(m, is_tuple ? call->at[0].items[i] : call->at[0]);
        jinja_spend_bytes(m, affix.length);
        if (affix.length > length) continue;
        size_t at = call->variant == LEFT ? 0 : length - affix.length;
        if (memcmp(call->self.text + at, affix.text, affix.length) == 0) return jinja_boolean(true);
    }
    return jinja_boolean(false);
}

// The end of the run of spaces, or of other characters, that starts at `at`.
static size_t end_of_run(jinja_value string, size_t at, bool of_spaces) {
    while (at < string.length && is_space(character_at(string, at)) == of_spaces) {
        at += character_at(string, at).bytes;
    }
    return at;
}

static jinja_value split_words(jinja_machine *m, jinja_value string, int64_t splits) {
    jinja_value words = {.type = JINJA_LIST};
    jinja_spend(m, string.length);
    for (size_t from = end_of_run(string, 0, true); from < string.length;) {
        size_t to = words.length < splits ? end_of_run(string, from, false) : string.length;
        llmc_jinja_append(m, &words, jinja_substring(string, from, to));
        from = end_of_run(string, to, true);
    }
    return words;
}

static jinja_value split_at(jinja_machine *m, jinja_value string, jinja_value separator,
                            int64_t splits) {
    if (separator.length == 0) llmc_jinja_fail(m, "an empty separator is not supported");
    jinja_value parts = {.type = JINJA_LIST};
    size_t from = 0;
    while (parts.length < splits) {
        int64_t found = llmc_jinja_search(m, string, separator, from);
        if (found < 0) break;
        llmc_jinja_append(m, &parts, jinja_substring(string, from, (size_t)found));
        from = (size_t)found + separator.length;
    }
    llmc_jinja_append(m, &parts, jinja_substring(string, from, string.length));
    return parts;
}

static jinja_value split(jinja_machine *m, const jinja_call *call) {
    int64_t splits = limit_of(m, call->at[1]);
    if (!is_given(call->at[0])) return split_words(m, call->self, splits);
    return split_at(m, call->self, need_string(m, call->at[0]), splits);
}

static jinja_value join_with(jinja_machine *m, jinja_value list, jinja_value separator) {
    jinja_writer out = {0};
    jinja_spend(m, list.length);
    for (size_t i = 0; i < list.length; i++) {
        if (i > 0) llmc_jinja_write(m, &out, separator);
        llmc_jinja_write(m, &out, list.items[i]);
    }
    return llmc_jinja_written(&out);
}

static jinja_value join_method(jinja_machine *m, const jinja_call *call) {
    return join_with(m, llmc_jinja_items(m, call->at[0]), call->self);
}

static jinja_value replace(jinja_machine *m, const jinja_call *call) {
    jinja_value parts = split_at(m, llmc_jinja_to_string(m, call->self),
                                 need_string(m, call->at[0]), limit_of(m, call->at[2]));
    return join_with(m, parts, call->at[1]);
}

typedef enum letter_case { LOWER, UPPER, CAPITALIZED } letter_case;

static jinja_value in_case(jinja_machine *m, jinja_value value, letter_case wanted) {
    jinja_writer out = {0};
    llmc_jinja_write(m, &out, value);
    jinja_spend(m, out.length);
    for (size_t at = 0; at < out.length;) {
        llmc_character c = llmc_character_at(out.text + at, out.text + out.length);
        if (c.kind == LLMC_CLASS_LETTER) {
            if (c.bytes > 1) llmc_jinja_fail(m, "changing case is supported for ASCII alone");
            bool is_upper = wanted == UPPER || (wanted == CAPITALIZED && at == 0);
            out.text[at] = (char)(is_upper ? c.code & ~0x20u : c.code | 0x20);
        }
        at += c.bytes;
    }
    return llmc_jinja_written(&out);
}

static jinja_value change_case(jinja_machine *m, const jinja_call *call) {
    return in_case(m, call->self, (letter_case)call->variant);
}

// ---- Conversions

enum { PLAIN, SAFE, ESCAPED };

static jinja_value to_string(jinja_machine *m, const jinja_call *call) {
    jinja_value string = llmc_jinja_to_string(m, call->self);
    if (call->variant == ESCAPED) string = llmc_jinja_escape(m, string);
    string.is_markup |= call->variant != PLAIN;
    return string;
}

static bool read_number(jinja_value string, double *number) {
    char text[64] = {0}, *end;
    if (string.length >= sizeof text) return false;
    memcpy(text, string.text, string.length);
    *number = strtod(text, &end);
    return end > text && !strpbrk(text, "xX") && end[strspn(end, " \t\n")] == '\0';
}

static jinja_value to_number(jinja_machine *m, const jinja_call *call) {
    jinja_value value = call->self;
    bool to_float = call->variant == JINJA_FLOAT;
    if (value.type == JINJA_UNDEFINED) llmc_jinja_refuse(m, "make a number of", value);
    if (jinja_is_integer(value) && !to_float) return jinja_integer(value.integer);
    double number = jinja_is_number(value) ? jinja_real(value) : 0;
    bool is_number =
        jinja_is_number(value) || (value.type == JINJA_STRING && read_number(value, &number));
    if (!is_number && call->at[0].type != JINJA_UNDEFINED) return call->at[0];
    if (!is_number) number = 0;
    if (to_float) return jinja_float(number);
    if (!(fabs(number) < 0x1p53)) llmc_jinja_fail(m, "int is supported below 2^53 alone");
    return jinja_integer((int64_t)number);
}

static jinja_value to_json(jinja_machine *m, const jinja_call *call) {
    jinja_value indent = call->at[1], separators = call->at[2];
    jinja_json_style style = {.ensure_ascii = llmc_jinja_is_true(call->at[0]),
                              .sort_keys = llmc_jinja_is_true(call->at[3]),
                              .indent = -1,
                              .comma = jinja_string(is_given(indent) ? "," : ", "),
                              .colon = jinja_string(": ")};
    if (is_given(indent)) style.indent = llmc_max(0, llmc_min(need_integer(m, indent), INT32_MAX));
    if (is_given(separators)) {
        style.comma = need_string(m, llmc_jinja_index(m, separators, jinja_integer(0)));
        style.colon = need_string(m, llmc_jinja_index(m, separators, jinja_integer(1)));
    }
    return llmc_jinja_to_json(m, call->self, &style);
}

static jinja_value or_default(jinja_machine *m, const jinja_call *call) {
    (void)m;
    bool if_false = llmc_jinja_is_true(call->at[1]);
    if (if_false ? llmc_jinja_is_true(call->self) : call->self.type != JINJA_UNDEFINED) {
        return call->self;
    }
    return call->count > 0 ? call->at[0] : jinja_string("");
}

// ---- Lists

static jinja_value to_list(jinja_machine *m, const jinja_call *call) {
    return llmc_jinja_items(m, call->self);
}

static jinja_value length_of(jinja_machine *m, const jinja_call *call) {
    jinja_value value = call->self;
    if (value.type == JINJA_ITERATOR) llmc_jinja_refuse(m, "take the length of", value);
    if (value.type != JINJA_STRING) return jinja_integer(llmc_jinja_items(m, value).length);
    int64_t characters = 0;
    jinja_spend_bytes(m, value.length);
    for (size_t i = 0; i < value.length; i++) characters += !llmc_is_continuation(value.text[i]);
    return jinja_integer(characters);
}

// first and last.
static jinja_value item_at(jinja_machine *m, const jinja_call *call) {
    return llmc_jinja_index(m, llmc_jinja_items(m, call->self), jinja_integer(call->variant));
}

static jinja_value reverse(jinja_machine *m, const jinja_call *call) {
    const jinja_value backward[] = {jinja_none(), jinja_none(), jinja_integer(-1)};
    if (call->self.type == JINJA_STRING) return llmc_jinja_slice(m, call->self, backward);
    jinja_value reversed = llmc_jinja_slice(m, llmc_jinja_items(m, call->self), backward);
    reversed.type = JINJA_ITERATOR;
    return reversed;
}

// What a filter's `attribute` names in an item: an index, or a path such as "function.name".
static jinja_value follow(jinja_machine *m, jinja_value item, jinja_value attribute) {
    if (!is_given(attribute)) return item;
    if (attribute.type != JINJA_STRING) return llmc_jinja_index(m, item, attribute);
    jinja_value path = split_at(m, attribute, jinja_string("."), INT64_MAX);
    for (size_t i = 0; i < path.length; i++) {
        double number;
        bool is_index = read_number(path.items[i], &number) && fabs(number) < INT32_MAX;
        item = llmc_jinja_index(m, item, is_index ? jinja_integer((int64_t)number) : path.items[i]);
    }
    return item;
}

// Each item's attribute, by which it is sorted, compared or joined.
static jinja_value keys_of(jinja_machine *m, jinja_value list, jinja_value attribute,
                           bool keeps_case) {
    jinja_value keys = {.type = JINJA_LIST};
    for (size_t i = 0; i < list.length; i++) {
        jinja_value key = follow(m, list.items[i], attribute);
        if (key.type == JINJA_STRING && !keeps_case) key = in_case(m, key, LOWER);
        llmc_jinja_append(m, &keys, key);
    }
    return keys;
}

static jinja_value join(jinja_machine *m, const jinja_call *call) {
    jinja_value list = llmc_jinja_items(m, call->self);
    return join_with(m, keys_of(m, list, call->at[1], true), call->at[0]);
}

// By insertion: the lists are short, and each comparison costs a step.
jinja_value llmc_jinja_sort(jinja_machine *m, jinja_value items, jinja_value keys, bool reverse) {
    size_t *order = llmc_jinja_allocate(m, items.length, sizeof *order);
    for (size_t i = 0; i < items.length; i++) {
        size_t at = i;
        for (; at > 0; at--) {
            jinja_spend(m, 1);
            int before = llmc_jinja_order(m, keys.items[order[at - 1]], keys.items[i]);
            if (reverse ? before >= 0 : before <= 0) break;
            order[at] = order[at - 1];
        }
        order[at] = i;
    }
    jinja_value sorted = {.type = JINJA_LIST};
    for (size_t i = 0; i < items.length; i++) llmc_jinja_append(m, &sorted, items.items[order[i]]);
    return sorted;
}

static jinja_value sort(jinja_machine *m, const jinja_call *call) {
    jinja_value list = llmc_jinja_items(m, call->self);
    jinja_value keys = keys_of(m, list, call->at[2], llmc_jinja_is_true(call->at[1]));
    return llmc_jinja_sort(m, list, keys, llmc_jinja_is_true(call->at[0]));
}

static jinja_value unique(jinja_machine *m, const jinja_call *call) {
    jinja_value list = llmc_jinja_items(m, call->self);
    jinja_value keys = keys_of(m, list, call->at[1], llmc_jinja_is_true(call->at[0]));
    jinja_value seen = {.type = JINJA_DICT}, kept = {.type = JINJA_ITERATOR};
    for (size_t i = 0; i < list.length; i++) {
        llmc_jinja_set(m, &seen, keys.items[i], jinja_none());
        if (seen.length > kept.length) llmc_jinja_append(m, &kept, list.items[i]);
    }
    return kept;
}

// Runs on `item` the filter or test that argument `at` names, with the arguments after that one.
static jinja_value call_by_name(jinja_machine *m, jinja_builtin_kind kind, const jinja_call *outer,
                                int at, jinja_value item) {
    jinja_value name = need_string(m, outer->at[at]);
    const jinja_builtin *builtin = llmc_jinja_builtin(kind, name);
    if (!builtin) {
        llmc_jinja_fail(m, "the %s \"%.*s\" is not supported",
                        kind == JINJA_FILTER ? "filter" : "test", JINJA_TEXT(name));
    }
    jinja_call call = {.self = item, .named = outer->named};
    for (int i = at + 1; i < outer->count; i++) call.at[call.count++] = outer->at[i];
    jinja_spend(m, 16); // for finding it
    return llmc_jinja_call(m, builtin, &call);
}

// map and select take anything false as no items.
static jinja_value items_if_any(jinja_machine *m, jinja_value value) {
    return llmc_jinja_items(m, llmc_jinja_is_true(value) ? value : (jinja_value){0});
}

static jinja_value map(jinja_machine *m, const jinja_call *call) {
    jinja_value list = items_if_any(m, call->self), mapped = {.type = JINJA_ITERATOR};
    const jinja_value *attribute = llmc_jinja_find(m, call->named, jinja_string("attribute"));
    const jinja_value *fallback = llmc_jinja_find(m, call->named, jinja_string("default"));
    for (size_t i = 0; i < list.length; i++) {
        jinja_value item = list.items[i];
        if (call->count == 0 && attribute) {
            item = follow(m, item, *attribute);
            if (item.type == JINJA_UNDEFINED && fallback && is_given(*fallback)) item = *fallback;
        } else {
            item = call_by_name(m, JINJA_FILTER, call, 0, item);
        }
        llmc_jinja_append(m, &mapped, item);
    }
    return mapped;
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static jinja_value select_items(jinja_machine *m, const jinja_call *call) {
    jinja_value list = items_if_any(m, call->self), kept = {.type = JINJA_ITERATOR};
    bool by_attribute = call->variant & BY_ATTRIBUTE, rejects = call->variant & REJECTS;
    int test = by_attribute ? 1 : 0; // its place among the arguments
    jinja_spend(m, list.length);
    for (size_t i = 0; i < list.length; i++) {
        jinja_value tested = by_attribute ? follow(m, list.items[i], call->at[0]) : list.items[i];
        if (call->count > test) tested = call_by_name(m, JINJA_TEST, call, test, tested);
        if (llmc_jinja_is_true(tested) != rejects) llmc_jinja_append(m, &kept, list.items[i]);
    }
    return kept;
}

// ---- Dicts

static jinja_value pairs_of(jinja_machine *m, jinja_value dict, jinja_type type) {
    if (dict.type != JINJA_DICT) llmc_jinja_refuse(m, "take the items of", dict);
    jinja_value pairs = {.type = type};
    for (size_t i = 0; i < dict.length; i++) {
        jinja_value pair = {.type = JINJA_TUPLE, .length = 2, .items = &dict.items[2 * i]};
        llmc_jinja_append(m, &pairs, pair);
    }
    return pairs;
}

// The variant is the result's type.
static jinja_value dict_items(jinja_machine *m, const jinja_call *call) {
    if (call->self.type == JINJA_UNDEFINED) return (jinja_value){.type = JINJA_ITERATOR};
    return pairs_of(m, call->self, (jinja_type)call->variant);
}

static jinja_value dict_values(jinja_machine *m, const jinja_call *call) {
    return keys_of(m, pairs_of(m, call->self, JINJA_LIST), jinja_integer(1), true);
}

static jinja_value dict_get(jinja_machine *m, const jinja_call *call) {
    const jinja_value *found = llmc_jinja_find(m, call->self, call->at[0]);
    if (found) return *found;
    return call->count > 1 ? call->at[1] : jinja_none();
}

static jinja_value dict_sort(jinja_machine *m, const jinja_call *call) {
    jinja_value pairs = pairs_of(m, call->self, JINJA_LIST);
    jinja_value keys = keys_of(m, pairs, jinja_integer(0), llmc_jinja_is_true(call->at[0]));
    return llmc_jinja_sort(m, pairs, keys, false);
}

// ---- Tests

#define TYPE(name) (1 << JINJA_##name)
#define SEQUENCES (TYPE(UNDEFINED) | TYPE(STRING) | TYPE(LIST) | TYPE(TUPLE) | TYPE(DICT))

// The variant is a set of types.
static jinja_value has_type(jinja_machine *m, const jinja_call *call) {
    (void)m;
    return jinja_boolean(call->variant & (1 << call->self.type));
}

static jinja_value is_boolean(jinja_machine *m, const jinja_call *call) {
    (void)m;
    return jinja_boolean(call->self.type == JINJA_BOOLEAN && call->self.integer == call->variant);
}

static jinja_value is_same(jinja_machine *m, const jinja_call *call) {
    jinja_value a = call->self, b = call->at[0];
    if (a.type == b.type && a.type > JINJA_BOOLEAN) llmc_jinja_refuse(m, "use sameas on", a);
    return jinja_boolean(a.type == b.type && a.type != JINJA_UNDEFINED && a.integer == b.integer);
}

static jinja_value compare(jinja_machine *m, const jinja_call *call) {
    return llmc_jinja_binary(m, (jinja_operator)call->variant, call->self, call->at[0]);
}

// The variant is the remainder; the divisor is 2 unless it is given.
static jinja_value has_remainder(jinja_machine *m, const jinja_call *call) {
    jinja_value divisor = call->count > 0 ? call->at[0] : jinja_integer(2);
    jinja_value remainder = llmc_jinja_binary(m, JINJA_MODULO, call->self, divisor);
    return jinja_boolean(remainder.integer == call->variant);
}

// ---- Globals

// dict and namespace: a copy of a dict, if one is given, and the named arguments.
static jinja_value make_dict(jinja_machine *m, const jinja_call *call) {
    jinja_value *dict = llmc_jinja_allocate(m, 1, sizeof *dict);
    *dict = (jinja_value){.type = JINJA_DICT};
    for (int part = 0; part <= call->count; part++) {
        jinja_value from = part < call->count ? call->at[part] : call->named;
        if (from.type != JINJA_DICT) llmc_jinja_refuse(m, "make a dict of", from);
        for (size_t i = 0; i < from.length; i++) {
            llmc_jinja_set(m, dict, from.items[2 * i], from.items[2 * i + 1]);
        }
    }
    if (call->variant == JINJA_DICT) return *dict;
    return (jinja_value){.type = JINJA_NAMESPACE, .items = dict};
}

static jinja_value range(jinja_machine *m, const jinja_call *call) {
    int64_t at = call->count > 1 ? need_integer(m, call->at[0]) : 0;
    int64_t stop = need_integer(m, call->at[call->count > 1 ? 1 : 0]);
    int64_t step = call->count > 2 ? need_integer(m, call->at[2]) : 1;
    if (step == 0) llmc_jinja_fail(m, "a range's step is zero");
    jinja_value list = {.type = JINJA_LIST};
    while (step > 0 ? at < stop : at > stop) {
        llmc_jinja_append(m, &list, jinja_integer(at));
        if (__builtin_add_overflow(at, step, &at)) break;
    }
    return list;
}

static jinja_value raise_exception(jinja_machine *m, const jinja_call *call) {
    jinja_value message = llmc_jinja_to_string(m, call->at[0]);
    llmc_jinja_fail(m, "it says: %.*s", JINJA_TEXT(message));
}

// A template gets the date, and midnight as its time, so that it gives the same text all day.
static jinja_value strftime_now(jinja_machine *m, const jinja_call *call) {
    enum { MAX_BYTES = 256 };
    jinja_value format = need_string(m, call->at[0]);
    char terminated[MAX_BYTES / 4] = {0}, *text = llmc_jinja_allocate(m, MAX_BYTES, 1);
    size_t length = 0;
    jinja_spend(m, MAX_BYTES);
    if (format.length < sizeof terminated) {
        memcpy(terminated, format.text, format.length);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" // strftime has no arguments to mismatch
        length = strftime(text, MAX_BYTES, terminated, m->now);
#pragma GCC diagnostic pop
    }
    if (length == 0) llmc_jinja_fail(m, "strftime_now's format is empty or too long");
    return jinja_bytes(text, length);
}

// ---- The tables

static const jinja_builtin FILTERS[] = {
    {"capitalize", change_case, CAPITALIZED, {0}},
    {"count", length_of, 0, {0}},
    {"d", or_default, 0, {"default_value", "boolean"}},
    {"default", or_default, 0, {"default_value", "boolean"}},
    {"dictsort", dict_sort, 0, {"case_sensitive"}},
    {"e", to_string, ESCAPED, {0}},
    {"escape", to_string, ESCAPED, {0}},
    {"first", item_at, 0, {0}},
    {"float", to_number, JINJA_FLOAT, {"default"}},
    {"int", to_number, JINJA_INTEGER, {"default"}},
    {"items", dict_items, JINJA_ITERATOR, {0}},
    {"join", join, 0, {"d", "attribute"}},
    {"last", item_at, -1, {0}},
    {"length", length_of, 0, {0}},
    {"list", to_list, 0, {0}},
    {"lower", change_case, LOWER, {0}},
    {"map", map, 0, {"*"}},
    {"reject", select_items, REJECTS, {"*"}},
    {"rejectattr", select_items, REJECTS | BY_ATTRIBUTE, {"*"}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"reverse", reverse, 0, {0}},
    {"safe", to_string, SAFE, {0}},
    {"select", select_items, 0, {"*"}},
    {"selectattr", select_items, BY_ATTRIBUTE, {"*"}},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"string", to_string, PLAIN, {0}},
    {"tojson", to_json, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", strip, LEFT | RIGHT, {"chars"}},
    {"unique", unique, 0, {"case_sensitive", "attribute"}},
    {"upper", change_case, UPPER, {0}},
    {0},
};

static const jinja_builtin TESTS[] = {
    {"defined", has_type, ~TYPE(UNDEFINED), {0}},
    {"undefined", has_type, TYPE(UNDEFINED), {0}},
    {"none", has_type, TYPE(NONE), {0}},
    {"boolean", has_type, TYPE(BOOLEAN), {0}},
    {"integer", has_type, TYPE(INTEGER), {0}},
    {"float", has_type, TYPE(FLOAT), {0}},
    {"number", has_type, TYPE(BOOLEAN) | TYPE(INTEGER) | TYPE(FLOAT), {0}},
    {"string", has_type, TYPE(STRING), {0}},
    {"mapping", has_type, TYPE(DICT), {0}},
    {"sequence", has_type, SEQUENCES, {0}},
    {"iterable", has_type, SEQUENCES | TYPE(ITERATOR), {0}},
    {"true", is_boolean, true, {0}},
    {"false", is_boolean, false, {0}},
    {"sameas", is_same, 0, {"other"}},
    {"equalto", compare, JINJA_EQUAL, {"other"}},
    {"eq", compare, JINJA_EQUAL, {"other"}},
    {"==", compare, JINJA_EQUAL, {"other"}},
    {"ne", compare, JINJA_NOT_EQUAL, {"other"}},
    {"!=", compare, JINJA_NOT_EQUAL, {"other"}},
    {"lt", compare, JINJA_LESS, {"other"}},
    {"le", compare, JINJA_LESS_OR_EQUAL, {"other"}},
    {"gt", compare, JINJA_GREATER, {"other"}},
    {"ge", compare, JINJA_GREATER_OR_EQUAL, {"other"}},
    {"in", compare, JINJA_IN, {"seq"}},
    {"even", has_remainder, 0, {0}},
    {"odd", has_remainder, 1, {0}},
    {"divisibleby", has_remainder, 0, {"num"}},
    {0},
};

static const jinja_builtin GLOBALS[] = {
    {"dict", make_dict, JINJA_DICT, {"*"}},
    {"namespace", make_dict, JINJA_NAMESPACE, {"*"}},
    {"raise_exception", raise_exception, 0, {"message"}},
    {"range", range, 0, {"start", "stop", "step"}},
    {"strftime_now", strftime_now, 0, {"format"}},
    {0},
};

static const jinja_builtin STRING_METHODS[] = {
    {"capitalize", change_case, CAPITALIZED, {0}},
    {"endswith", has_affix, RIGHT, {"suffix"}},
    {"join", join_method, 0, {"iterable"}},
    {"lower", change_case, LOWER, {0}},
    {"lstrip", strip, LEFT, {"chars"}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"rstrip", strip, RIGHT, {"chars"}},
    {"split", split, 0, {"sep", "maxsplit"}},
    {"startswith", has_affix, LEFT, {"prefix"}},
    {"strip", strip, LEFT | RIGHT, {"chars"}},
    {"upper", change_case, UPPER, {0}},
    {0},
};

static const jinja_builtin DICT_METHODS[] = {
    {"get", dict_get, 0, {"key", "default"}},
    {"items", dict_items, JINJA_LIST, {0}},
    {"keys", to_list, 0, {0}},
    {"values", dict_values, 0, {0}},
    {0},
};

const jinja_builtin *llmc_jinja_builtin(jinja_builtin_kind kind, jinja_value name) {
    static const jinja_builtin *const TABLES[] = {
        [JINJA_FILTER] = FILTERS,           [JINJA_TEST] = TESTS,
        [JINJA_GLOBAL] = GLOBALS,           [JINJA_STRING_METHOD] = STRING_METHODS,
        [JINJA_DICT_METHOD] = DICT_METHODS,
    };
    for (const jinja_builtin *e = TABLES[kind]; e->name && name.length > 0; e++) {
        if (*e->name == *name.text && jinja_same_text(name, jinja_string(e->name))) return e;
    }
    return NULL;
}

// Moves the named arguments to their parameters' places.
static void place_arguments(jinja_machine *m, const jinja_builtin *builtin, jinja_call *call) {
    int places = 0, by_position = call->count;
    size_t placed = 0;
    for (; places < MAX_PARAMETERS && builtin->parameters[places]; places++) {
        if (places < by_position || call->named.length == 0) continue;
        jinja_value name = jinja_string(builtin->parameters[places]);
        const jinja_value *value = llmc_jinja_find(m, call->named, name);
        if (!value) continue;
        call->at[places] = *value;
        call->count = places + 1;
        placed++;
    }
    if (by_position > places || placed < call->named.length) {
        llmc_jinja_fail(m, "%s is not supported with these arguments", builtin->name);
    }
}

jinja_value llmc_jinja_call(jinja_machine *m, const jinja_builtin *builtin, jinja_call *call) {
    for (int i = call->count; i < MAX_PARAMETERS; i++) call->at[i] = (jinja_value){0};
    bool takes_any = builtin->parameters[0] && *builtin->parameters[0] == '*';
    if (!takes_any) place_arguments(m, builtin, call);
    call->variant = builtin->variant;
    return builtin->run(m, call);
}
