// Finds the replies in a chat's text, and cuts the text into pieces for the encoder.
//
// A reply starts where the generation prompt for it ends, and runs through its end token. Many
// templates write a turn differently once another follows (Qwen3 drops old reasoning, and Mistral
// moves the system prompt), so the prompt need not be a prefix of the whole text. The two are then
// lined up by the sources of their bytes.
#include <inttypes.h>

#include "llmc/text/chat/internal.h"
#include "llmc/text/unicode.h"

void llmc_chat_locate_messages(chat *c) {
    int64_t newest = 0; // so far, of the turns; a system prompt may be written out of order
    for (size_t at = 0, end; at < c->text.length; at = end) {
        jinja_source source = c->text.sources[at];
        for (end = at + 1; end < c->text.length && c->text.sources[end] == source;) end++;
        int64_t index = chat_message_of(source);
        if (index < 0) {
            c->shows[source] = true;
            continue;
        }
        chat_message *message = &c->messages[index];
        message->is_shown[source % CHAT_PARTS] = true;
        if (index < newest) continue; // quoted again, as a tool's name is beside its result
        if (message->role != SYSTEM) newest = index;
        if (message->end == 0) message->first_byte = at;
        message->end = end;
    }
}

// ---- Where a reply starts and ends

// The template's own text after the last message of a shorter chat, and how much of it the whole
// text shares. Most replies have the same, which spares a rendering for each.
typedef struct tail {
    char text[256];
    size_t length, shared; // a length of 0: not known
} tail;

// The rendering of a chat's first messages, and where it ends in the whole chat's text.
typedef struct alignment {
    chat *c;
    int64_t count;
    bool adds_generation_prompt;
    size_t end;
    bool is_exact; // the whole text has all of the tail; otherwise `end` is where they part
    tail *tail;    // optional: gets the tail, if that follows the last message and fits
} alignment;

// How many of the text's first bytes the whole chat's has from `at` on.
static size_t count_shared(const chat *c, size_t at, const char *text, size_t length) {
    const char *whole = c->text.text + at;
    size_t shared = 0;
    while (shared < length && at + shared < c->text.length && text[shared] == whole[shared]) {
        shared++;
    }
    if (shared == length) return shared;
    // Markers such as <think> and <tool_call> start alike. Go back to the end of a whole one.
    while (shared > 0 && !strchr(">]: \n", text[shared - 1])) shared--;
    return shared;
}

static void render_and_align(jinja_machine *m, void *user) {
    alignment *a = user;
    const chat *c = a->c;
    jinja_value part = llmc_chat_render(a->c, a->count, a->adds_generation_prompt);
    size_t tail_start = part.length;
    while (tail_start > 0 && chat_message_of(part.sources[tail_start - 1]) < 0) tail_start--;
    int64_t last = tail_start > 0 ? chat_message_of(part.sources[tail_start - 1]) : -1;

    size_t anchor = tail_start; // where the tail would be in the whole text
    if (tail_start > c->text.length || memcmp(part.text, c->text.text, tail_start) != 0) {
        anchor = c->messages[last].end;
        if (anchor == 0) llmc_jinja_fail(m, "the last message is not in the whole text");
    }
    size_t length = part.length - tail_start;
    size_t shared = count_shared(c, anchor, part.text + tail_start, length);
    a->end = anchor + shared;
    a->is_exact = shared == length;
    if (a->tail && length <= sizeof a->tail->text && last == a->count - 1 &&
        anchor == c->messages[last].end) {
        *a->tail = (tail){.length = length, .shared = shared};
        memcpy(a->tail->text, part.text + tail_start, length);
    }
}

// False if the template refuses the shorter chat, as many do one with no user's turn.
static bool align(alignment *a) {
    jinja_machine *m = &a->c->machine;
    const jinja_machine before = *m;
    bool aligned = a->count > 0 && llmc_jinja_try(m, render_and_align, a, NULL);
    llmc_jinja_rewind(m, &before);
    return aligned;
}

// `tails` has one for each role that a reply can follow.
static size_t reply_start(chat *c, int64_t index, tail tails[]) {
    const chat_message *reply = &c->messages[index], *before = index > 0 ? reply - 1 : reply;
    tail *known = &tails[before->role];
    alignment prompt = {c, index, .adds_generation_prompt = true, .tail = known};
    if (known->length > 0 && before->end > 0 &&
        count_shared(c, before->end, known->text, known->length) == known->shared) {
        prompt.end = before->end + known->shared;
        prompt.is_exact = known->shared == known->length;
    } else if (!align(&prompt)) {
        return reply->end > 0 ? reply->first_byte : c->text.length;
    }
    bool overshoots = !prompt.is_exact && reply->end > 0 && reply->first_byte < prompt.end;
    return overshoots ? reply->first_byte : prompt.end;
}

