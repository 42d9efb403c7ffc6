// What the commands ask of their own process: its standard streams, its signals and its memory.
#ifndef LLMC_CLI_PROCESS_H
#define LLMC_CLI_PROCESS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct llmc_staging;

// Call it before any file is opened. It fills each of the descriptors 0 to 2 that is closed, so
// that no file takes its number and gets what is printed. Using one still fails.
void llmc_reserve_standard_streams(void);
// For a command whose result is files: a closed pipe or a file-size limit fails a write, where it
// would end the process.
void llmc_survive_failed_writes(void);

// From now on, SIGINT, SIGTERM and SIGHUP remove the draft of `staging`, which is static and may
// still be closed, before they end the process. It calls llmc_survive_failed_writes too.
void llmc_abandon_on_signal(struct llmc_staging *staging);

// The most memory that this process has had resident; 0 if it is not known.
uint64_t llmc_peak_host_bytes(void);

#ifdef __cplusplus
}
#endif
#endif
