// Reads the stages of tokenizer.json around the model, and refuses those that llmc does not run.
#include "llmc/text/parts.h"

enum { MAX_STEPS = 4 };

// A stage's steps, with any Sequence opened out.
typedef struct steps {
    const llmc_json *step[MAX_STEPS];
    int count; // may exceed MAX_STEPS
} steps;

static bool has_type(const llmc_json *step, const char *type) {
    return llmc_json_equals(llmc_json_get(step, "type"), type);
}

static void gather(steps *found, const llmc_json *stage, const char *list_key) {
    if (!stage) return;
    if (!has_type(stage, "Sequence")) {
        if (found->count < MAX_STEPS) found->step[found->count] = stage;
        found->count++;
        return;
    }
    const llmc_json *list = llmc_json_get(stage, list_key);
    for (const llmc_json *step = llmc_json_first(list); step; step = llmc_json_next(step)) {
        gather(found, step, list_key);
    }
}

static steps steps_of(const llmc_json *root, const char *stage, const char *list_key) {
    steps found = {0};
    gather(&found, llmc_json_get(root, stage), list_key);
    return found;
}

static llmc_status refuse(const llmc_tokenizer *tokenizer, const char *stage, const steps *found,
                          llmc_error *error) {
    llmc_error list = {{0}};
    for (int i = 0; i < found->count && i < MAX_STEPS; i++) {
        llmc_set_message(&list, "%s%s%.40s", list.message, i ? ", " : "",
                         llmc_json_string(llmc_json_get(found->step[i], "type"), "?"));
    }
    return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_UNSUPPORTED, error,
                              "its %s (%s) is not supported as set here; llmc reads the "
                              "tokenizers of GPT-2, SmolLM, Llama, Qwen, Mistral and Gemma",
                              stage, found->count ? list.message : "none");
}

static bool acts_on_spaces(const llmc_json *step, const char *type) {
    return has_type(step, type) &&
           llmc_json_equals(llmc_json_get(llmc_json_get(step, "pattern"), "String"), " ");
}

static bool replaces_spaces(const llmc_json *step) {
    return acts_on_spaces(step, "Replace") &&
           llmc_json_equals(llmc_json_get(step, "content"), LLMC_SPACE_MARK);
}

static bool read_normalizer(llmc_tokenizer *tokenizer, const steps *found) {
    const llmc_json *first = found->step[0];
    if (found->count == 1 && has_type(first, "NFC")) {
        tokenizer->normalizer = LLMC_NORMALIZE_NFC;
        return true;
    }
    int prepends = has_type(first, "Prepend") &&
                   llmc_json_equals(llmc_json_get(first, "prepend"), LLMC_SPACE_MARK);
    if (found->count != prepends + 1 || !replaces_spaces(found->step[prepends])) {
        return found->count == 0;
    }
    tokenizer->normalizer = LLMC_NORMALIZE_SPACES;
    tokenizer->prefix = prepends ? LLMC_PREFIX_ALWAYS : LLMC_PREFIX_NEVER;
    return true;
}

static bool read_metaspace(llmc_tokenizer *tokenizer, const llmc_json *step) {
    const char *scheme = llmc_json_string(llmc_json_get(step, "prepend_scheme"), "always");
    if (!llmc_json_bool(llmc_json_get(step, "add_prefix_space"), true)) scheme = "never";
    tokenizer->prefix = strcmp(scheme, "first") == 0    ? LLMC_PREFIX_FIRST
                        : strcmp(scheme, "always") == 0 ? LLMC_PREFIX_EACH
                                                        : LLMC_PREFIX_NEVER;
    tokenizer->splits_at_spaces = llmc_json_bool(llmc_json_get(step, "split"), true);
    tokenizer->bpe.by_characters = true;
    return tokenizer->normalizer == LLMC_NORMALIZE_NONE &&
           llmc_json_equals(llmc_json_get(step, "replacement"), LLMC_SPACE_MARK);
}

static bool read_split(llmc_tokenizer *tokenizer, const llmc_json *step) {
    const llmc_json *expression = llmc_json_get(llmc_json_get(step, "pattern"), "Regex");
    const llmc_json *behavior = llmc_json_get(step, "behavior");
    // These expressions match every character, so keeping the matches is isolating them.
    bool inverted = llmc_json_bool(llmc_json_get(step, "invert"), false);
    tokenizer->pattern = llmc_split_pattern_of(llmc_json_string(expression, ""));
    return tokenizer->pattern && llmc_json_equals(behavior, inverted ? "Removed" : "Isolated");
}

