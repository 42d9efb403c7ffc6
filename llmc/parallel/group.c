#include "llmc/parallel/group.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/backend.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/parallel/watchdog.h"

enum { STAGING_BYTES = 8 << 20, DEFAULT_TIMEOUT_SECONDS = 600 };

struct llmc_group {
    llmc_device *device;
    llmc_transport *transport;
    llmc_watchdog watchdog;
    void *staging;  // on the device, for the host's values
    double *values; // [ranks, LLMC_MAX_SUMS]
    bool broken;
    llmc_error cause;
};

int32_t llmc_group_rank(const llmc_group *group) { return group ? group->transport->rank : 0; }

int32_t llmc_group_ranks(const llmc_group *group) { return group ? group->transport->ranks : 1; }

// ---- The device's memory

static llmc_status link_status(const llmc_group *group, llmc_error *error) {
    if (!group->broken) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "%s", group->cause.message);
}

llmc_status llmc_group_start(llmc_group *group, llmc_collective op, void *stream,
                             llmc_error *error) {
    llmc_transport *transport = group->transport;
    if (!group->broken && op.count > 0) {
        llmc_watchdog_tick(&group->watchdog);
        group->broken = transport->start(transport, &op, stream, &group->cause) != LLMC_OK;
        llmc_watchdog_tick(&group->watchdog);
    }
    return link_status(group, error);
}

llmc_status llmc_group_join(llmc_group *group, void *stream, llmc_error *error) {
    llmc_transport *transport = group->transport;
    if (!group->broken && transport->join) {
        llmc_watchdog_tick(&group->watchdog);
        group->broken = transport->join(transport, stream, &group->cause) != LLMC_OK;
        llmc_watchdog_tick(&group->watchdog);
    }
    return link_status(group, error);
}

llmc_status llmc_group_run(llmc_group *group, llmc_collective op, void *stream, llmc_error *error) {
    LLMC_TRY(llmc_group_start(group, op, stream, error));
    return llmc_group_join(group, stream, error);
}

static llmc_context context_of(const llmc_group *group, void *stream) {
    return (llmc_context){.size = sizeof(llmc_context), .device = group->device, .stream = stream};
}

llmc_status llmc_group_fetch(llmc_group *group, int32_t root, void *to, const void *from,
                             size_t bytes, void *stream, llmc_error *error) {
    const llmc_backend *backend = group->device->backend;
    llmc_context context = context_of(group, stream);
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        int64_t chunk = llmc_min(STAGING_BYTES, (int64_t)(bytes - done));
        void *data = root == llmc_group_rank(group) ? (char *)from + done : group->staging;
        LLMC_TRY(llmc_group_run(group, (llmc_collective){LLMC_BROADCAST, data, chunk, 1, root},
                                stream, error));
        LLMC_TRY(to ? backend->download(&context, (char *)to + done, data, (size_t)chunk, error)
                    : backend->synchronize(&context, error));
    }
    return LLMC_OK;
}

// ---- The host's memory

llmc_status llmc_group_broadcast(llmc_group *group, int32_t root, void *data, size_t bytes,
                                 llmc_error *error) {
    if (!group) return LLMC_OK;
    llmc_context context = context_of(group, NULL);
    for (size_t done = 0; done < bytes; done += STAGING_BYTES) {
        size_t chunk = (size_t)llmc_min(STAGING_BYTES, (int64_t)(bytes - done));
        char *at = (char *)data + done;
        if (root == llmc_group_rank(group)) {
            LLMC_TRY(group->device->backend->upload(&context, group->staging, at, chunk, error));
        }
        LLMC_TRY(llmc_group_fetch(group, root, at, group->staging, chunk, NULL, error));
    }
    return LLMC_OK;
}

