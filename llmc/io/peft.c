#include "llmc/io/peft.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/io/huggingface.h"
#include "llmc/io/safetensors.h"

// PEFT warns of a key that it does not know, so ours are in the metadata of the weights.
#define BASE_HASH_KEY "llmc_base_hash"
#define SOFTCAP_KEY "llmc_logit_softcap"

#define MERGE_ADVICE                                                                               \
    "Merge this adapter with PEFT's merge_and_unload(), and save the model to a new folder"

// ---- Writing

// Other tools know a module by its last part, which only GPT-2's c_proj shares. One that some
// blocks lack goes by its path in each of the others.
static void write_targets(llmc_buffer *out, const llmc_config *config, const llmc_lora_base *base) {
    llmc_module module;
    for (int64_t i = 0, written = 0; llmc_module_at(config, i, &module); i++) {
        if (!llmc_is_target(config, &module)) continue;
        llmc_module_name path = llmc_module_path(config, base, &module);
        const char *name = module.block < 0 ? module.name : path.text;
        if (module.block >= 0 && llmc_blocks_with_target(config, module) == config->layers) {
            if (module.block > 0) continue;
            name = llmc_ends_with(name, ".c_proj") ? module.name : strchr(module.name, '.') + 1;
        }
        llmc_buffer_printf(out, "%s\"%s\"", written++ ? ", " : "", name);
    }
}

llmc_status llmc_peft_write_config(const char *folder, const llmc_export *model,
                                   llmc_buffer *metadata, llmc_error *error) {
    const llmc_config *config = model->config;
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, LLMC_ADAPTER_CONFIG, error));
    llmc_buffer_printf(metadata, ",\"" BASE_HASH_KEY "\":\"%016" PRIx64 "\",\"" SOFTCAP_KEY "\":\"",
                       model->base->hash);
    llmc_json_write_number(metadata, config->softcap);
    llmc_buffer_printf(metadata, "\"");
    LLMC_TRY(llmc_buffer_status(metadata, error));

    llmc_buffer out = {0};
    llmc_buffer_printf(&out, "{\n  \"peft_type\": \"LORA\",\n  \"task_type\": \"CAUSAL_LM\",\n"
                             "  \"base_model_name_or_path\": ");
    llmc_json_write_string(&out, model->base->name, strlen(model->base->name));
    llmc_buffer_printf(&out, ",\n  \"r\": %" PRId64 ",\n  \"lora_alpha\": ", config->lora_rank);
    llmc_json_write_number(&out, config->lora_alpha);
    if (model->base->has_vision_tower) { // it has a q_proj too
        llmc_buffer_printf(&out, ",\n  \"exclude_modules\": \".*vision_tower.*\"");
    }
    llmc_buffer_printf(&out, ",\n  \"target_modules\": [");
    write_targets(&out, config, model->base);
    llmc_buffer_printf(&out, "],\n");
    if (config->lora_targets & LLMC_LORA_TIED_HEAD) {
        llmc_buffer_printf(&out, "  \"ensure_weight_tying\": true,\n");
    }
    bool is_transposed = llmc_family_of(config)->hf_naming->transposed &&
                         (config->lora_targets & LLMC_LORA_ALL_LINEAR);
    llmc_buffer_printf(&out,
                       "  \"lora_dropout\": 0.0,\n  \"bias\": \"none\",\n"
                       "  \"fan_in_fan_out\": %s,\n  \"use_rslora\": false\n}\n",
                       is_transposed ? "true" : "false");
    return llmc_buffer_save(&out, path, error);
}

// ---- Reading the config

