// llm.c's model and optimizer files, against their layout spelled out a second time.
#include <math.h>

#include "dev/tests/scratch.h"
#include "llmc/base/common.h"
#include "llmc/io/model_source.h"

enum { V = 5, PADDED = 128, T = 3, L = 2, C = 4, STEP = 7 };

static llmc_error error;
static llmc_model *model;

static const struct {
    llmc_tensor_role role;
    int layers, size;
} LAYOUT[] = {
    {LLMC_TENSOR_TOKEN_EMBEDDING, 1, (PADDED * C)},
    {LLMC_TENSOR_POSITION_EMBEDDING, 1, (T * C)},
    {LLMC_TENSOR_ATTENTION_NORM_WEIGHT, L, C},
    {LLMC_TENSOR_ATTENTION_NORM_BIAS, L, C},
    {LLMC_TENSOR_QKV_WEIGHT, L, (3 * C * C)},
    {LLMC_TENSOR_QKV_BIAS, L, 3 * C},
    {LLMC_TENSOR_ATTENTION_OUT_WEIGHT, L, (C * C)},
    {LLMC_TENSOR_ATTENTION_OUT_BIAS, L, C},
    {LLMC_TENSOR_MLP_NORM_WEIGHT, L, C},
    {LLMC_TENSOR_MLP_NORM_BIAS, L, C},
    {LLMC_TENSOR_MLP_UP_WEIGHT, L, (4 * C * C)},
    {LLMC_TENSOR_MLP_UP_BIAS, L, 4 * C},
    {LLMC_TENSOR_MLP_DOWN_WEIGHT, L, (4 * C * C)},
    {LLMC_TENSOR_MLP_DOWN_BIAS, L, C},
    {LLMC_TENSOR_FINAL_NORM_WEIGHT, 1, C},
    {LLMC_TENSOR_FINAL_NORM_BIAS, 1, C},
};

// Different for every element of every array.
static float value_of(int array, llmc_tensor_role role, int64_t layer, int index) {
    return (float)(((array * 20 + (int)role) * L + llmc_max(layer, 0)) * 1000 + index + 1);
}

static void append_array(llmc_buffer *out, int array, int part, int parts, float padding) {
    for (size_t t = 0; t < LLMC_COUNT(LAYOUT); t++) {
        int share = LAYOUT[t].size / parts;
        for (int i = 0; i < LAYOUT[t].layers * share; i++) {
            int index = part * share + i % share;
            bool is_padding = t == 0 && index >= V * C;
            float value = is_padding ? padding : value_of(array, LAYOUT[t].role, i / share, index);
            llmc_buffer_append(out, &value, sizeof value);
        }
    }
}

static bool holds_array(llmc_tensor_state state, int array) {
    const llmc_config *config = llmc_model_config(model);
    for (int64_t tensor = 0; tensor < llmc_tensor_count(config); tensor++) {
        llmc_tensor_info info = {0};
        float values[4 * C * C];
        CHECK_OK(llmc_tensor_describe(config, tensor, &info, &error));
        CHECK_OK(
            llmc_model_read(model, state, tensor, 0, info.rows * info.columns, values, &error));
        for (int i = 0; i < info.rows * info.columns; i++) {
            CHECK(values[i] == value_of(array, info.role, info.layer, i));
        }
    }
    return true;
}

static llmc_buffer model_bytes(float padding) {
    llmc_buffer out = {0};
    llmc_buffer_append(&out, (int32_t[256]){20240326, 3, T, V, L, 2, C, PADDED}, 1024);
    append_array(&out, 0, 0, 1, padding);
    return out;
}

static llmc_status save_and_load(llmc_buffer bytes) {
    llmc_model_source source = {0};
    llmc_status status = llmc_buffer_save(&bytes, "model_00000007.bin", &error);
    if (status == LLMC_OK) status = llmc_source_open(&source, "model_00000007.bin", &error);
    if (status == LLMC_OK) status = llmc_source_load(&source, model, &error);
    llmc_source_close(&source);
    return status;
}

static bool padding_is_dropped_and_written_as_zeros(void) {
    CHECK_OK(save_and_load(model_bytes(NAN)));
    CHECK(holds_array(LLMC_STATE_WEIGHT, 0));
    llmc_export weights = {.config = llmc_model_config(model),
                           .weights = llmc_model_weights(model)};
    CHECK_OK(llmc_write_legacy_model("again.bin", &weights, &error));
    char *bytes;
    size_t size;
    CHECK_OK(llmc_read_file("again.bin", LLMC_MIB, &bytes, &size, &error));
    llmc_buffer wanted = model_bytes(0);
    bool same = size == wanted.size && memcmp(bytes, wanted.bytes, size) == 0;
    free(bytes);
    llmc_buffer_free(&wanted);
    return same;
}

