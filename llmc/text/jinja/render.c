// Runs a syntax tree.
#include "llmc/text/jinja/internal.h"

typedef struct binding {
    jinja_value name, value;
    struct binding *next;
} binding;

// The template, each pass of a loop, each call of a macro and each captured block has a scope of
// its own, and `set` binds in the innermost. Only a namespace carries a value outward.
typedef struct jinja_scope {
    struct jinja_scope *outer;
    binding *bindings;
} scope;

typedef enum flow { GOES_ON, BREAKS, CONTINUES } flow;

static jinja_value evaluate(jinja_machine *m, scope *s, const jinja_node *node);
static flow execute(jinja_machine *m, scope *s, const jinja_node *first, jinja_writer *out);

// ---- Variables

static scope *new_scope(jinja_machine *m, scope *outer) {
    scope *s = llmc_jinja_allocate(m, 1, sizeof *s);
    *s = (scope){.outer = outer};
    return s;
}

// The newest binding is found first, so it hides any older one.
static void bind(jinja_machine *m, scope *s, jinja_value name, jinja_value value) {
    binding *added = llmc_jinja_allocate(m, 1, sizeof *added);
    *added = (binding){name, value, s->bindings};
    s->bindings = added;
}

static jinja_value look_up(jinja_machine *m, const scope *s, const jinja_node *name) {
    for (; s; s = s->outer) {
        for (const binding *b = s->bindings; b; b = b->next) {
            jinja_spend_bytes(m, name->value.length);
            if (jinja_same_text(b->name, name->value)) return b->value;
        }
    }
    if (name->builtin) return (jinja_value){.type = JINJA_FUNCTION, .builtin = name->builtin};
    return jinja_undefined(name->value);
}

