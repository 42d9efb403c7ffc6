// MPI and NCCL are loaded when a group needs them, so that one build runs with and without them,
// and a process that has its own copy keeps using that.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/parallel/transport.h"

llmc_status llmc_load_library(const char *variable, const char *const *names,
                              const llmc_symbol *symbols, llmc_error *error) {
    const char *chosen[] = {getenv(variable), NULL};
    if (chosen[0] && *chosen[0]) names = chosen;
    void *library = NULL;
    // Open MPI's plug-ins look for its symbols among the global ones.
    for (; *names && !library; names++) library = dlopen(*names, RTLD_NOW | RTLD_GLOBAL);
    if (!library) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "%s: install it, or set %s to its path",
                         dlerror(), variable);
    }
    for (; symbols->name; symbols++) {
        void *found = dlsym(library, symbols->name);
        if (!found) return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "%s", dlerror());
        memcpy(symbols->address, (const void *)&found, sizeof found);
    }
    return LLMC_OK;
}
