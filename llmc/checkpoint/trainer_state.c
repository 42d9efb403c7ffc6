#include "llmc/checkpoint/trainer_state.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"

enum { FORMAT_VERSION = 2 };

static const struct {
    const char *key;
    size_t offset;
    int since; // the first format that has it
} COUNTS[] = {
    {"step", offsetof(llmc_trainer_state, step), 1},
    {"tokens", offsetof(llmc_trainer_state, tokens), 1},
    {"non_finite_steps", offsetof(llmc_trainer_state, non_finite_steps), 1},
    {"sequence_length", offsetof(llmc_trainer_state, length), 1},
    {"seed", offsetof(llmc_trainer_state, seed), 1},
    {"next_sequence", offsetof(llmc_trainer_state, position), 1},
    {"first_step_tokens", offsetof(llmc_trainer_state, first_step_tokens), 2},
};

void llmc_settings_to_json(llmc_buffer *out, const llmc_buffer *settings) {
    llmc_buffer_printf(out, "[");
    for (size_t at = 0; at < settings->size; at += strlen(settings->bytes + at) + 1) {
        llmc_buffer_printf(out, "%s\n    ", at > 0 ? "," : "");
        llmc_json_write_string(out, settings->bytes + at, strlen(settings->bytes + at));
    }
    llmc_buffer_printf(out, "\n  ]");
}

bool llmc_settings_from_json(llmc_buffer *settings, const llmc_json *list) {
    for (const llmc_json *item = llmc_json_first(list); item; item = llmc_json_next(item)) {
        const char *word = llmc_json_string(item, NULL);
        if (!word) return false;
        llmc_buffer_append(settings, word, strlen(word) + 1);
    }
    return llmc_json_is(list, LLMC_JSON_ARRAY);
}

static void write_window(llmc_buffer *out, const char *key, const llmc_window *window) {
    llmc_buffer_printf(out, "  \"%s\": [", key);
    for (int i = 0; i < window->count; i++) {
        if (i > 0) llmc_buffer_printf(out, ", ");
        llmc_json_write_number(out, window->values[i]);
    }
    llmc_buffer_printf(out, "],\n");
}

llmc_status llmc_trainer_state_write(const llmc_trainer_state *state, const char *path,
                                     llmc_error *error) {
    llmc_buffer out = {0};
    llmc_buffer_printf(&out, "{\n  \"format_version\": %d,\n", FORMAT_VERSION);
    for (size_t i = 0; i < LLMC_COUNT(COUNTS); i++) {
        int64_t count = *(const int64_t *)((const char *)state + COUNTS[i].offset);
        llmc_buffer_printf(&out, "  \"%s\": %" PRId64 ",\n", COUNTS[i].key, count);
    }
    llmc_buffer_printf(&out, "  \"optimizer\": \"%s\",\n", llmc_optimizer_name(state->optimizer));
    llmc_buffer_printf(&out, "  \"recipe\": \"%s\",\n", llmc_recipe_name(state->recipe));
    write_window(&out, "recent_losses", &state->losses);
    write_window(&out, "recent_gradient_norms", &state->norms);
    llmc_buffer_printf(&out, "  \"settings\": ");
    llmc_settings_to_json(&out, &state->settings);
    llmc_buffer_printf(&out, ",\n  \"data\": ");
    llmc_json_write_string(&out, state->fingerprint, strlen(state->fingerprint));
    llmc_buffer_printf(&out, "\n}\n");
    return llmc_buffer_save(&out, path, error);
}

static llmc_status bad_field(const char *path, const char *key, llmc_error *error) {
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: \"%s\" is missing or out of range", path, key);
}

static llmc_status read_window(llmc_window *window, const llmc_json *root, const char *key,
                               const char *path, llmc_error *error) {
    const llmc_json *list = llmc_json_get(root, key);
    if (!llmc_json_is(list, LLMC_JSON_ARRAY) || list->length > LLMC_WINDOW_LENGTH) {
        return bad_field(path, key, error);
    }
    for (const llmc_json *item = llmc_json_first(list); item; item = llmc_json_next(item)) {
        double value = llmc_json_number(item, NAN);
        if (!isfinite(value)) return bad_field(path, key, error);
        llmc_window_add(window, value);
    }
    return LLMC_OK;
}

// An absent key counts as `usual`.
static llmc_status read_choice(bool *is_other, const llmc_json *root, const char *key,
                               const char *usual, const char *other, const char *path,
                               llmc_error *error) {
    const llmc_json *value = llmc_json_get(root, key);
    const char *name = value ? llmc_json_string(value, "") : usual;
    *is_other = strcmp(name, other) == 0;
    return *is_other || strcmp(name, usual) == 0 ? LLMC_OK : bad_field(path, key, error);
}

static llmc_status read_fields(llmc_trainer_state *state, const llmc_json *root, const char *path,
                               llmc_error *error) {
    int64_t format = llmc_json_integer(llmc_json_get(root, "format_version"), 0);
    if (format < 1) return bad_field(path, "format_version", error);
    if (format > FORMAT_VERSION) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: has format version %" PRId64 ", and this llmc reads up to %d: "
                         "use a later release",
                         path, format, FORMAT_VERSION);
    }
    for (size_t i = 0; i < LLMC_COUNT(COUNTS); i++) {
        if (COUNTS[i].since > format) continue;
        int64_t count = llmc_json_integer(llmc_json_get(root, COUNTS[i].key), -1);
        if (count < 0 || count > LLMC_LARGEST_COUNT) return bad_field(path, COUNTS[i].key, error);
        *(int64_t *)((char *)state + COUNTS[i].offset) = count;
    }
    bool is_muon, is_fast;
    LLMC_TRY(read_choice(&is_muon, root, "optimizer", "adamw", "muon", path, error));
    LLMC_TRY(read_choice(&is_fast, root, "recipe", "none", "fast", path, error));
    state->optimizer = is_muon ? LLMC_OPTIMIZER_MUON : LLMC_OPTIMIZER_ADAMW;
    state->recipe = is_fast ? LLMC_RECIPE_FAST : LLMC_RECIPE_NONE;
    LLMC_TRY(read_window(&state->losses, root, "recent_losses", path, error));
    LLMC_TRY(read_window(&state->norms, root, "recent_gradient_norms", path, error));
    if (format >= 2 &&
        !llmc_settings_from_json(&state->settings, llmc_json_get(root, "settings"))) {
        return bad_field(path, "settings", error);
    }
    LLMC_TRY(llmc_buffer_status(&state->settings, error));
    const char *fingerprint = llmc_json_string(llmc_json_get(root, "data"), NULL);
    if (!fingerprint) return bad_field(path, "data", error);
    state->fingerprint = strdup(fingerprint);
    if (!state->fingerprint) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", path);
    return LLMC_OK;
}

llmc_status llmc_trainer_state_read(llmc_trainer_state *state, const char *path,
                                    llmc_error *error) {
    llmc_json_document document = {0};
    llmc_status status = llmc_json_load(&document, path, LLMC_JSON_MAX_BYTES, error);
    if (status == LLMC_OK) status = read_fields(state, document.root, path, error);
    llmc_json_free(&document);
    return status;
}

void llmc_trainer_state_free(llmc_trainer_state *state) {
    free(state->fingerprint);
    llmc_buffer_free(&state->settings);
    *state = (llmc_trainer_state){0};
}