static void assign(jinja_machine *m, scope *s, const jinja_node *target, jinja_value value) {
    if (target->kind == NODE_NAME) {
        bind(m, s, target->value, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        jinja_value object = evaluate(m, s, target->left);
        if (object.type != JINJA_NAMESPACE) llmc_jinja_refuse(m, "set an attribute of", object);
        llmc_jinja_set(m, object.items, target->value, value);
    } else if (target->kind == NODE_TUPLE) {
        jinja_value list = llmc_jinja_items(m, value);
        const jinja_node *part = target->list;
        size_t i = 0;
        for (; part && i < list.length; part = part->next) assign(m, s, part, list.items[i++]);
        if (part || i < list.length) llmc_jinja_fail(m, "it unpacks the wrong number of values");
    } else {
        llmc_jinja_fail(m, "it assigns to what is not a name");
    }
}

// ---- Calls

static void evaluate_arguments(jinja_machine *m, scope *s, const jinja_node *first,
                               jinja_call *call) {
    call->count = 0;
    call->named = (jinja_value){.type = JINJA_DICT};
    for (const jinja_node *e = first; e; e = e->next) {
        if (e->kind == NODE_KEYWORD) {
            llmc_jinja_set(m, &call->named, e->value, evaluate(m, s, e->left));
        } else if (e->kind == NODE_SPREAD) {
            jinja_value dict = evaluate(m, s, e->left);
            if (dict.type != JINJA_DICT) llmc_jinja_refuse(m, "take arguments from", dict);
            for (size_t i = 0; i < dict.length; i++) {
                llmc_jinja_set(m, &call->named, dict.items[2 * i], dict.items[2 * i + 1]);
            }
        } else if (call->count < JINJA_MAX_ARGUMENTS) {
            call->at[call->count++] = evaluate(m, s, e);
        } else {
            llmc_jinja_fail(m, "calls with over %d arguments are not supported", call->count);
        }
    }
}

static jinja_value capture(jinja_machine *m, scope *s, const jinja_node *body) {
    jinja_writer out = {0};
    execute(m, s, body, &out);
    return llmc_jinja_written(&out);
}

static jinja_value call_macro(jinja_machine *m, jinja_value macro, const jinja_call *call) {
    scope *s = new_scope(m, macro.closure);
    int by_position = 0;
    size_t by_name = 0;
    for (const jinja_node *parameter = macro.macro->list; parameter; parameter = parameter->next) {
        const jinja_value *named = llmc_jinja_find(m, call->named, parameter->value);
        jinja_value value = jinja_undefined(parameter->value);
        if (by_position < call->count) {
            value = call->at[by_position++];
        } else if (named) {
            value = *named;
            by_name++;
        } else if (parameter->kind == NODE_KEYWORD) {
            value = evaluate(m, s, parameter->left);
        }
        bind(m, s, parameter->value, value);
    }
    if (by_position < call->count || by_name < call->named.length) {
        llmc_jinja_fail(m, "%.*s gets an argument that it does not take",
                        JINJA_TEXT(macro.macro->value));
    }
    return capture(m, s, macro.macro->body);
}

// A call, a filter or a test. Not inlined, to keep its arguments out of every frame of evaluate().
__attribute__((noinline)) static jinja_value apply(jinja_machine *m, scope *s,
                                                   const jinja_node *node) {
    jinja_call call;
    jinja_value left = evaluate(m, s, node->left);
    evaluate_arguments(m, s, node->list, &call);
    if (node->kind != NODE_CALL) {
        if (!node->builtin) {
            llmc_jinja_fail(m, "the %s \"%.*s\" is not supported",
                            node->kind == NODE_FILTER ? "filter" : "test", JINJA_TEXT(node->value));
        }
        call.self = left;
        return llmc_jinja_call(m, node->builtin, &call);
    }
    if (left.type == JINJA_MACRO) return call_macro(m, left, &call);
    if (left.type == JINJA_UNDEFINED && left.length > 0) {
        llmc_jinja_fail(m, "%.*s() is not supported", JINJA_TEXT(left));
    }
    if (left.type != JINJA_FUNCTION) llmc_jinja_refuse(m, "call", left);
    call.self = left.self ? *left.self : (jinja_value){0};
    return llmc_jinja_call(m, left.builtin, &call);
}

// ---- Expressions

static jinja_value collect(jinja_machine *m, scope *s, const jinja_node *first, jinja_type type) {
    jinja_value container = {.type = type};
    for (const jinja_node *e = first; e; e = e->next) {
        jinja_value item = evaluate(m, s, e);
        if (type == JINJA_DICT) {
            e = e->next;
            llmc_jinja_set(m, &container, item, evaluate(m, s, e));
        } else {
            llmc_jinja_append(m, &container, item);
        }
    }
    return container;
}

static bool holds(jinja_machine *m, scope *s, const jinja_node *condition) {
    return llmc_jinja_is_true(evaluate(m, s, condition));
}

// The expressions that start by evaluating their left side.
static jinja_value operate(jinja_machine *m, scope *s, const jinja_node *node) {
    jinja_value left = evaluate(m, s, node->left);
    switch (node->kind) {
    case NODE_ATTRIBUTE: return llmc_jinja_attribute(m, left, node->value);
    case NODE_INDEX: return llmc_jinja_index(m, left, evaluate(m, s, node->right));
    case NODE_SLICE: return llmc_jinja_slice(m, left, collect(m, s, node->list, JINJA_LIST).items);
    case NODE_NOT: return jinja_boolean(!llmc_jinja_is_true(left));
    case NODE_NEGATE: return llmc_jinja_binary(m, JINJA_SUBTRACT, jinja_integer(0), left);
    case NODE_AND: return llmc_jinja_is_true(left) ? evaluate(m, s, node->right) : left;
    case NODE_OR: return llmc_jinja_is_true(left) ? left : evaluate(m, s, node->right);
    default: return llmc_jinja_binary(m, node->op, left, evaluate(m, s, node->right));
    }
}

static jinja_value evaluate(jinja_machine *m, scope *s, const jinja_node *node) {
    jinja_value value;
    jinja_enter(m);
    m->line = node->line;
    switch (node->kind) {
    case NODE_CONSTANT: value = node->value; break;
    case NODE_NAME: value = look_up(m, s, node); break;
    case NODE_LIST: value = collect(m, s, node->list, JINJA_LIST); break;
    case NODE_TUPLE: value = collect(m, s, node->list, JINJA_TUPLE); break;
    case NODE_DICT: value = collect(m, s, node->list, JINJA_DICT); break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST: value = apply(m, s, node); break;
    case NODE_CONDITIONAL:
        value = evaluate(m, s, holds(m, s, node->condition) ? node->left : node->right);
        break;
    case NODE_CAPTURE: value = capture(m, new_scope(m, s), node->body); break;
    default: value = operate(m, s, node);
    }
    jinja_leave(m);
    return value;
}

// ---- Statements

// The items that pass the loop's `if`.
static jinja_value loop_items(jinja_machine *m, scope *s, const jinja_node *node) {
    jinja_value all = llmc_jinja_items(m, evaluate(m, s, node->right));
    if (!node->condition) return all;
    jinja_value kept = {.type = JINJA_LIST};
    for (size_t i = 0; i < all.length; i++) {
        scope *pass = new_scope(m, s);
        assign(m, pass, node->left, all.items[i]);
        if (holds(m, pass, node->condition)) llmc_jinja_append(m, &kept, all.items[i]);
    }
    return kept;
}

static flow run_loop(jinja_machine *m, scope *s, const jinja_node *node, jinja_writer *out) {
    jinja_loop *loop = llmc_jinja_allocate(m, 1, sizeof *loop);
    loop->items = loop_items(m, s, node);
    bool finished_a_pass = false;
    for (int64_t i = 0; i < loop->items.length; i++) {
        loop->index = i;
        scope *pass = new_scope(m, s);
        bind(m, pass, jinja_string("loop"), (jinja_value){.type = JINJA_LOOP, .loop = loop});
        assign(m, pass, node->left, loop->items.items[i]);
        flow result = execute(m, pass, node->body, out);
        if (result == BREAKS) break;
        finished_a_pass |= result == GOES_ON;
    }
    return finished_a_pass ? GOES_ON : execute(m, new_scope(m, s), node->otherwise, out);
}

static flow execute(jinja_machine *m, scope *s, const jinja_node *first, jinja_writer *out) {
    flow result = GOES_ON;
    jinja_enter(m);
    for (const jinja_node *node = first; node && result == GOES_ON; node = node->next) {
        switch (node->kind) {
        case NODE_OUTPUT: llmc_jinja_write(m, out, evaluate(m, s, node->left)); break;
        case NODE_IF:
            result =
                execute(m, s, holds(m, s, node->condition) ? node->body : node->otherwise, out);
            break;
        case NODE_FOR: result = run_loop(m, s, node, out); break;
        case NODE_SET: assign(m, s, node->left, evaluate(m, s, node->right)); break;
        case NODE_MACRO:
            bind(m, s, node->value,
                 (jinja_value){.type = JINJA_MACRO, .macro = node, .closure = s});
            break;
        default: result = node->kind == NODE_BREAK ? BREAKS : CONTINUES;
        }
    }
    jinja_leave(m);
    return result;
}

jinja_value llmc_jinja_render(jinja_machine *m, const jinja_node *template, jinja_value variables) {
    scope *s = new_scope(m, NULL);
    for (size_t i = 0; i < variables.length; i++) {
        bind(m, s, variables.items[2 * i], variables.items[2 * i + 1]);
    }
    jinja_value text = evaluate(m, s, template);
    m->line = 0;
    return text;
}