llmc_status llmc_group_all_gather(llmc_group *group, void *all, size_t bytes, llmc_error *error) {
    if (!group) return LLMC_OK;
    size_t ranks = (size_t)llmc_group_ranks(group), own = (size_t)llmc_group_rank(group) * bytes;
    if (ranks * bytes > STAGING_BYTES) {
        for (size_t root = 0; root < ranks; root++) {
            LLMC_TRY(llmc_group_broadcast(group, (int32_t)root, (char *)all + root * bytes, bytes,
                                          error));
        }
        return LLMC_OK;
    }
    const llmc_backend *backend = group->device->backend;
    llmc_context context = context_of(group, NULL);
    llmc_collective op = {LLMC_ALL_GATHER, group->staging, (int64_t)bytes, .element_bytes = 1};
    LLMC_TRY(backend->upload(&context, (char *)op.data + own, (char *)all + own, bytes, error));
    LLMC_TRY(llmc_group_run(group, op, NULL, error));
    return backend->download(&context, all, op.data, ranks * bytes, error);
}

// Leaves every rank's values in group->values, as [ranks, count].
static llmc_status gather_values(llmc_group *group, const double *values, int64_t count,
                                 llmc_error *error) {
    size_t bytes = (size_t)count * sizeof *values;
    memcpy(group->values + llmc_group_rank(group) * count, values, bytes);
    return llmc_group_all_gather(group, group->values, bytes, error);
}

llmc_status llmc_group_sum(llmc_group *group, double *values, int count, llmc_error *error) {
    if (!group) return LLMC_OK;
    LLMC_TRY(gather_values(group, values, count, error));
    memset(values, 0, (size_t)count * sizeof *values);
    for (int i = 0; i < llmc_group_ranks(group) * count; i++) values[i % count] += group->values[i];
    return LLMC_OK;
}

llmc_status llmc_group_agree(llmc_group *group, llmc_status status, llmc_error *error) {
    if (!group) return status;
    llmc_error cause = {""};
    if (status != LLMC_OK && error) cause = *error;
    llmc_status shared = gather_values(group, &(double){status}, 1, status ? NULL : error);
    if (shared != LLMC_OK) return shared;
    for (int32_t rank = 0; rank < llmc_group_ranks(group); rank++) {
        if (group->values[rank] == LLMC_OK) continue;
        LLMC_TRY(llmc_group_broadcast(group, rank, &cause, sizeof cause, error));
        return LLMC_FAIL(error, (llmc_status)group->values[rank], "rank %d: %.1000s", (int)rank,
                         cause.message);
    }
    return LLMC_OK;
}

// ---- Opening and closing

static llmc_status complete(llmc_group_options *options, llmc_error *error) {
    if (options->timeout_seconds == 0) options->timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
    LLMC_REQUIRE(options->rank >= 0 && options->rank < options->ranks &&
                     options->ranks <= LLMC_MAX_RANKS,
                 error, "there is no rank %d of %d: ranks count from 0, and a group has 1 to %d",
                 (int)options->rank, (int)options->ranks, LLMC_MAX_RANKS);
    LLMC_REQUIRE((unsigned)options->meeting <= LLMC_MEET_IN_FOLDER, error, "unknown meeting %d",
                 (int)options->meeting);
    LLMC_REQUIRE(options->meeting == LLMC_MEET_BY_MPI || (options->place && *options->place), error,
                 "a rendezvous by TCP or in a folder needs a place");
    LLMC_REQUIRE(options->timeout_seconds > 0 && isfinite(options->timeout_seconds), error,
                 "timeout_seconds is %g; it must be finite and above 0", options->timeout_seconds);
    return LLMC_OK;
}

static llmc_status check_kinds(llmc_group *group, llmc_error *error) {
    llmc_transport *host = group->transport;
    double *kinds = group->values;
    kinds[host->rank] = group->device->info.kind;
    llmc_collective op = {LLMC_ALL_GATHER, kinds, sizeof *kinds, .element_bytes = 1};
    LLMC_TRY(host->start(host, &op, NULL, error));
    for (int32_t rank = 1; rank < host->ranks; rank++) {
        LLMC_REQUIRE(kinds[rank] == kinds[0], error,
                     "of ranks 0 and %d, one has a GPU and the other has not", (int)rank);
    }
    return LLMC_OK;
}

static llmc_status open_host_transport(const llmc_group_options *options, llmc_transport **opened,
                                       llmc_error *error) {
    switch (options->meeting) {
    case LLMC_MEET_BY_MPI: return llmc_mpi_open(options, opened, error);
    case LLMC_MEET_BY_TCP: return llmc_tcp_open(options, opened, error);
    default: return llmc_folder_open(options, opened, error);
    }
}

