// A model with an adapter, read as a plain one whose matrices have the adapter added.
#include <stdlib.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/io/peft.h"

typedef struct merger {
    llmc_config config, merged;
    llmc_tensor_reader apart; // the base's tensors and the adapter's
    void (*close_apart)(void *user);
    int64_t held_a; // the number of the A that was read last, or -1; its B is the next
    float *a, *b;
} merger;

// values += scale * B A, in fp32, for elements [first, stop) of a matrix with that many columns.
static void add_product(const llmc_config *config, const llmc_modules *modules, const float *a,
                        const float *b, int64_t columns, int64_t first, int64_t stop,
                        float *values) {
    int64_t rank = config->lora_rank;
    float scale = (float)(config->lora_alpha / (double)rank);
    for (const llmc_module *module = modules->at; module < modules->at + modules->count; module++) {
        int64_t first_row = llmc_max(module->first_row, first / columns);
        int64_t stop_row = llmc_min(module->first_row + module->rows, llmc_ceil_div(stop, columns));
#pragma omp parallel for if (stop - first > 1 << 16)
        for (int64_t row = first_row; row < stop_row; row++) {
            int64_t start = row * columns;
            int64_t from = llmc_max(first - start, 0), to = llmc_min(stop - start, columns);
            for (int64_t k = 0; k < rank; k++) {
                float factor = scale * b[(row - module->first_row) * rank + k];
                for (int64_t i = from; i < to; i++)
                    values[start - first + i] += factor * a[k * columns + i];
            }
        }
        a += rank * columns;
        b += module->rows * rank;
    }
}

static llmc_status read_whole(merger *own, int64_t tensor, float **values, llmc_error *error) {
    llmc_tensor_info info = {.size = sizeof info};
    LLMC_TRY(llmc_tensor_describe(&own->config, tensor, &info, error));
    free(*values);
    *values = calloc((size_t)(info.rows * info.columns), sizeof **values);
    if (!*values) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    return own->apart.read(own->apart.user, tensor, 0, info.rows * info.columns, *values, error);
}

static llmc_status read_merged(void *user, int64_t tensor, int64_t first, int64_t count,
                               float *values, llmc_error *error) {
    merger *own = user;
    const llmc_config *config = &own->config;
    llmc_tensor_info info = {.size = sizeof info};
    LLMC_TRY(llmc_tensor_describe(&own->merged, tensor, &info, error));
    bool is_new_head = info.role == LLMC_TENSOR_HEAD && !config->untied_head;
    int64_t in_base =
        llmc_tensor_find(config, is_new_head ? LLMC_TENSOR_TOKEN_EMBEDDING : info.role, info.layer);
    LLMC_TRY(own->apart.read(own->apart.user, in_base, first, count, values, error));

    int layer = llmc_linear_layer_of(info.role);
    int64_t a = layer < 0 ? -1 : llmc_tensor_find(config, llmc_linear_layers[layer].a, info.layer);
    if (a < 0) return LLMC_OK;
    if (a != own->held_a) {
        own->held_a = -1;
        LLMC_TRY(read_whole(own, a, &own->a, error));
        LLMC_TRY(read_whole(own, a + 1, &own->b, error));
        own->held_a = a;
    }
    llmc_modules modules = llmc_adapted_modules(config, layer, info.layer);
    add_product(config, &modules, own->a, own->b, info.columns, first, first + count, values);
    return LLMC_OK;
}

static void close_merged(void *user) {
    merger *own = user;
    own->close_apart(own->apart.user);
    free(own->a);
    free(own->b);
    free(own);
}

llmc_status llmc_peft_merge(llmc_model_source *source, llmc_error *error) {
    LLMC_TRY(llmc_source_check_base(source, error));
    merger *own = malloc(sizeof *own);
    if (!own) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    *own = (merger){source->config, llmc_without_adapter(source->config), source->weights,
                    source->close_weights, .held_a = -1};
    // Unless they share an adapter, the two ends of a tied model now differ.
    uint32_t targets = source->config.lora_targets;
    own->merged.untied_head |=
        (targets & (LLMC_LORA_EMBEDDING | LLMC_LORA_HEAD)) && !(targets & LLMC_LORA_TIED_HEAD);
    source->config = own->merged;
    source->weights = (llmc_tensor_reader){read_merged, own};
    source->close_weights = close_merged;
    for (int32_t i = 0; i < source->generation_tokens.eos_count; i++) {
        llmc_add_end_token(&source->tokens, source->generation_tokens.eos[i]);
    }
    return LLMC_OK;
}
