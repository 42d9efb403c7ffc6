#include "llmc/checkpoint/saver.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/backend.h"
#include "llmc/base/clock.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/parallel/group.h"

static const llmc_tensor_state SAVED_STATES[] = {LLMC_STATE_WEIGHT, LLMC_STATE_FIRST_MOMENT,
                                                 LLMC_STATE_SECOND_MOMENT};
enum { STATES = LLMC_COUNT(SAVED_STATES) };

struct llmc_saver {
    llmc_saver_options options;
    llmc_notice *notice;
    llmc_group *group;
    llmc_checkpoint_contents contents;
    float *snapshot; // NULL when saves stream from the device

    pthread_t thread;
    bool has_thread;
    atomic_bool written; // the thread has set the next two, and is ending
    llmc_status status;
    llmc_error error;

    int64_t tensors;
    int64_t starts[]; // [saved states, tensors], and the end: where each lies in the snapshot
};

// ---- Reading a model that ranks share: rank 0 announces each read, and the others join in.

typedef struct read_request {
    int64_t state, tensor, first, count; // a count of -1 ends the save's reads
} read_request;

static llmc_status read_model(const llmc_saver *saver, llmc_tensor_state state, int64_t tensor,
                              int64_t first, int64_t count, float *values, llmc_error *error) {
    read_request request = {state, tensor, first, count};
    LLMC_TRY(llmc_group_broadcast(saver->group, 0, &request, sizeof request, error));
    return llmc_model_read(saver->options.model, state, tensor, first, count, values, error);
}

static llmc_status end_reads(const llmc_saver *saver, llmc_error *error) {
    read_request request = {.count = -1};
    return llmc_group_broadcast(saver->group, 0, &request, sizeof request, error);
}

static llmc_status follow_reads(const llmc_saver *saver, llmc_error *error) {
    for (;;) {
        read_request request = {0};
        LLMC_TRY(llmc_group_broadcast(saver->group, 0, &request, sizeof request, error));
        if (request.count < 0) return LLMC_OK;
        LLMC_TRY(llmc_model_read(saver->options.model, (llmc_tensor_state)request.state,
                                 request.tensor, request.first, request.count, NULL, error));
    }
}

// ---- The host's copy

static float *in_snapshot(const llmc_saver *saver, llmc_tensor_state state, int64_t tensor) {
    int64_t index = 0;
    while (index + 1 < STATES && SAVED_STATES[index] != state) index++;
    return saver->snapshot + saver->starts[index * saver->tensors + tensor];
}

static llmc_status read_state(void *user, llmc_tensor_state state, int64_t tensor, int64_t first,
                              int64_t count, float *values, llmc_error *error) {
    const llmc_saver *saver = user;
    if (!saver->snapshot) return read_model(saver, state, tensor, first, count, values, error);
    memcpy(values, in_snapshot(saver, state, tensor) + first, (size_t)count * sizeof *values);
    return LLMC_OK;
}

static llmc_status take_snapshot(llmc_saver *saver, llmc_error *error) {
    for (int64_t i = 0; i < STATES * saver->tensors; i++) {
        if (saver->starts[i + 1] == saver->starts[i]) continue;
        LLMC_TRY(read_model(saver, SAVED_STATES[i / saver->tensors], i % saver->tensors, 0,
                            saver->starts[i + 1] - saver->starts[i],
                            saver->snapshot + saver->starts[i], error));
    }
    return LLMC_OK;
}

// Pinned memory cannot be paged out, so it may take only half of what the host has free.
static bool host_has_room(uint64_t bytes) {
    llmc_device *host;
    if (llmc_cpu_open(NULL, &host, NULL) != LLMC_OK) return false;
    llmc_device_info info = {.size = sizeof info};
    bool known = llmc_device_describe(host, &info, NULL) == LLMC_OK;
    llmc_device_close(host);
    return known && bytes <= info.free_bytes / 2;
}

static void reserve_snapshot(llmc_saver *saver) {
    llmc_device *device = saver->options.device;
    uint64_t bytes = sizeof(float) * (uint64_t)saver->starts[STATES * saver->tensors];
    void *memory;
    if (host_has_room(bytes) &&
        device->backend->allocate_host(device, bytes, &memory, NULL) == LLMC_OK) {
        saver->snapshot = memory;
        // Unpinned pages exist only once touched, which would slow the first save.
        if (device->info.kind == LLMC_DEVICE_CPU) memset(memory, 0, bytes);
    } else {
        saver->notice(
            "the host has no room for a copy of the model, so training waits for each save");
    }
}

// ---- Writing

