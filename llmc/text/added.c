#include "llmc/text/added.h"

#include "llmc/text/unicode.h"

typedef struct trie_node {
    uint32_t child, sibling;
    llmc_added_token token; // with an id of -1 where none ends
    char byte;
} trie_node;

static trie_node *node_at(const llmc_added_set *set, uint32_t number) {
    return (trie_node *)set->nodes.bytes + (number - 1);
}

// The child of `parent` for a byte, or 0. Node 0 stands for the root.
static uint32_t child_of(const llmc_added_set *set, uint32_t parent, char byte) {
    if (parent == 0) return set->roots[(uint8_t)byte];
    uint32_t child = node_at(set, parent)->child;
    while (child && node_at(set, child)->byte != byte) child = node_at(set, child)->sibling;
    return child;
}

static uint32_t add_child(llmc_added_set *set, uint32_t parent, char byte) {
    trie_node *fresh = llmc_buffer_extend(&set->nodes, sizeof *fresh);
    if (!fresh) return 0;
    uint32_t *link = parent ? &node_at(set, parent)->child : &set->roots[(uint8_t)byte];
    *fresh = (trie_node){.sibling = *link, .token.id = -1, .byte = byte};
    return *link = (uint32_t)(set->nodes.size / sizeof *fresh);
}

void llmc_added_put(llmc_added_set *set, const char *text, size_t length, llmc_added_token token) {
    uint32_t at = 0;
    for (size_t i = 0; i < length; i++) {
        uint32_t child = child_of(set, at, text[i]);
        at = child ? child : add_child(set, at, text[i]);
        if (at == 0) return;
    }
    if (at) node_at(set, at)->token = token;
}

size_t llmc_added_match(const llmc_added_set *set, const char *at, const char *end,
                        llmc_added_token *token) {
    size_t longest = 0;
    uint32_t reached = 0;
    for (const char *next = at; next < end; next++) {
        reached = child_of(set, reached, *next);
        if (reached == 0) break;
        if (node_at(set, reached)->token.id < 0) continue;
        *token = node_at(set, reached)->token;
        longest = (size_t)(next + 1 - at);
    }
    return longest;
}

llmc_added_span llmc_added_find(const llmc_added_set *set, const char *text, const char *end) {
    for (const char *at = set->nodes.size ? text : end; at < end; at++) {
        llmc_added_token token = {0};
        size_t length = set->roots[(uint8_t)*at] ? llmc_added_match(set, at, end, &token) : 0;
        if (length == 0) continue;
        return (llmc_added_span){
            .start = token.strips_left ? llmc_skip_space_backward(text, at) : at,
            .end = token.strips_right ? llmc_skip_space(at + length, end) : at + length,
            .id = token.id,
            .match_end = at + length,
            .is_special = token.is_special};
    }
    return (llmc_added_span){.start = end, .end = end, .id = -1, .match_end = end};
}
