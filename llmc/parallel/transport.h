// The table that carries collectives between ranks: NCCL for GPUs; MPI, TCP or files for the host.
#ifndef LLMC_PARALLEL_TRANSPORT_H
#define LLMC_PARALLEL_TRANSPORT_H

#include "llmc/llmc.h"

#ifdef __cplusplus
extern "C" {
#endif

// All work in place. A chunk is `count` elements, and rank r's is the r-th in `data`.
typedef enum llmc_collective_kind {
    LLMC_ALL_REDUCE,     // one chunk: every rank gets the sum
    LLMC_REDUCE,         // one chunk: the root gets the sum
    LLMC_BROADCAST,      // one chunk: every rank gets the root's
    LLMC_REDUCE_SCATTER, // a chunk for each rank, which gets the sum of that chunk
    LLMC_ALL_GATHER,     // a chunk for each rank, which every rank gets
} llmc_collective_kind;

typedef struct llmc_collective {
    llmc_collective_kind kind;
    void *data;
    int64_t count;
    size_t element_bytes; // sums are of fp32, or on a GPU of bf16
    int32_t root;
} llmc_collective;

typedef struct llmc_backlog {
    int64_t started, finished; // collectives on the device
    const char *fault;         // NULL unless a link has failed
} llmc_backlog;

// A transport's own struct starts with this one.
typedef struct llmc_transport llmc_transport;
struct llmc_transport {
    int32_t rank, ranks;
    // Asynchronous: waits for the work already in `stream` and for earlier collectives, and
    // overlaps with the stream's later work.
    llmc_status (*start)(llmc_transport *, const llmc_collective *, void *stream, llmc_error *);
    // These two are NULL where `start` also finishes. The first makes `stream` wait for all that
    // was started. The second is called from another thread.
    llmc_status (*join)(llmc_transport *, void *stream, llmc_error *);
    llmc_backlog (*backlog)(llmc_transport *);
    // `together`: all ranks are closing, so it may wait for them. Otherwise it aborts.
    void (*close)(llmc_transport *, bool together);
};

// Each takes completed options, and sets `*opened` as soon as there is something to close.
llmc_status llmc_mpi_open(const llmc_group_options *options, llmc_transport **opened,
                          llmc_error *error);
llmc_status llmc_tcp_open(const llmc_group_options *options, llmc_transport **opened,
                          llmc_error *error);
llmc_status llmc_folder_open(const llmc_group_options *options, llmc_transport **opened,
                             llmc_error *error);
// In llmc/cuda/. `host` broadcasts NCCL's unique id, and is not needed afterwards.
llmc_status llmc_nccl_open(llmc_device *device, llmc_transport *host, llmc_transport **opened,
                           llmc_error *error);

// Any collective, for a host transport that has only an all-gather.
typedef llmc_status llmc_all_gather_function(llmc_transport *, char *all, size_t chunk_bytes,
                                             llmc_error *);
llmc_status llmc_run_by_all_gather(llmc_transport *transport, llmc_all_gather_function *all_gather,
                                   const llmc_collective *op, llmc_error *error);

typedef struct llmc_symbol {
    const char *name;
    void *address; // of the pointer to set
} llmc_symbol;

// Loads the library that $`variable` names, or else the first of `names` that there is, and fills
// in the functions. It stays loaded, since it may keep threads.
llmc_status llmc_load_library(const char *variable, const char *const *names,
                              const llmc_symbol *symbols, llmc_error *error);

#ifdef __cplusplus
}
#endif
#endif