static bool damaged_models_are_refused(void) {
    static const struct {
        int word;
        int32_t value;
        const char *message;
    } cases[] = {
        {0, 20240520, "is not an llm.c GPT-2 model file: it is a token shard"},
        {0, 0x58454c4c, "it is a token shard"},
        {0, 20240803, "use the model's Hugging Face folder"},
        {1, 1, "version 1"},
        {2, T + 1, "is cut short"},
        {2, T - 1, "is too long"},
        {4, -1, "header is damaged"},
        {5, 0, "header is damaged"},
        {6, INT32_MAX - 1, "header is damaged"},
        {7, V - 1, "header is damaged"},
        {7, INT32_MAX, "is cut short"},
        {256, 0x7f800000, "token_embedding holds a value that is not finite"},
    };
    for (size_t i = 0; i < LLMC_COUNT(cases); i++) {
        llmc_buffer bytes = model_bytes(0);
        memcpy(bytes.bytes + 4 * cases[i].word, &cases[i].value, 4);
        CHECK_FAILS(save_and_load(bytes), LLMC_ERROR_DATA, cases[i].message);
    }
    return true;
}

static bool save_state(int ranks, bool sharded, bool has_master, bool has_order) {
    for (int rank = 0; rank < ranks; rank++) {
        llmc_buffer out = {0};
        int32_t header[256] = {20240527, 1, ranks, rank, has_master, has_order, [10] = STEP};
        llmc_buffer_append(&out, header, sizeof header);
        for (int array = 1; array <= 2 + has_master; array++) {
            append_array(&out, array, sharded ? rank : 0, sharded ? ranks : 1, NAN);
        }
        // Orders of 1 shard and of 2 batches, then the generator.
        static const int32_t order[7 + 630] = {1, 0, 0, 2, 0, 1, 0};
        if (has_order) llmc_buffer_append(&out, order, sizeof order);
        char path[64];
        snprintf(path, sizeof path, "state_%08d_%05d.bin", STEP, rank);
        CHECK_OK(llmc_buffer_save(&out, path, &error));
    }
    return true;
}

static bool states_load_whole_or_sharded(void) {
    for (int variant = 0; variant < 16; variant++) {
        bool has_master = variant & 4;
        CHECK_OK(save_and_load(model_bytes(0)));
        CHECK(save_state(variant & 1 ? 4 : 1, variant & 2, has_master, variant & 8));
        CHECK_OK(llmc_legacy_load_state(".", STEP, model, &error));
        CHECK(holds_array(LLMC_STATE_FIRST_MOMENT, 1) && holds_array(LLMC_STATE_SECOND_MOMENT, 2));
        CHECK(holds_array(LLMC_STATE_WEIGHT, has_master ? 3 : 0));
    }
    return true;
}

static bool damaged_states_are_refused(void) {
    CHECK_OK(save_and_load(model_bytes(0)));
    CHECK(save_state(2, true, true, true) && truncate("state_00000007_00001.bin", 2000) == 0);
    CHECK_FAILS(llmc_legacy_load_state(".", STEP, model, &error), LLMC_ERROR_DATA,
                "00001.bin: is cut short");
    CHECK(rename("state_00000007_00001.bin", "state_00000007_00000.bin") == 0);
    CHECK_FAILS(llmc_legacy_load_state(".", STEP, model, &error), LLMC_ERROR_DATA, "rank 1 of 2");
    return true;
}

static int tests(void) {
    return RUN(padding_is_dropped_and_written_as_zeros) + RUN(damaged_models_are_refused) +
           RUN(states_load_whole_or_sharded) + RUN(damaged_states_are_refused);
}

int main(void) {
    llmc_device *cpu = NULL;
    llmc_config config = {.vocabulary = V, .max_length = T, .layers = L, .width = C, .heads = 2};
    int failed = llmc_cpu_open(NULL, &cpu, NULL) != LLMC_OK ||
                 llmc_model_create(cpu, &config, NULL, &model, NULL) != LLMC_OK ||
                 run_in_scratch_folder(tests);
    llmc_model_destroy(model);
    llmc_device_close(cpu);
    return failed;
}