// Whether a setting leaves y = x W^T + scale * x A^T B^T as it is. PEFT gains variants often, so a
// key that is not listed here must be off.
static bool is_plain_lora(const llmc_json *setting) {
    // clang-format off
    static const char *const ANY_VALUE[] = {
        "r", "lora_alpha", "use_rslora", "target_modules", "exclude_modules", "lora_dropout",
        "base_model_name_or_path", "fan_in_fan_out", "inference_mode", "auto_mapping",
        "peft_version", "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config",
        "eva_config", "ensure_weight_tying", "layers_to_transform"};
    static const char *const THESE_VALUES[][2] = {
        {"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"bias", "none"}, {"revision", "main"},
        {"init_lora_weights", "gaussian"}, {"init_lora_weights", "eva"},
        {"init_lora_weights", "orthogonal"}}; // the other initializations change the base
    // clang-format on
    for (size_t i = 0; i < LLMC_COUNT(ANY_VALUE); i++) {
        if (strcmp(setting->key, ANY_VALUE[i]) == 0) return true;
    }
    for (size_t i = 0; i < LLMC_COUNT(THESE_VALUES); i++) {
        if (strcmp(setting->key, THESE_VALUES[i][0]) != 0) continue;
        if (llmc_json_equals(setting, THESE_VALUES[i][1])) return true;
    }
    if (setting->type == LLMC_JSON_BOOL) {
        return !setting->boolean || strcmp(setting->key, "init_lora_weights") == 0;
    }
    return setting->type == LLMC_JSON_NULL || (llmc_json_is_container(setting) && !setting->length);
}

static llmc_status check_settings(const llmc_json *root, const char *path, llmc_error *error) {
    if (!llmc_json_get(root, "peft_type")) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: has no \"peft_type\"", path);
    }
    // The kind of adapter comes first, since its own settings would say less.
    const llmc_json *refused = llmc_json_get(root, "peft_type");
    if (is_plain_lora(refused)) {
        refused = llmc_json_first(root);
        while (refused && is_plain_lora(refused)) refused = llmc_json_next(refused);
    }
    if (!refused) return LLMC_OK;
    llmc_buffer value = {0};
    llmc_json_write_value(&value, refused);
    llmc_set_message(error,
                     "%s: \"%.100s\" is %.100s, and llmc computes plain LoRA alone. " MERGE_ADVICE,
                     path, refused->key, value.failed ? "set" : value.bytes);
    llmc_buffer_free(&value);
    return LLMC_ERROR_UNSUPPORTED;
}

// Free the document after a failure too. `path` gets the file's.
static llmc_status load_config(llmc_json_document *document, char *path, const char *folder,
                               llmc_error *error) {
    LLMC_TRY(llmc_path_join(path, folder, LLMC_ADAPTER_CONFIG, error));
    LLMC_TRY(llmc_json_load(document, path, LLMC_MIB, error));
    return check_settings(document->root, path, error);
}

llmc_status llmc_peft_base_name(char *name, const char *folder, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    llmc_json_document document = {0};
    llmc_status status = load_config(&document, path, folder, error);
    if (status == LLMC_OK) {
        const char *base =
            llmc_json_string(llmc_json_get(document.root, "base_model_name_or_path"), "");
        status = *base
                     ? llmc_path_format(name, error, "%s", base)
                     : LLMC_FAIL(error, LLMC_ERROR_DATA,
                                 "%s: needs \"base_model_name_or_path\", the model to adapt", path);
    }
    llmc_json_free(&document);
    return status;
}

// ---- Reading the weights

typedef struct adapter {
    llmc_config config;
    int64_t first_tensor;
    llmc_lora_base base_files;
    llmc_tensor_reader base;
    void (*close_base)(void *user);
    llmc_safetensors file;
} adapter;

// Elements [first, stop) of the transpose of a stored matrix.
static llmc_status read_transposed(const llmc_stored_tensor *stored, int64_t first, int64_t stop,
                                   float *values, llmc_error *error) {
    enum { BAND = 4096 };
    float band[BAND];
    int64_t columns = stored->shape[0], stop_row = llmc_ceil_div(stop, columns);
    for (int64_t row = first / columns; row < stop_row; row += BAND) {
        int64_t rows = llmc_min(BAND, stop_row - row);
        for (int64_t column = 0; column < columns; column++) {
            LLMC_TRY(
                llmc_safetensors_read(stored, column * stored->shape[1] + row, rows, band, error));
            for (int64_t i = 0, at = row * columns + column; i < rows; i++, at += columns) {
                if (at >= first && at < stop) values[at - first] = band[i];
            }
        }
    }
    return LLMC_OK;
}

