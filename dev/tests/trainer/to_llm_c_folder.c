// to_llm_c_folder CHECKPOINT FOLDER: writes a GPT-2 checkpoint as llm.c's model and state files.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmc/base/error.h"
#include "llmc/checkpoint/checkpoint.h"
#include "llmc/io/legacy.h"

typedef struct conversion {
    llmc_checkpoint checkpoint;
    llmc_device *device;
    llmc_model *model;
    llmc_tensor_state state;
    llmc_buffer state_file;
} conversion;

static llmc_status read_state(void *user, int64_t tensor, int64_t first, int64_t count,
                              float *values, llmc_error *error) {
    conversion *job = user;
    return llmc_model_read(job->model, job->state, tensor, first, count, values, error);
}

// The state file's arrays are laid out as a model file's body, so each is written as one first.
static llmc_status add_array(conversion *job, llmc_tensor_state state, const char *model_path,
                             llmc_error *error) {
    job->state = state;
    llmc_export model = {llmc_model_config(job->model), {read_state, job}, .dtype = LLMC_F32};
    LLMC_TRY(llmc_write_legacy_model(model_path, &model, error));
    char *bytes;
    size_t size, header = sizeof(llmc_legacy_header);
    LLMC_TRY(llmc_read_file(model_path, SIZE_MAX - 1, &bytes, &size, error));
    llmc_buffer_append(&job->state_file, bytes + header, size - header);
    free(bytes);
    return LLMC_OK;
}

static llmc_status convert(conversion *job, const char *from, const char *to, llmc_error *error) {
    LLMC_TRY(llmc_checkpoint_open(&job->checkpoint, from, error));
    LLMC_TRY(llmc_cpu_open(NULL, &job->device, error));
    LLMC_TRY(
        llmc_model_create(job->device, &job->checkpoint.source.config, NULL, &job->model, error));
    LLMC_TRY(llmc_checkpoint_load(&job->checkpoint, job->model, error));

    int32_t step = (int32_t)job->checkpoint.state.step;
    // One process, with master weights.
    llmc_legacy_header header = {{LLMC_LEGACY_STATE_MAGIC, 1, [2] = 1, [4] = 1, [10] = step}};
    llmc_buffer_append(&job->state_file, &header, sizeof header);
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_make_folder(to, error));
    LLMC_TRY(llmc_path_format(path, error, "%s/model_%08" PRId32 ".bin", to, step));
    LLMC_TRY(add_array(job, LLMC_STATE_FIRST_MOMENT, path, error));
    LLMC_TRY(add_array(job, LLMC_STATE_SECOND_MOMENT, path, error));
    LLMC_TRY(add_array(job, LLMC_STATE_WEIGHT, path, error));
    LLMC_TRY(llmc_path_format(path, error, "%s/state_%08" PRId32 "_00000.bin", to, step));
    LLMC_TRY(llmc_buffer_save(&job->state_file, path, error));
    LLMC_TRY(llmc_path_format(path, error, "%s/DONE_%08" PRId32, to, step));
    return llmc_write_file(path, "", 0, error);
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    conversion job = {0};
    llmc_error error;
    llmc_status status = convert(&job, argv[1], argv[2], &error);
    if (status != LLMC_OK) fprintf(stderr, "%s\n", error.message);
    llmc_buffer_free(&job.state_file);
    llmc_model_destroy(job.model);
    llmc_device_close(job.device);
    llmc_checkpoint_close(&job.checkpoint);
    return status != LLMC_OK;
}
