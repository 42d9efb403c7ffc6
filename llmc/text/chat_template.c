// Recognizes a chat template by its markers. llmc runs no Jinja: examples.c writes the two kinds.
#include "llmc/text/parts.h"

// The text of a literal system turn, which a ChatML template gives to a chat that has none.
static void read_default_system(const char *text, llmc_buffer *system) {
    static const char OPENING[] = "<|im_start|>system";
    while ((text = strstr(text, OPENING)) != NULL) {
        text += strlen(OPENING);
        size_t line_break = *text == '\n' ? 1 : strncmp(text, "\\n", 2) == 0 ? 2 : 0;
        text += line_break;
        size_t length = strcspn(text, "'\"\\{<");
        if (line_break && strncmp(text + length, "<|im_end|>", 10) == 0) {
            llmc_buffer_append(system, text, length);
            return;
        }
    }
}

static const char *name_other_template(const char *text) {
    static const char *const KNOWN[][2] = {
        {"[INST]", "has the [INST] chat template of Llama 2 and Mistral"},
        {"<start_of_turn>", "has Gemma's chat template"},
        {"<|im_sep|>", "has Phi-4's chat template"},
        {"<|user|>", "has the <|user|> chat template of Zephyr, TinyLlama and Phi-3"},
    };
    for (size_t i = 0; i < LLMC_COUNT(KNOWN); i++) {
        if (strstr(text, KNOWN[i][0])) return KNOWN[i][1];
    }
    return NULL;
}

// A base model may have the tokens and no template.
static bool uses(const llmc_tokenizer *tokenizer, const char *text, const char *token) {
    return llmc_added_id(tokenizer, token) >= 0 && (!text || strstr(text, token));
}

llmc_status llmc_read_chat_template(llmc_tokenizer *tokenizer, const char *text,
                                    llmc_error *error) {
    llmc_chat_template *chat = &tokenizer->chat;
    chat->refusal = text ? name_other_template(text) : NULL;
    if (chat->refusal) return LLMC_OK;
    if (uses(tokenizer, text, "<|im_start|>") && uses(tokenizer, text, "<|im_end|>")) {
        chat->kind = LLMC_CHAT_ML;
        chat->starts_with_bos = text && strstr(text, "bos_token");
        chat->thinks = text && strstr(text, "reasoning_content") && strstr(text, "</think>");
        if (text) read_default_system(text, &chat->default_system);
    } else if (uses(tokenizer, text, "<|start_header_id|>") &&
               uses(tokenizer, text, "<|eot_id|>")) {
        chat->kind = LLMC_CHAT_LLAMA3;
        chat->starts_with_bos = true;
        chat->is_dated = text && strstr(text, "Cutting Knowledge Date: December 2023");
    } else {
        chat->refusal = text ? "has a chat template of an unknown kind" : "has no chat template";
    }
    return llmc_buffer_status(&chat->default_system, error);
}