static llmc_status read_weights(void *user, int64_t tensor, int64_t first, int64_t count,
                                float *values, llmc_error *error) {
    const adapter *own = user;
    if (tensor < own->first_tensor) {
        return own->base.read(own->base.user, tensor, first, count, values, error);
    }
    llmc_hf_pieces pieces = llmc_hf_pieces_of(&own->config, &own->base_files, tensor);
    for (const llmc_hf_piece *piece = pieces.at; piece < pieces.at + pieces.count; piece++) {
        int64_t from = llmc_max(first - piece->first, 0);
        int64_t stop = llmc_min(first + count - piece->first, piece->count);
        if (from >= stop) continue;
        const llmc_stored_tensor *stored = llmc_safetensors_find(&own->file, piece->name);
        float *to = values + (piece->first + from - first);
        LLMC_TRY(piece->transposed ? read_transposed(stored, from, stop, to, error)
                                   : llmc_safetensors_read(stored, from, stop - from, to, error));
    }
    return LLMC_OK;
}

static void close_weights(void *user) {
    adapter *own = user;
    if (own->close_base) own->close_base(own->base.user);
    llmc_safetensors_close(&own->file);
    free(own);
}

// PEFT's rule for a list: an item is the module's path or, if `by_end`, its last dotted parts.
static bool is_listed(const llmc_json *list, const char *path, bool by_end) {
    for (const llmc_json *item = llmc_json_first(list); item; item = llmc_json_next(item)) {
        const char *name = llmc_json_string(item, "");
        if (!llmc_ends_with(path, name)) continue;
        size_t start = strlen(path) - strlen(name);
        if (start == 0 || (by_end && path[start - 1] == '.')) return true;
    }
    return false;
}

static bool is_transformed(const llmc_json *layers, int64_t block) {
    if (llmc_json_is(layers, LLMC_JSON_NUMBER)) return llmc_json_integer(layers, -2) == block;
    for (const llmc_json *item = llmc_json_first(layers); item; item = llmc_json_next(item)) {
        if (llmc_json_integer(item, -2) == block) return true;
    }
    return !llmc_json_first(layers);
}

// Whether PEFT adapts a module. The config's lists say; a string in their place is a regular
// expression of Python's, for which the file's tensors speak.
static bool is_targeted(const adapter *own, const llmc_json *root, const llmc_module *module) {
    const llmc_json *targets = llmc_json_get(root, "target_modules");
    const llmc_json *excluded = llmc_json_get(root, "exclude_modules");
    llmc_module_name path = llmc_module_path(&own->config, &own->base_files, module);
    llmc_hf_piece a = llmc_peft_piece(&own->config, &own->base_files, module, true, 0);
    bool is_stored = llmc_safetensors_find(&own->file, a.name);
    // With this, PEFT adapts both ends of a tied model if either is named.
    if (module->block < 0 && llmc_json_bool(llmc_json_get(root, "ensure_weight_tying"), false)) {
        return is_stored;
    }
    if (is_listed(excluded, path.text, true)) return false;
    if (!llmc_json_is(targets, LLMC_JSON_ARRAY)) return is_stored;
    bool in_layers = is_transformed(llmc_json_get(root, "layers_to_transform"), module->block);
    return is_listed(targets, path.text, in_layers) &&
           (is_stored || !llmc_json_is(excluded, LLMC_JSON_STRING));
}

static void find_targets(adapter *own, const llmc_json *root) {
    llmc_clear_targets(&own->config);
    llmc_module module;
    for (int64_t i = 0; llmc_module_at(&own->config, i, &module); i++) {
        if (is_targeted(own, root, &module)) llmc_add_target(&own->config, &module);
    }
    if (llmc_json_bool(llmc_json_get(root, "ensure_weight_tying"), false)) {
        llmc_tie_adapters(&own->config);
    }
}

// The base may be at fault, so this is never LLMC_ERROR_DATA, which marks a checkpoint as damaged.
static llmc_status check_piece(const adapter *own, const llmc_hf_piece *piece, bool *used,
                               llmc_error *error) {
    const char *path = own->file.file.path;
    const llmc_stored_tensor *stored = llmc_safetensors_find(&own->file, piece->name);
    if (!stored) {
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: has no tensor \"%s\", which its target_modules and its base model "
                         "call for",
                         path, piece->name);
    }
    used[stored - own->file.tensors] = true;
    if (stored->is_float && stored->rank == 2 && stored->shape[0] == piece->shape[0] &&
        stored->shape[1] == piece->shape[1]) {
        return LLMC_OK;
    }
    return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                     "%s: tensor \"%s\" is not the [%" PRId64 ", %" PRId64 "] floats that \"r\" "
                     "and the base model call for",
                     path, piece->name, piece->shape[0], piece->shape[1]);
}

