#include "llmc/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { LARGEST_STRUCT_BYTES = 4096 };

void llmc_set_message(llmc_error *error, const char *format, ...) {
    if (!error) return;
    llmc_error fresh = {{0}};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
}

static size_t stated_size(const void *sized, size_t first_size) {
    size_t size;
    memcpy(&size, sized, sizeof size);
    return size ? size : first_size;
}

llmc_status llmc_import_sized(void *ours, size_t our_size, size_t first_size, const void *theirs,
                              const char *name, llmc_error *error) {
    memset(ours, 0, our_size);
    if (theirs) {
        size_t size = stated_size(theirs, first_size);
        LLMC_REQUIRE(size >= sizeof size && size <= LARGEST_STRUCT_BYTES, error,
                     "%s->size is %zu: set it to the size of the struct", name, size);
        for (size_t i = our_size; i < size; i++) {
            LLMC_REQUIRE(((const char *)theirs)[i] == 0, error,
                         "%s sets a field that this version of llmc does not know", name);
        }
        memcpy(ours, theirs, size < our_size ? size : our_size);
    }
    memcpy(ours, &our_size, sizeof our_size);
    return LLMC_OK;
}

void llmc_export_sized(void *theirs, const void *ours, size_t our_size, size_t first_size) {
    size_t size = stated_size(theirs, first_size);
    if (size > our_size) size = our_size;
    if (size <= sizeof size) return;
    memcpy((char *)theirs + sizeof size, (const char *)ours + sizeof size, size - sizeof size);
}
