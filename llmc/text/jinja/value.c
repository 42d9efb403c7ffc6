// Python's operations on values: truth, comparison, arithmetic, attributes, indexing and slicing.
#include "llmc/text/jinja/internal.h"
#include "llmc/text/unicode.h"

static const char *const TYPE_NAMES[] = {
    [JINJA_UNDEFINED] = "nothing",     [JINJA_NONE] = "none",
    [JINJA_BOOLEAN] = "a boolean",     [JINJA_INTEGER] = "an integer",
    [JINJA_FLOAT] = "a float",         [JINJA_STRING] = "a string",
    [JINJA_LIST] = "a list",           [JINJA_TUPLE] = "a tuple",
    [JINJA_ITERATOR] = "an iterator",  [JINJA_DICT] = "a dict",
    [JINJA_NAMESPACE] = "a namespace", [JINJA_LOOP] = "a loop",
    [JINJA_MACRO] = "a macro",         [JINJA_FUNCTION] = "a function",
};

void llmc_jinja_refuse(jinja_machine *m, const char *action, jinja_value value) {
    if (value.type == JINJA_UNDEFINED && value.length > 0) {
        llmc_jinja_fail(m, "cannot %s \"%.*s\", which is undefined", action, JINJA_TEXT(value));
    }
    llmc_jinja_fail(m, "cannot %s %s", action, TYPE_NAMES[value.type]);
}

static _Noreturn void refuse_pair(jinja_machine *m, jinja_value a, jinja_value b) {
    if (a.type == JINJA_UNDEFINED) llmc_jinja_refuse(m, "use", a);
    if (b.type == JINJA_UNDEFINED) llmc_jinja_refuse(m, "use", b);
    llmc_jinja_fail(m, "an operator is not supported between %s and %s", TYPE_NAMES[a.type],
                    TYPE_NAMES[b.type]);
}

// ---- Lists and dicts

static bool are_equal(jinja_machine *m, jinja_value a, jinja_value b);

// Makes room for one more entry of `width` values. The capacity is 4, 8, 16... and is not stored.
static jinja_value *add_entry(jinja_machine *m, jinja_value *container, size_t width) {
    size_t length = container->length;
    if (length == 0 || (length >= 4 && (length & (length - 1)) == 0)) {
        jinja_value *grown = llmc_jinja_allocate(m, length ? 2 * length : 4, width * sizeof *grown);
        if (length > 0) memcpy(grown, container->items, length * width * sizeof *grown);
        container->items = grown;
    }
    jinja_spend(m, 1);
    return container->items + width * container->length++;
}

void llmc_jinja_append(jinja_machine *m, jinja_value *list, jinja_value item) {
    *add_entry(m, list, 1) = item;
}

jinja_value *llmc_jinja_find(jinja_machine *m, jinja_value dict, jinja_value key) {
    jinja_spend(m, dict.length);
    for (size_t i = 0; i < dict.length; i++) {
        jinja_value *pair = &dict.items[2 * i];
        if (pair->length == key.length && are_equal(m, *pair, key)) return pair + 1;
    }
    return NULL;
}

void llmc_jinja_set(jinja_machine *m, jinja_value *dict, jinja_value key, jinja_value value) {
    jinja_value *slot = llmc_jinja_find(m, *dict, key);
    if (!slot) {
        slot = add_entry(m, dict, 2);
        *slot++ = key;
    }
    *slot = value;
}

jinja_value llmc_jinja_from_json(jinja_machine *m, const llmc_json *json, jinja_source source) {
    if (json->type == LLMC_JSON_NULL) return jinja_none();
    if (json->type == LLMC_JSON_BOOL) return jinja_boolean(json->boolean);
    if (json->type == LLMC_JSON_NUMBER) {
        if (json->is_huge_integer) llmc_jinja_fail(m, "integers over 64 bits are not supported");
        return json->is_integer ? jinja_integer(json->integer) : jinja_float(json->real);
    }
    if (json->type == LLMC_JSON_STRING) {
        jinja_value string = jinja_bytes(json->string, json->length);
        string.source = source;
        return string;
    }
    jinja_value container = {.type = json->type == LLMC_JSON_ARRAY ? JINJA_LIST : JINJA_DICT};
    for (const llmc_json *e = llmc_json_first(json); e; e = llmc_json_next(e)) {
        jinja_value value = llmc_jinja_from_json(m, e, source);
        if (container.type == JINJA_LIST) {
            llmc_jinja_append(m, &container, value);
        } else {
            jinja_value key = jinja_bytes(e->key, e->key_length);
            key.source = source;
            llmc_jinja_set(m, &container, key, value);
        }
    }
    return container;
}