// A matrix is compared a piece at a time. The copy may have been rounded to a narrower type.
static llmc_status compare_copy(void *user, const float *values, int64_t first, int64_t count,
                                llmc_error *error) {
    const llmc_stored_tensor *copy = user;
    float *copied = malloc((size_t)count * sizeof *copied);
    if (!copied) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    llmc_status status = llmc_safetensors_read(copy, first, count, copied, error);
    for (int64_t i = 0; status == LLMC_OK && i < count; i++) {
        bool is_same = copied[i] == values[i] ||
                       copied[i] == llmc_from_bf16(llmc_to_bf16(values[i])) ||
                       copied[i] == llmc_from_f16(llmc_to_f16(values[i]));
        if (!is_same) status = LLMC_ERROR_UNSUPPORTED;
    }
    free(copied);
    return status;
}

// Beside an adapter on the embedding or the LM head, PEFT saves a copy of that matrix, which
// replaces the base's when it loads. So it must be the base's.
static llmc_status check_copy(const adapter *own, int layer, bool *used, llmc_error *error) {
    const llmc_config *config = &own->config;
    llmc_modules modules = llmc_modules_of(config, layer, -1);
    for (int is_wrapped = 0; is_wrapped < 2; is_wrapped++) {
        char name[128];
        snprintf(name, sizeof name, LLMC_PEFT_PREFIX "%s%s.weight",
                 llmc_module_path(config, &own->base_files, modules.at).text,
                 is_wrapped ? ".base_layer" : "");
        const llmc_stored_tensor *copy = llmc_safetensors_find(&own->file, name);
        if (!copy || !own->base.read) continue;
        used[copy - own->file.tensors] = true;
        int64_t count = config->vocabulary * config->width;
        llmc_tensor_role role =
            config->untied_head ? llmc_linear_layers[layer].weight : LLMC_TENSOR_TOKEN_EMBEDDING;
        llmc_status status = copy->is_float && copy->count == count
                                 ? llmc_stream_tensor(own->base, llmc_tensor_find(config, role, -1),
                                                      0, count, compare_copy, (void *)copy, error)
                                 : LLMC_ERROR_UNSUPPORTED;
        if (status == LLMC_OK) continue;
        if (status != LLMC_ERROR_UNSUPPORTED) return status;
        return LLMC_FAIL(error, status,
                         "%s: tensor \"%s\" replaces the base's matrix with another, as after "
                         "adding tokens, and llmc keeps the base as it is. " MERGE_ADVICE,
                         own->file.file.path, name);
    }
    return LLMC_OK;
}

static llmc_status check_tensors(const adapter *own, bool *used, llmc_error *error) {
    LLMC_TRY(check_copy(own, LLMC_EMBEDDING_LAYER, used, error));
    LLMC_TRY(check_copy(own, LLMC_HEAD_LAYER, used, error));
    for (int64_t tensor = own->first_tensor; tensor < llmc_tensor_count(&own->config); tensor++) {
        llmc_hf_pieces pieces = llmc_hf_pieces_of(&own->config, &own->base_files, tensor);
        for (int i = 0; i < pieces.count; i++)
            LLMC_TRY(check_piece(own, &pieces.at[i], used, error));
    }
    for (int64_t i = 0; i < own->file.count; i++) {
        if (used[i]) continue;
        return LLMC_FAIL(error, LLMC_ERROR_UNSUPPORTED,
                         "%s: llmc cannot apply tensor \"%.200s\": it is no A or B of a linear "
                         "layer or the token embedding that the config targets and the base has",
                         own->file.file.path, own->file.tensors[i].name);
    }
    if (own->config.lora_rank) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: holds no adapter", own->file.file.path);
}