// Digits and Split, each optional, then ByteLevel; one of the last two splits the words.
static bool read_byte_level(llmc_tokenizer *tokenizer, const steps *found) {
    int at = 0;
    if (has_type(found->step[at], "Digits")) {
        tokenizer->splits_digits = true;
        if (!llmc_json_bool(llmc_json_get(found->step[at++], "individual_digits"), false)) {
            return false;
        }
    }
    if (has_type(found->step[at], "Split") && !read_split(tokenizer, found->step[at++])) {
        return false;
    }
    const llmc_json *last = found->step[at];
    if (found->count != at + 1 || !has_type(last, "ByteLevel")) return false;
    bool has_own_pattern = llmc_json_bool(llmc_json_get(last, "use_regex"), true);
    if (has_own_pattern == (tokenizer->pattern != LLMC_SPLIT_NONE)) return false;
    if (has_own_pattern) tokenizer->pattern = LLMC_SPLIT_GPT2;
    if (!llmc_json_bool(llmc_json_get(last, "add_prefix_space"), true)) return true;
    tokenizer->prefix = LLMC_PREFIX_EACH;
    return at == 0;
}

static bool read_pre_tokenizer(llmc_tokenizer *tokenizer, const steps *found) {
    if (found->count == 1 && has_type(found->step[0], "Metaspace")) {
        return read_metaspace(tokenizer, found->step[0]);
    }
    if (tokenizer->normalizer != LLMC_NORMALIZE_SPACES) return read_byte_level(tokenizer, found);
    tokenizer->bpe.by_characters = true;
    // Gemma splits at spaces, of which its normalizer has left none.
    return found->count == 0 || (found->count == 1 && acts_on_spaces(found->step[0], "Split") &&
                                 !llmc_json_bool(llmc_json_get(found->step[0], "invert"), false));
}

// The special token that a post-processor's template puts before the text, or -1.
static int64_t template_bos(const llmc_json *step) {
    const llmc_json *first = llmc_json_first(llmc_json_get(step, "single"));
    const llmc_json *name = llmc_json_get(llmc_json_get(first, "SpecialToken"), "id");
    if (!llmc_json_is(name, LLMC_JSON_STRING)) return -1;
    const llmc_json *token = llmc_json_get(llmc_json_get(step, "special_tokens"), name->string);
    return llmc_json_integer(llmc_json_first(llmc_json_get(token, "ids")), -1);
}

static llmc_status check_split_patterns(const llmc_tokenizer *tokenizer, const steps *found,
                                        llmc_error *error) {
    for (int i = 0; i < found->count && i < MAX_STEPS; i++) {
        const llmc_json *pattern = llmc_json_get(found->step[i], "pattern");
        const char *expression = llmc_json_string(llmc_json_get(pattern, "Regex"), NULL);
        if (!expression || llmc_split_pattern_of(expression)) continue;
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_UNSUPPORTED, error,
                                  "llmc knows the split patterns of GPT-2, Llama 3, Qwen2 and "
                                  "Tekken, and this one is none of them: %.400s",
                                  expression);
    }
    return LLMC_OK;
}

static llmc_status check_model(const llmc_tokenizer *tokenizer, const llmc_json *model,
                               llmc_error *error) {
    if (!llmc_json_is(model, LLMC_JSON_OBJECT)) {
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_DATA, error, "%s",
                                  "has no \"model\", so it is not a tokenizer.json");
    }
    const char *type = llmc_json_string(llmc_json_get(model, "type"), "BPE");
    if (strcmp(type, "BPE") != 0) {
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_UNSUPPORTED, error,
                                  "its model is %.40s, and only BPE is supported", type);
    }
    static const char *const UNSUPPORTED[] = {"dropout", "continuing_subword_prefix",
                                              "end_of_word_suffix"};
    for (size_t i = 0; i < LLMC_COUNT(UNSUPPORTED); i++) {
        const llmc_json *value = llmc_json_get(model, UNSUPPORTED[i]);
        if (llmc_json_number(value, 0) == 0 && !*llmc_json_string(value, "")) continue;
        return LLMC_BAD_TOKENIZER(tokenizer, LLMC_ERROR_UNSUPPORTED, error,
                                  "model.%s is not supported", UNSUPPORTED[i]);
    }
    return LLMC_OK;
}

llmc_status llmc_read_pipeline(llmc_tokenizer *tokenizer, const llmc_json *root,
                               llmc_error *error) {
    LLMC_TRY(check_model(tokenizer, llmc_json_get(root, "model"), error));
    steps found = steps_of(root, "normalizer", "normalizers");
    if (!read_normalizer(tokenizer, &found)) return refuse(tokenizer, "normalizer", &found, error);
    found = steps_of(root, "pre_tokenizer", "pretokenizers");
    LLMC_TRY(check_split_patterns(tokenizer, &found, error));
    if (!read_pre_tokenizer(tokenizer, &found)) {
        return refuse(tokenizer, "pre_tokenizer", &found, error);
    }
    found = steps_of(root, "post_processor", "processors");
    for (int i = 0; i < found.count && i < MAX_STEPS; i++) {
        if (has_type(found.step[i], "TemplateProcessing")) {
            int64_t bos = template_bos(found.step[i]);
            tokenizer->info.bos = (int32_t)llmc_max(-1, llmc_min(bos, LLMC_MAX_TOKENS));
        } else if (!has_type(found.step[i], "ByteLevel")) {
            return refuse(tokenizer, "post_processor", &found, error);
        }
    }
    return LLMC_OK;
}
