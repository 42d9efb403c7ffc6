// The input stands in turn for each file that only checkpoints have, in a folder that is otherwise
// sound and whose checksums match, and then for a log. Run it from the repository's root.
#include "dev/fuzz/fuzz.h"
#include "llmc/base/common.h"
#include "llmc/checkpoint/checkpoint.h"
#include "llmc/checkpoint/checksums.h"
#include "llmc/checkpoint/log.h"
#include "llmc/cli/train_flags.h"
#include "llmc/data/corpus.h"

#define SOUND_CHECKPOINT "dev/fuzz/seeds/checkpoint"

static llmc_checkpoint checkpoint;
static llmc_device *device;
static llmc_model *model;
static llmc_corpus *corpus;

static void restore(const char *name) {
    char path[LLMC_PATH_BYTES], *bytes;
    size_t size;
    FUZZ_REQUIRE(llmc_path_join(path, SOUND_CHECKPOINT, name, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_read_file(path, LLMC_MIB, &bytes, &size, NULL) == LLMC_OK);
    fuzz_file(name, bytes, size);
    free(bytes);
}

static void set_up(void) {
    restore("config.json");
    restore("model.safetensors");
    restore("optimizer.safetensors");
    restore("trainer.json");
    FUZZ_REQUIRE(llmc_checkpoint_open(&checkpoint, SOUND_CHECKPOINT, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_cpu_open(NULL, &device, NULL) == LLMC_OK);
    FUZZ_REQUIRE(llmc_model_create(device, &checkpoint.source.config, NULL, &model, NULL) ==
                 LLMC_OK);
    llmc_checkpoint_close(&checkpoint);
    llmc_corpus_options options = {.vocabulary = LLMC_BYTE_VOCABULARY};
    FUZZ_REQUIRE(llmc_corpus_from_text("text", "abc", 3, &options, &corpus, NULL) == LLMC_OK);
}

static void remove_file(const char *name) {
    FUZZ_REQUIRE(llmc_remove(fuzz_file(name, "", 0), NULL) == LLMC_OK);
}

static void resume(void) {
    if (llmc_checkpoint_open(&checkpoint, fuzz_folder(), NULL) != LLMC_OK) return;
    FUZZ_REQUIRE(checkpoint.state.step >= 0 && checkpoint.state.position >= 0);
    llmc_corpus_compare(corpus, checkpoint.state.fingerprint, &(llmc_error){""});
    llmc_window_add(&checkpoint.state.losses, 1);
    llmc_train_flags flags = {.folder = "run"};
    llmc_recall_train_flags(&flags, &checkpoint.state.settings, &(llmc_error){""});
    llmc_checkpoint_load(&checkpoint, model, NULL);
    llmc_checkpoint_close(&checkpoint);
}

static void resume_with(const char *name, const uint8_t *data, size_t size) {
    fuzz_file(name, data, size);
    remove_file(LLMC_CHECKSUMS_FILE);
    FUZZ_REQUIRE(llmc_checksums_write(fuzz_folder(), "trainer.json", NULL) == LLMC_OK);
    resume();
    restore(name);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!model) set_up();
    resume_with("trainer.json", data, size);
    resume_with("optimizer.safetensors", data, size);
    fuzz_file(LLMC_CHECKSUMS_FILE, data, size);
    resume();

    llmc_log log = {0};
    fuzz_file("main.log", data, size);
    FUZZ_REQUIRE(llmc_log_open(&log, fuzz_folder(), 5, NULL) == LLMC_OK);
    llmc_log_close(&log);
    return 0;
}
