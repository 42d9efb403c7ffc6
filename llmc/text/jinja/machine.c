// Memory and failures. Nothing is freed alone, so a failure can unwind with longjmp and leak
// nothing.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmc/text/jinja/internal.h"

enum { BLOCK_BYTES = 64 << 10 };

typedef struct jinja_block {
    struct jinja_block *older;
    char bytes[];
} jinja_block;

bool llmc_jinja_try(jinja_machine *m, void (*work)(jinja_machine *m, void *user), void *user,
                    llmc_error *error) {
    jmp_buf on_failure;
    const jinja_machine outer = *m;
    m->on_failure = &on_failure;
    m->error = error;
    volatile bool worked = false;
    if (setjmp(on_failure) == 0) {
        work(m, user);
        worked = true;
    }
    m->on_failure = outer.on_failure;
    m->error = outer.error;
    m->depth = outer.depth;
    m->line = outer.line;
    return worked;
}

void llmc_jinja_fail(jinja_machine *m, const char *format, ...) {
    llmc_error cause;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause.message, sizeof cause.message, format, arguments);
    va_end(arguments);
    if (m->line > 0) llmc_set_message(&cause, "at its line %u, %s", m->line, cause.message);
    if (m->error) *m->error = cause;
    longjmp(*m->on_failure, 1);
}

static void add_block(jinja_machine *m, size_t bytes) {
    if ((int64_t)bytes > m->bytes_left) llmc_jinja_fail(m, "it takes too much memory");
    jinja_block *block = malloc(sizeof *block + bytes);
    if (!block) llmc_jinja_fail(m, "out of host memory");
    block->older = m->blocks;
    m->blocks = block;
    m->unused = block->bytes;
    m->block_end = block->bytes + bytes;
    m->bytes_left -= (int64_t)bytes;
}

void *llmc_jinja_allocate(jinja_machine *m, size_t count, size_t size) {
    if (count > INT32_MAX) llmc_jinja_fail(m, "it takes too much memory"); // lengths have 32 bits
    size_t bytes = (size_t)llmc_round_up((int64_t)(count * size), 8);
    if (!m->blocks || bytes > (size_t)(m->block_end - m->unused)) {
        add_block(m, bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES);
    }
    m->unused += bytes;
    return m->unused - bytes;
}

void llmc_jinja_rewind(jinja_machine *m, const jinja_machine *earlier) {
    while (m->blocks != earlier->blocks) {
        jinja_block *older = m->blocks->older;
        free(m->blocks);
        m->blocks = older;
    }
    m->unused = earlier->unused;
    m->block_end = earlier->block_end;
    m->bytes_left = earlier->bytes_left;
    m->steps_left = earlier->steps_left;
}

void llmc_jinja_free(jinja_machine *m) { llmc_jinja_rewind(m, &(jinja_machine){0}); }