static llmc_status read_settings(adapter *own, const llmc_json *root, const char *path,
                                 llmc_error *error) {
    llmc_config *config = &own->config;
    find_targets(own, root);
    if (!config->lora_targets) return LLMC_OK; // check_tensors names what the file holds instead
    const llmc_json *rank = llmc_json_get(root, "r"), *alpha = llmc_json_get(root, "lora_alpha");
    config->lora_rank = rank ? llmc_json_integer(rank, 0) : 8;
    config->lora_alpha = alpha ? llmc_json_number(alpha, 0) : 8;
    if (config->lora_rank <= 0 || config->lora_alpha <= 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA,
                         "%s: \"r\" and \"lora_alpha\" must be numbers above 0", path);
    }
    // rsLoRA's scale is alpha / sqrt(r).
    if (llmc_json_bool(llmc_json_get(root, "use_rslora"), false)) {
        config->lora_alpha *= sqrt((double)config->lora_rank);
    }
    if (llmc_config_complete(config, error) == LLMC_OK) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: %s", path, llmc_message(error));
}

static llmc_status read_metadata(adapter *own, llmc_lora_base *base, llmc_error *error) {
    const llmc_json *metadata = llmc_json_get(own->file.header.root, "__metadata__");
    base->hash = strtoull(llmc_json_string(llmc_json_get(metadata, BASE_HASH_KEY), "0"), NULL, 16);
    const char *softcap = llmc_json_string(llmc_json_get(metadata, SOFTCAP_KEY), NULL);
    if (!softcap) return LLMC_OK;
    llmc_json_document number = {0};
    llmc_status status =
        llmc_json_parse(&number, softcap, strlen(softcap), own->file.file.path, 1, error);
    if (status == LLMC_OK) own->config.softcap = llmc_json_number(number.root, -1);
    llmc_json_free(&number);
    return status;
}

static llmc_status open_adapter(adapter *own, llmc_model_source *source, const char *folder,
                                llmc_json_document *document, llmc_error *error) {
    char path[LLMC_PATH_BYTES], weights[LLMC_PATH_BYTES];
    if (!llmc_has_file(folder, LLMC_ADAPTER_WEIGHTS) &&
        llmc_has_file(folder, "adapter_model.bin")) {
        return LLMC_FAIL(
            error, LLMC_ERROR_UNSUPPORTED,
            "%s: its weights are a PyTorch pickle (adapter_model.bin), which llmc does "
            "not read; save them as safetensors",
            folder);
    }
    LLMC_TRY(load_config(document, path, folder, error));
    LLMC_TRY(llmc_path_join(weights, folder, LLMC_ADAPTER_WEIGHTS, error));
    LLMC_TRY(llmc_safetensors_open(&own->file, weights, error));
    LLMC_TRY(read_metadata(own, &source->base, error));
    LLMC_TRY(read_settings(own, document->root, path, error));
    bool *used = calloc((size_t)own->file.count + 1, sizeof *used);
    if (!used) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "%s: out of memory", folder);
    llmc_status status = check_tensors(own, used, error);
    free(used);
    LLMC_TRY(status);

    source->config = own->config;
    for (int64_t i = 0; i < own->file.count; i++) {
        if (own->file.tensors[i].dtype != source->dtype) source->dtype = LLMC_F32;
    }
    double dropout = llmc_json_number(llmc_json_get(document->root, "lora_dropout"), 0);
    if (dropout != 0) {
        snprintf(
            source->notice, sizeof source->notice,
            "the adapter's config asks for dropout (lora_dropout %g), which llmc does not apply",
            dropout);
    }
    return LLMC_OK;
}

llmc_status llmc_peft_open(llmc_model_source *source, const char *folder, llmc_error *error) {
    adapter *own = calloc(1, sizeof *own);
    if (!own) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of host memory");
    own->config = source->config;
    own->first_tensor = llmc_tensor_count(&source->config);
    own->base_files = source->base;
    own->base = source->weights;
    own->close_base = source->close_weights;
    source->weights = (llmc_tensor_reader){read_weights, own};
    source->close_weights = close_weights;
    llmc_json_document document = {0};
    llmc_status status = open_adapter(own, source, folder, &document, error);
    llmc_json_free(&document);
    return status;
}