static void *write_checkpoint(void *user) {
    llmc_saver *saver = user;
    const llmc_saver_options *options = &saver->options;
    llmc_error *error = &saver->error;
    int64_t step = saver->contents.state.step;
    llmc_status status = options->log ? llmc_log_sync(options->log, error) : LLMC_OK;
    if (status == LLMC_OK) status = llmc_run_add(options->folder, &saver->contents, error);
    if (status == LLMC_OK) {
        status = llmc_run_prune(options->folder, &options->retention, saver->notice, error);
    } else {
        llmc_set_message(error, "the checkpoint of step %" PRId64 " was not saved: %s", step,
                         error->message);
    }
    saver->status = status;
    atomic_store(&saver->written, true);
    return NULL;
}

static llmc_status start_writing(llmc_saver *saver, const llmc_trainer_state *state,
                                 llmc_error *error) {
    saver->contents.state = *state;
    saver->contents.state.optimizer = llmc_model_settings(saver->options.model)->optimizer;
    saver->contents.state.recipe = llmc_model_settings(saver->options.model)->recipe;
    atomic_store(&saver->written, false);
    if (saver->snapshot) {
        LLMC_TRY(take_snapshot(saver, error));
        saver->has_thread = pthread_create(&saver->thread, NULL, write_checkpoint, saver) == 0;
    }
    if (!saver->has_thread) write_checkpoint(saver);
    return LLMC_OK;
}

llmc_status llmc_saver_start(llmc_saver *saver, const llmc_trainer_state *state,
                             llmc_error *error) {
    LLMC_TRY(llmc_saver_wait(saver, error));
    if (llmc_group_rank(saver->group) == 0) {
        LLMC_TRY(start_writing(saver, state, error));
        LLMC_TRY(end_reads(saver, error));
    } else {
        LLMC_TRY(follow_reads(saver, error));
    }
    return llmc_saver_poll(saver, error);
}

llmc_status llmc_saver_poll(llmc_saver *saver, llmc_error *error) {
    llmc_status status = atomic_load(&saver->written) ? llmc_saver_finish(saver, error) : LLMC_OK;
    return llmc_group_agree(saver->group, status, error);
}

llmc_status llmc_saver_wait(llmc_saver *saver, llmc_error *error) {
    // Rank 0 keeps answering during a long write, so that the others do not take it for lost.
    for (double writing = saver->group != NULL; writing > 0;) {
        writing = saver->has_thread && !atomic_load(&saver->written);
        LLMC_TRY(llmc_group_sum(saver->group, &writing, 1, error));
        if (writing > 0) llmc_sleep(0.01);
    }
    return llmc_group_agree(saver->group, llmc_saver_finish(saver, error), error);
}

llmc_status llmc_saver_finish(llmc_saver *saver, llmc_error *error) {
    if (saver->has_thread) pthread_join(saver->thread, NULL);
    saver->has_thread = false;
    if (saver->status == LLMC_OK) return LLMC_OK;
    return LLMC_FAIL(error, saver->status, "%s", saver->error.message);
}

static void find_starts(llmc_saver *saver) {
    llmc_optimizer optimizer = llmc_model_settings(saver->options.model)->optimizer;
    for (int64_t i = 0; i < STATES * saver->tensors; i++) {
        int64_t count = llmc_saved_elements(saver->contents.config, optimizer,
                                            SAVED_STATES[i / saver->tensors], i % saver->tensors);
        saver->starts[i + 1] = saver->starts[i] + count;
    }
}

llmc_status llmc_saver_create(const llmc_saver_options *options, llmc_notice *notice,
                              llmc_saver **saver, llmc_error *error) {
    const llmc_config *config = llmc_model_config(options->model);
    const llmc_lora_base *base = llmc_model_base(options->model);
    LLMC_REQUIRE(!config->lora_rank || base->name[0], error,
                 "an adapter's checkpoint names its base, and this model's base is in no file: "
                 "load it with llmc_model_load, and leave it as it is");
    int64_t tensors = llmc_tensor_count(config);
    llmc_saver *made =
        calloc(1, sizeof *made + (size_t)(STATES * tensors + 1) * sizeof *made->starts);
    if (!made) return LLMC_NO_MEMORY(error);
    made->options = *options;
    made->notice = notice;
    made->group = llmc_model_settings(options->model)->group;
    made->contents = (llmc_checkpoint_contents){.config = config,
                                                .tokens = options->tokens,
                                                .companions = options->companions,
                                                .base = base,
                                                .read = read_state,
                                                .user = made};
    made->tensors = tensors;
    find_starts(made);
    // Offloaded state fills the host already, and is written from where it is.
    bool copies =
        options->retention.every > 0 && !llmc_model_settings(options->model)->offload_optimizer;
    if (copies && llmc_group_rank(made->group) == 0) reserve_snapshot(made);
    *saver = made;
    return LLMC_OK;
}

void llmc_saver_destroy(llmc_saver *saver) {
    if (!saver) return;
    llmc_saver_finish(saver, NULL);
    llmc_device *device = saver->options.device;
    if (saver->snapshot) device->backend->free_host(device, saver->snapshot);
    free(saver);
}