// Where the bytes of the next turn start.
static size_t next_turn(const chat *c, int64_t index) {
    for (int64_t i = index + 1; i < c->count; i++) {
        const chat_message *next = &c->messages[i];
        if (next->end > 0 && next->first_byte >= c->messages[index].reply_start) {
            return next->first_byte;
        }
    }
    return c->text.length;
}

static size_t reply_end(chat *c, int64_t index) {
    const chat_message *reply = &c->messages[index];
    const char *text = c->text.text, *start = text + reply->reply_start;
    const char *limit = text + next_turn(c, index);
    const char *own_end = text + reply->end > start ? text + reply->end : start;
    for (const char *at = own_end; at < limit;) {
        llmc_added_span token = llmc_added_find(&c->tokenizer->all_added, at, limit);
        if (llmc_tokenizer_is_end(c->tokenizer, token.id)) return (size_t)(token.match_end - text);
        at = token.end;
    }
    // With no end token, the reply ends where a chat that ended with it would.
    alignment turn = {c, index + 1, .adds_generation_prompt = false};
    const char *end = align(&turn) && text + turn.end > start ? text + turn.end : own_end;
    return (size_t)(llmc_skip_space_backward(start, end < limit ? end : limit) - text);
}

static void find_replies(chat *c) {
    tail tails[TOOL + 1] = {0};
    size_t taken = 0;
    for (int64_t i = 0; i < c->count; i++) {
        chat_message *reply = &c->messages[i];
        // What is left of a reply without its tool calls would teach the model to say nothing.
        if (reply->has[TOOL_CALLS] && !reply->is_shown[TOOL_CALLS]) reply->counts = false;
        if (!reply->counts) continue;
        size_t start = reply_start(c, i, tails);
        reply->reply_start = start > taken ? start : taken;
        reply->reply_end = taken = reply_end(c, i);
    }
}

// ---- What the template leaves out

bool llmc_chat_has_thinking(jinja_value text) {
    static const char TAG[] = "</think>";
    for (size_t at = 0; at + strlen(TAG) <= text.length; at++) {
        if (text.text[at] == '<' && memcmp(text.text + at, TAG, strlen(TAG)) == 0) return true;
    }
    return false;
}

// Templates drop the reasoning of earlier turns by design, so only the last reply's is missed.
static const char *find_left_out(const chat *c) {
    static const char *const CONTENTS[] = {[SYSTEM] = "the system prompt",
                                           [USER] = "a user's message",
                                           [ASSISTANT] = "a reply",
                                           [TOOL] = "a tool's result"};
    for (int64_t i = 0; i < c->count; i++) {
        const chat_message *m = &c->messages[i];
        if (m->has[TOOL_CALLS] && !m->is_shown[TOOL_CALLS]) {
            return "tool calls, so the replies that make them are not counted";
        }
        if (m->has[CONTENT] && !m->is_shown[CONTENT]) return CONTENTS[m->role];
        if (!m->counts || i < c->count - 1) continue;
        jinja_value reply =
            jinja_bytes(c->text.text + m->reply_start, m->reply_end - m->reply_start);
        if ((m->has[REASONING] && !m->is_shown[REASONING]) ||
            (m->thinks_aloud && !llmc_chat_has_thinking(reply))) {
            return "the last reply's reasoning";
        }
    }
    if (c->has_tools && !c->shows[FROM_TOOLS]) return "\"tools\"";
    if (c->has_documents && !c->shows[FROM_DOCUMENTS]) return "\"documents\"";
    if (c->tokenizer->chat->info.ends[1] >= 0) return NULL;
    return "a token to end the last reply, so the model will not learn to stop";
}

static void warn(const chat *c) {
    const llmc_row *row = c->row;
    const char *left_out = row->warning && !row->warning->message[0] ? find_left_out(c) : NULL;
    if (!left_out) return;
    llmc_set_message(row->warning, "%s:%" PRId64 ": the chat template of %s leaves out %s",
                     row->name, row->line, c->tokenizer->info.name, left_out);
}

// ---- Pieces

// Whether a user, a tool or a document wrote any of these bytes.
static bool is_typed(const chat *c, size_t from, size_t to) {
    for (size_t at = from; at < to; at++) {
        int64_t index = chat_message_of(c->text.sources[at]);
        chat_role role = index >= 0 ? c->messages[index].role : SYSTEM;
        if (role == USER || role == TOOL || c->text.sources[at] == FROM_DOCUMENTS) return true;
    }
    return false;
}

// The next added token, but for special ones that were typed, which stay text.
static llmc_added_span next_token(const chat *c, const char *at) {
    const char *text = c->text.text, *end = text + c->text.length;
    for (;;) {
        llmc_added_span token = llmc_added_find(&c->tokenizer->all_added, at, end);
        if (token.id < 0 || !token.is_special) return token;
        const char *match = llmc_skip_space(token.start, token.match_end - 1);
        if (!is_typed(c, (size_t)(match - text), (size_t)(token.match_end - text))) return token;
        at = match + 1;
    }
}