static llmc_status rendezvous(llmc_group *group, const llmc_group_options *options,
                              llmc_error *error) {
    LLMC_TRY(open_host_transport(options, &group->transport, error));
    LLMC_TRY(check_kinds(group, error));
    if (group->device->info.kind == LLMC_DEVICE_CPU) return LLMC_OK;
    llmc_transport *host = group->transport;
    group->transport = NULL;
    llmc_status status = llmc_nccl_open(group->device, host, &group->transport, error);
    host->close(host, status == LLMC_OK);
    return status;
}

static llmc_status run_each_collective(llmc_group *group, void *data, int64_t bytes,
                                       llmc_error *error) {
    for (llmc_collective_kind kind = LLMC_ALL_REDUCE; kind <= LLMC_ALL_GATHER; kind++) {
        llmc_collective op = {kind, data, bytes / (int64_t)sizeof(float),
                              .element_bytes = sizeof(float)};
        if (kind == LLMC_REDUCE_SCATTER || kind == LLMC_ALL_GATHER) {
            op.count /= llmc_group_ranks(group);
        }
        LLMC_TRY(llmc_group_run(group, op, NULL, error));
    }
    return LLMC_OK;
}

// NCCL chooses an algorithm by a collective's kind and size, and takes GPU memory for each at its
// first use. Using them now leaves that memory out of what the model's plan counts as free.
static llmc_status warm_up_nccl(llmc_group *group, llmc_error *error) {
    enum { SMALLEST = 2 << 10, LARGEST = 64 << 20 };
    const llmc_backend *backend = group->device->backend;
    llmc_context context = context_of(group, NULL);
    void *data = NULL;
    llmc_status status = backend->allocate(group->device, LARGEST, &data, error);
    if (status == LLMC_OK) status = backend->set_bytes(&context, data, 0, LARGEST, error);
    status = llmc_group_agree(group, status, error);
    for (int64_t bytes = SMALLEST; bytes <= LARGEST && status == LLMC_OK; bytes *= 8) {
        status = run_each_collective(group, data, bytes, error);
    }
    if (status == LLMC_OK) status = backend->synchronize(&context, error);
    if (data) backend->free(group->device, data);
    return status;
}

static llmc_status build(llmc_group *group, const llmc_group_options *options, llmc_error *error) {
    llmc_device *device = group->device;
    LLMC_TRY(llmc_watchdog_start(&group->watchdog, options, error));
    group->values = calloc((size_t)options->ranks * LLMC_MAX_SUMS, sizeof *group->values);
    if (!group->values) return LLMC_NO_MEMORY(error);
    LLMC_TRY(device->backend->allocate(device, STAGING_BYTES, &group->staging, error));
    llmc_watchdog_tick(&group->watchdog);
    llmc_status status = rendezvous(group, options, error);
    llmc_watchdog_tick(&group->watchdog);
    LLMC_TRY(status);
    llmc_watchdog_follow(&group->watchdog, group->transport);
    if (device->info.kind == LLMC_DEVICE_CUDA) return warm_up_nccl(group, error);
    return llmc_group_agree(group, LLMC_OK, error);
}

llmc_status llmc_group_open(llmc_device *device, const llmc_group_options *options,
                            llmc_group **group, llmc_error *error) {
    LLMC_REQUIRE(device && options && group, error, "device, options or group is NULL");
    *group = NULL;
    llmc_group_options own;
    LLMC_TRY(LLMC_IMPORT(&own, options, error));
    LLMC_TRY(complete(&own, error));
    llmc_group *made = calloc(1, sizeof *made);
    if (!made) return LLMC_NO_MEMORY(error);
    made->device = device;
    llmc_status status = build(made, &own, error);
    if (status == LLMC_OK) {
        *group = made;
    } else {
        made->broken = true;
        llmc_group_close(made);
    }
    return status;
}

void llmc_group_close(llmc_group *group) {
    if (!group) return;
    llmc_watchdog_follow(&group->watchdog, NULL);
    llmc_watchdog_tick(&group->watchdog);
    if (group->transport) group->transport->close(group->transport, !group->broken);
    llmc_watchdog_stop(&group->watchdog);
    if (group->staging) group->device->backend->free(group->device, group->staging);
    free(group->values);
    free(group);
}
