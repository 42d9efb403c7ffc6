// All-or-nothing output. It is written under a hidden name beside its destination, and renamed into
// place once it is whole. A lock keeps a second process out, and opening clears whatever a killed
// one left. For a destination NAME, the hidden names are:
//   .NAME.llmc-lock     locked from open to close
//   .NAME.llmc-draft    the output, while it is written
//   .NAME.llmc-commit   a whole set of files, while they are moved into their folder
#ifndef LLMC_BASE_STAGING_H
#define LLMC_BASE_STAGING_H

#include <stdatomic.h>

#include "llmc/base/file.h"

// Zeroed, it is closed.
typedef struct llmc_staging {
    char draft[LLMC_PATH_BYTES];       // where the caller writes
    char destination[LLMC_PATH_BYTES]; // of a set, its folder
    bool is_set;
    char commit[LLMC_PATH_BYTES]; // of a set alone, as is the next
    const char *last;
    llmc_file lock;
    atomic_bool is_busy; // another thread may call llmc_staging_abandon
} llmc_staging;

// For one file or folder, which the caller makes at `draft`. The destination's folder exists.
llmc_status llmc_staging_open(llmc_staging *staging, const char *destination, llmc_error *error);
// For a set of files that go into `folder`, which is made if need be. The caller writes them in the
// folder `draft`, under their final names. `name` tells the set from others in the folder, and the
// file named `last`, if any, arrives last. A set that a killed process had committed is completed.
llmc_status llmc_staging_open_set(llmc_staging *staging, const char *folder, const char *name,
                                  const char *last, llmc_error *error);
// Has the set delete the folder's file `name` when it is published.
llmc_status llmc_staging_delete(llmc_staging *staging, const char *name, llmc_error *error);

// Moves the draft, which the caller has synced, into place. A file that takes the place of another
// gets its permissions.
llmc_status llmc_staging_publish(llmc_staging *staging, llmc_error *error);
// Removes what was not published, and unlocks. Accepts a closed staging.
void llmc_staging_close(llmc_staging *staging);
// The same from another thread, which then ends the process. It lets a publish in progress finish,
// and makes later calls wait for ever.
void llmc_staging_abandon(llmc_staging *staging);

// For readers: whether the folder holds part of a new set, and perhaps part of the old one. That
// lasts a moment, or after a kill until the set is opened again.
bool llmc_set_is_half_published(const char *folder, const char *name);
// Whether a folder's entry is one of the hidden names for `name`.
bool llmc_is_staging_name(const char *entry, const char *name);

// Writes a whole file in this way. Where `path` is a link, its target is replaced.
llmc_status llmc_replace_file(const char *path, const void *bytes, size_t size, llmc_error *error);

#endif