// Walks the replies' edges. Gives whether byte `at` is in a reply, and where that next changes.
static bool is_in_reply(const chat *c, int64_t *index, size_t at, size_t *edge) {
    while (*index < c->count && c->messages[*index].reply_end <= at) ++*index;
    const chat_message *reply = *index < c->count ? &c->messages[*index] : NULL;
    bool is_inside = reply && reply->reply_start <= at;
    *edge = is_inside ? reply->reply_end : reply ? reply->reply_start : c->text.length;
    return is_inside;
}

// Text is cut at a reply's edge: the model will get its prompt encoded alone, and go on from there.
static llmc_status give_pieces(const chat *c, llmc_chat_sink *sink, void *user, llmc_error *error) {
    const char *text = c->text.text;
    llmc_place place = LLMC_STARTS_TEXT;
    int64_t reply = 0;
    size_t edge;
    for (size_t at = 0; at < c->text.length; place = LLMC_FOLLOWS_TOKEN) {
        llmc_added_span token = next_token(c, text + at);
        for (size_t text_end = (size_t)(token.start - text); at < text_end;) {
            llmc_chat_piece piece = {.id = -1, .text = text + at, .place = place};
            piece.is_reply = is_in_reply(c, &reply, at, &edge);
            piece.length = (edge < text_end ? edge : text_end) - at;
            LLMC_TRY(sink(user, &piece, error));
            at += piece.length;
            place = LLMC_CONTINUES_TEXT;
        }
        if (token.id < 0) break;
        llmc_chat_piece piece = {.id = token.id};
        piece.is_reply = is_in_reply(c, &reply, (size_t)(token.match_end - text) - 1, &edge);
        LLMC_TRY(sink(user, &piece, error));
        at = (size_t)(token.end - text);
    }
    return LLMC_OK;
}

static llmc_status give_example(chat *c, llmc_chat_sink *sink, void *user, llmc_error *error) {
    LLMC_TRY(llmc_chat_open(c, false, error));
    if (!c->has_replies) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s:%" PRId64 ": the chat has no turn by \"assistant\" to learn from",
                         c->row->name, c->row->line);
    }
    bool has_weight = false;
    for (int64_t i = 0; i < c->count; i++) has_weight |= c->messages[i].counts;
    if (!has_weight) return LLMC_OK;
    llmc_chat_locate_messages(c);
    find_replies(c);
    warn(c);
    return give_pieces(c, sink, user, error);
}

llmc_status llmc_chat_example(const llmc_tokenizer *tokenizer, const llmc_row *row,
                              llmc_chat_sink *sink, void *user, llmc_error *error) {
    chat c = {.tokenizer = tokenizer, .row = row};
    llmc_status status = give_example(&c, sink, user, error);
    llmc_chat_close(&c);
    return status;
}

typedef struct prompt_encoder {
    const llmc_tokenizer *tokenizer;
    llmc_encoder encoder;
    llmc_buffer ids;
} prompt_encoder;

static llmc_status encode_piece(void *user, const llmc_chat_piece *piece, llmc_error *error) {
    prompt_encoder *e = user;
    if (piece->id >= 0) {
        llmc_buffer_append(&e->ids, &piece->id, sizeof piece->id);
    } else {
        llmc_encode_plain(e->tokenizer, &e->encoder, piece->text, piece->text + piece->length,
                          piece->place, &e->ids);
    }
    return llmc_buffer_status(&e->ids, error);
}

llmc_status llmc_chat_prompt(const llmc_tokenizer *tokenizer, const llmc_row *row, llmc_ids *ids,
                             llmc_error *error) {
    chat c = {.tokenizer = tokenizer, .row = row};
    prompt_encoder e = {.tokenizer = tokenizer};
    llmc_status status = llmc_chat_open(&c, true, error);
    if (status == LLMC_OK) status = give_pieces(&c, encode_piece, &e, error);
    int64_t count = (int64_t)(e.ids.size / sizeof(int32_t));
    if (status == LLMC_OK && !llmc_ids_append(ids, (const int32_t *)e.ids.bytes, count)) {
        status = LLMC_NO_MEMORY(error);
    }
    llmc_encoder_free(&e.encoder);
    llmc_buffer_free(&e.ids);
    llmc_chat_close(&c);
    return status;
}

size_t llmc_without_end_token(const llmc_tokenizer *tokenizer, const char *text, size_t length) {
    const char *end = llmc_skip_space_backward(text, text + length);
    for (int i = -1; i < tokenizer->end_count; i++) {
        int32_t id = i < 0 ? tokenizer->info.eos : tokenizer->end_ids[i];
        if (id < 0) continue;
        llmc_token token = tokenizer->bpe.tokens[id];
        const char *spelling = tokenizer->bpe.spellings.bytes + token.offset;
        if (token.length <= end - text && memcmp(end - token.length, spelling, token.length) == 0) {
            return (size_t)(end - text) - token.length;
        }
    }
    return length;
}