jinja_value llmc_jinja_items(jinja_machine *m, jinja_value value) {
    jinja_value list = {.type = JINJA_LIST};
    if (jinja_is_list(value) || value.type == JINJA_ITERATOR) {
        list.items = value.items;
        list.length = value.length;
    } else if (value.type == JINJA_DICT) {
        for (size_t i = 0; i < value.length; i++) llmc_jinja_append(m, &list, value.items[2 * i]);
    } else if (value.type == JINJA_STRING) {
        for (size_t from = 0, to = 1; to <= value.length; to++) {
            if (to < value.length && llmc_is_continuation(value.text[to])) continue;
            llmc_jinja_append(m, &list, jinja_substring(value, from, to));
            from = to;
        }
        jinja_spend_bytes(m, value.length);
    } else if (value.type != JINJA_UNDEFINED) {
        llmc_jinja_refuse(m, "loop over", value);
    }
    return list;
}

// ---- Comparing

bool llmc_jinja_is_true(jinja_value value) {
    if (value.type <= JINJA_NONE) return false;
    if (jinja_is_number(value)) return jinja_real(value) != 0;
    bool has_length =
        value.type == JINJA_STRING || value.type == JINJA_DICT || jinja_is_list(value);
    return !has_length || value.length > 0;
}

static bool equal_containers(jinja_machine *m, jinja_value a, jinja_value b) {
    bool equal = a.length == b.length;
    jinja_enter(m);
    for (size_t i = 0; i < a.length && equal; i++) {
        jinja_spend(m, 1);
        if (a.type == JINJA_DICT) {
            const jinja_value *other = llmc_jinja_find(m, b, a.items[2 * i]);
            equal = other && are_equal(m, a.items[2 * i + 1], *other);
        } else {
            equal = are_equal(m, a.items[i], b.items[i]);
        }
    }
    jinja_leave(m);
    return equal;
}

static bool are_equal(jinja_machine *m, jinja_value a, jinja_value b) {
    if (a.type == JINJA_STRING && b.type == JINJA_STRING) {
        if (a.length == b.length) jinja_spend_bytes(m, a.length);
        return jinja_same_text(a, b);
    }
    if (jinja_is_integer(a) && jinja_is_integer(b)) return a.integer == b.integer;
    if (jinja_is_number(a) && jinja_is_number(b)) return jinja_real(a) == jinja_real(b);
    if (a.type != b.type) return false;
    if (jinja_is_list(a) || a.type == JINJA_DICT) return equal_containers(m, a, b);
    return a.type <= JINJA_NONE || a.items == b.items;
}

