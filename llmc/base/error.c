#include "llmc/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "llmc/base/utf8.h"

void llmc_set_message(llmc_error *error, const char *format, ...) {
    if (!error) return;
    llmc_error fresh = {{0}};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = (llmc_error){{0}};
    llmc_utf8_escape(error->message, sizeof error->message, fresh.message, strlen(fresh.message));
}

llmc_status llmc_check_size(const size_t *stated, size_t size, const char *name,
                            llmc_error *error) {
    LLMC_REQUIRE(!stated || *stated == size || *stated == 0, error,
                 "%s->size is %zu, but the struct has %zu bytes: set it with sizeof, and compile "
                 "against this version's header",
                 name, *stated, size);
    return LLMC_OK;
}

llmc_status llmc_import(void *ours, const void *theirs, size_t size, const char *name,
                        llmc_error *error) {
    LLMC_TRY(llmc_check_size(theirs, size, name, error));
    memset(ours, 0, size);
    if (theirs) memcpy(ours, theirs, size);
    memcpy(ours, &size, sizeof size);
    return LLMC_OK;
}