int llmc_jinja_order(jinja_machine *m, jinja_value a, jinja_value b) {
    if (jinja_is_integer(a) && jinja_is_integer(b)) {
        return (a.integer > b.integer) - (a.integer < b.integer);
    }
    if (jinja_is_number(a) && jinja_is_number(b)) {
        return (jinja_real(a) > jinja_real(b)) - (jinja_real(a) < jinja_real(b));
    }
    if (a.type != JINJA_STRING || b.type != JINJA_STRING) refuse_pair(m, a, b);
    size_t shared = (size_t)llmc_min(a.length, b.length);
    jinja_spend_bytes(m, shared);
    int order = memcmp(a.text, b.text, shared); // UTF-8 sorts as its code points do
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

int64_t llmc_jinja_search(jinja_machine *m, jinja_value string, jinja_value part, size_t from) {
    if (part.type != JINJA_STRING) llmc_jinja_refuse(m, "search a string for", part);
    if (part.length == 0) return (int64_t)from;
    while (from + part.length <= string.length) {
        size_t places = string.length - part.length - from + 1;
        const char *found = memchr(string.text + from, *part.text, places);
        size_t skipped = found ? (size_t)(found - string.text) - from : places;
        jinja_spend_bytes(m, skipped + part.length);
        if (!found) break;
        if (memcmp(found, part.text, part.length) == 0) return found - string.text;
        from += skipped + 1;
    }
    return -1;
}

static bool contains(jinja_machine *m, jinja_value container, jinja_value item) {
    if (container.type == JINJA_STRING) return llmc_jinja_search(m, container, item, 0) >= 0;
    if (container.type == JINJA_DICT) return llmc_jinja_find(m, container, item) != NULL;
    jinja_value list = llmc_jinja_items(m, container);
    jinja_spend(m, list.length);
    for (size_t i = 0; i < list.length; i++) {
        if (are_equal(m, list.items[i], item)) return true;
    }
    return false;
}

// ---- Arithmetic

static jinja_value concatenate(jinja_machine *m, jinja_value a, jinja_value b) {
    jinja_writer out = {0};
    llmc_jinja_reserve(m, &out, (size_t)a.length + b.length);
    llmc_jinja_write(m, &out, a);
    llmc_jinja_write(m, &out, b);
    return llmc_jinja_written(&out);
}

static void extend(jinja_machine *m, jinja_value *list, jinja_value more) {
    for (size_t i = 0; i < more.length; i++) llmc_jinja_append(m, list, more.items[i]);
}

static jinja_value add_sequences(jinja_machine *m, jinja_value a, jinja_value b) {
    if (a.type != b.type || (a.type != JINJA_STRING && !jinja_is_list(a))) refuse_pair(m, a, b);
    if (jinja_is_list(a)) {
        jinja_value sum = {.type = a.type};
        extend(m, &sum, a);
        extend(m, &sum, b);
        return sum;
    }
    if (!a.is_markup && !b.is_markup) return concatenate(m, a, b);
    // Markup escapes the plain string that is added to it, even where nothing else is escaped.
    jinja_value sum = concatenate(m, llmc_jinja_escape(m, a), llmc_jinja_escape(m, b));
    sum.is_markup = true;
    return sum;
}

static jinja_value repeat(jinja_machine *m, jinja_value string, int64_t times) {
    jinja_writer out = {0};
    for (int64_t i = 0; i < times; i++) llmc_jinja_write(m, &out, string);
    return llmc_jinja_written(&out);
}

static jinja_value integer_arithmetic(jinja_machine *m, jinja_operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows;
    switch (op) {
    case JINJA_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case JINJA_SUBTRACT: overflows = __builtin_sub_overflow(a, b, &result); break;
    case JINJA_MULTIPLY: overflows = __builtin_mul_overflow(a, b, &result); break;
    default:
        if (b == 0) llmc_jinja_fail(m, "it divides by zero");
        overflows = a == INT64_MIN && b == -1;
        if (overflows) break;
        // Python rounds the quotient down, and C toward zero.
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = op == JINJA_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflows) llmc_jinja_fail(m, "integers over 64 bits are not supported");
    return jinja_integer(result);
}

static jinja_value arithmetic(jinja_machine *m, jinja_operator op, jinja_value a, jinja_value b) {
    if (op == JINJA_MULTIPLY && a.type == JINJA_STRING && jinja_is_integer(b)) {
        return repeat(m, a, b.integer);
    }
    if (!jinja_is_number(a) || !jinja_is_number(b)) {
        if (op != JINJA_ADD) refuse_pair(m, a, b);
        return add_sequences(m, a, b);
    }
    if (jinja_is_integer(a) && jinja_is_integer(b) && op != JINJA_DIVIDE) {
        return integer_arithmetic(m, op, a.integer, b.integer);
    }
    double x = jinja_real(a), y = jinja_real(b);
    switch (op) {
    case JINJA_ADD: return jinja_float(x + y);
    case JINJA_SUBTRACT: return jinja_float(x - y);
    case JINJA_MULTIPLY: return jinja_float(x * y);
    case JINJA_DIVIDE:
        if (y == 0) llmc_jinja_fail(m, "it divides by zero");
        return jinja_float(x / y);
    default: refuse_pair(m, a, b);
    }
}

jinja_value llmc_jinja_binary(jinja_machine *m, jinja_operator op, jinja_value a, jinja_value b) {
    switch (op) {
    case JINJA_CONCATENATE: return concatenate(m, a, b);
    case JINJA_EQUAL: return jinja_boolean(are_equal(m, a, b));
    case JINJA_NOT_EQUAL: return jinja_boolean(!are_equal(m, a, b));
    case JINJA_LESS: return jinja_boolean(llmc_jinja_order(m, a, b) < 0);
    case JINJA_LESS_OR_EQUAL: return jinja_boolean(llmc_jinja_order(m, a, b) <= 0);
    case JINJA_GREATER: return jinja_boolean(llmc_jinja_order(m, a, b) > 0);
    case JINJA_GREATER_OR_EQUAL: return jinja_boolean(llmc_jinja_order(m, a, b) >= 0);
    case JINJA_IN: return jinja_boolean(contains(m, b, a));
    case JINJA_NOT_IN: return jinja_boolean(!contains(m, b, a));
    default: return arithmetic(m, op, a, b);
    }
}

// ---- Attributes, indexing and slicing

static bool is_named(jinja_value name, const char *word) {
    return jinja_same_text(name, jinja_string(word));
}

static jinja_value loop_attribute(jinja_machine *m, const jinja_loop *loop, jinja_value name) {
    int64_t at = loop->index, after = loop->items.length - 1 - at;
    const jinja_value *item = &loop->items.items[at];
    if (is_named(name, "index0")) return jinja_integer(at);
    if (is_named(name, "index")) return jinja_integer(at + 1);
    if (is_named(name, "first")) return jinja_boolean(at == 0);
    if (is_named(name, "last")) return jinja_boolean(after == 0);
    if (is_named(name, "length")) return jinja_integer(loop->items.length);
    if (is_named(name, "revindex0")) return jinja_integer(after);
    if (is_named(name, "revindex")) return jinja_integer(after + 1);
    if (is_named(name, "previtem")) return at > 0 ? item[-1] : jinja_undefined(name);
    if (is_named(name, "nextitem")) return after > 0 ? item[1] : jinja_undefined(name);
    llmc_jinja_fail(m, "loop.%.*s is not supported", JINJA_TEXT(name));
}

// Undefined if the object has no such method.
static jinja_value method_of(jinja_machine *m, jinja_value object, jinja_value name) {
    const jinja_builtin *builtin = NULL;
    if (object.type == JINJA_DICT) builtin = llmc_jinja_builtin(JINJA_DICT_METHOD, name);
    if (object.type == JINJA_STRING) builtin = llmc_jinja_builtin(JINJA_STRING_METHOD, name);
    if (!builtin) return jinja_undefined(name);
    jinja_value *self = llmc_jinja_allocate(m, 1, sizeof *self);
    *self = object;
    return (jinja_value){.type = JINJA_FUNCTION, .builtin = builtin, .self = self};
}

// x.name prefers a method to a key, and x["name"] a key to a method.
jinja_value llmc_jinja_attribute(jinja_machine *m, jinja_value object, jinja_value name) {
    if (object.type == JINJA_UNDEFINED) llmc_jinja_refuse(m, "look inside", object);
    if (object.type == JINJA_LOOP) return loop_attribute(m, object.loop, name);
    jinja_value method = method_of(m, object, name);
    if (method.type == JINJA_FUNCTION) return method;
    if (object.type == JINJA_NAMESPACE) object = *object.items;
    const jinja_value *found = object.type == JINJA_DICT ? llmc_jinja_find(m, object, name) : NULL;
    return found ? *found : jinja_undefined(name);
}

jinja_value llmc_jinja_index(jinja_machine *m, jinja_value object, jinja_value key) {
    if (object.type == JINJA_UNDEFINED) llmc_jinja_refuse(m, "look inside", object);
    const jinja_value *found = object.type == JINJA_DICT ? llmc_jinja_find(m, object, key) : NULL;
    if (found) return *found;
    if (key.type == JINJA_STRING) return llmc_jinja_attribute(m, object, key);
    if (jinja_is_integer(key) && (jinja_is_list(object) || object.type == JINJA_STRING)) {
        jinja_value list = llmc_jinja_items(m, object);
        int64_t at = key.integer < 0 ? key.integer + list.length : key.integer;
        if (at >= 0 && at < list.length) return list.items[at];
    }
    return (jinja_value){0};
}

// A negative bound counts from the end. Going backward, -1 stands for "before the first".
static int64_t clamp_bound(jinja_value bound, int64_t fallback, int64_t length, int64_t step) {
    if (bound.type == JINJA_NONE) return fallback;
    int64_t at = bound.integer < 0 ? bound.integer + length : bound.integer;
    return step > 0 ? llmc_max(0, llmc_min(at, length)) : llmc_max(-1, llmc_min(at, length - 1));
}

jinja_value llmc_jinja_slice(jinja_machine *m, jinja_value object, const jinja_value bounds[3]) {
    if (!jinja_is_list(object) && object.type != JINJA_STRING) {
        llmc_jinja_refuse(m, "slice", object);
    }
    for (int i = 0; i < 3; i++) {
        bool is_bound = bounds[i].type == JINJA_NONE || jinja_is_integer(bounds[i]);
        if (!is_bound) llmc_jinja_refuse(m, "slice at", bounds[i]);
    }
    jinja_value list = llmc_jinja_items(m, object), taken = {.type = object.type};
    int64_t length = list.length, step = bounds[2].type == JINJA_NONE ? 1 : bounds[2].integer;
    if (step == 0) llmc_jinja_fail(m, "a slice's step is zero");
    step = llmc_max(-INT32_MAX, llmc_min(step, INT32_MAX));
    int64_t start = clamp_bound(bounds[0], step > 0 ? 0 : length - 1, length, step);
    int64_t stop = clamp_bound(bounds[1], step > 0 ? length : -1, length, step);
    jinja_writer characters = {0};
    for (int64_t at = start; step > 0 ? at < stop : at > stop; at += step) {
        if (object.type == JINJA_STRING) {
            llmc_jinja_write(m, &characters, list.items[at]);
        } else {
            llmc_jinja_append(m, &taken, list.items[at]);
        }
    }
    return object.type == JINJA_STRING ? llmc_jinja_written(&characters) : taken;
}
