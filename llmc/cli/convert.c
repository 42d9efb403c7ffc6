// llmc convert: between Hugging Face folders and llm.c's model files, a tensor at a time.
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "llmc/api/bundle.h"
#include "llmc/base/common.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/base/staging.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/options.h"
#include "llmc/cli/output.h"
#include "llmc/cli/process.h"
#include "llmc/io/model_source.h"
#include "llmc/io/peft.h"

enum { KEEP_DTYPE, TO_FP32, TO_BF16 };

typedef struct settings {
    int dtype;
    const char *tokenizer;
} settings;

static const llmc_option OPTIONS[] = {
    {NULL, "--dtype", LLMC_CHOICE(settings, dtype, "same|fp32|bf16"), "same",
     "the type of the weights written; fp16 goes into a .bin as fp32"},
    {NULL, "--tokenizer", LLMC_TEXT(settings, tokenizer, "PATH"), NULL,
     "a tokenizer, its folder or a hub name, in place of the source's"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .usage = "llmc convert [FLAGS] SOURCE DESTINATION",
    .summary = "Rewrites a model. SOURCE is a Hugging Face folder, a hub name in the local cache,\n"
               "a run folder or an llm.c model file. A DESTINATION that ends in .bin is an llm.c\n"
               "model file, and any other a Hugging Face folder. Nothing is overwritten.\n"
               "A LoRA adapter is merged into its base.",
    .groups = {{"Flags", OPTIONS, 0}},
    .fewest_operands = 2,
    .most_operands = 2,
};

// ---- The destination

#define SET_NAME "model"

// A folder with one of these names would pass for a file of a format that llmc does not write.
static llmc_status check_format(const char *destination, llmc_error *error) {
    static const char *const OTHER_FORMATS[] = {".safetensors", ".pt", ".pth", ".ckpt", ".onnx"};
    const char *extension = strrchr(llmc_path_name(destination), '.');
    if (!extension || llmc_is_folder(destination)) return LLMC_OK;
    LLMC_REQUIRE(strcasecmp(extension, ".gguf") != 0, error,
                 "%s: llmc does not write GGUF. Convert to a FOLDER, or take a run's `latest`, "
                 "then run llama.cpp's `convert_hf_to_gguf.py FOLDER --outfile %s`, or `ollama "
                 "create` with a Modelfile that says `FROM FOLDER`",
                 destination, destination);
    for (size_t i = 0; i < LLMC_COUNT(OTHER_FORMATS); i++) {
        LLMC_REQUIRE(strcasecmp(extension, OTHER_FORMATS[i]) != 0, error,
                     "%s: llmc writes no single %s file: name a folder, which gets config.json "
                     "and model.safetensors",
                     destination, extension);
    }
    return LLMC_OK;
}

static llmc_status refuse_entry(void *user, const char *folder, const char *name,
                                llmc_error *error) {
    (void)user;
    if (llmc_is_staging_name(name, SET_NAME)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: already holds %s; name a new or empty folder",
                     folder, name);
}

static llmc_status check_vacant(const llmc_staging *staging, llmc_error *error) {
    const char *path = staging->destination;
    if (staging->is_set) return llmc_list_folder(path, refuse_entry, NULL, error);
    if (!llmc_exists(path)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: already exists; remove it or choose another name",
                     path);
}

// A folder that exists is filled, not replaced: it keeps its permissions, and it may be a link or a
// mount point. config.json arrives last, so the folder is no model until it is whole.
static llmc_status open_destination(llmc_staging *staging, char *destination, llmc_error *error) {
    LLMC_REQUIRE(destination[0], error, "the destination's name is empty");
    LLMC_TRY(check_format(destination, error));
    for (size_t end = strlen(destination); end > 1 && destination[end - 1] == '/'; end--) {
        destination[end - 1] = '\0';
    }
    if (llmc_is_folder(destination) && !llmc_ends_with(destination, ".bin")) {
        LLMC_TRY(llmc_staging_open_set(staging, destination, SET_NAME, "config.json", error));
    } else {
        char folder[LLMC_PATH_BYTES];
        LLMC_TRY(llmc_path_parent(folder, destination, error));
        LLMC_TRY(llmc_make_folder(folder, error));
        LLMC_TRY(llmc_staging_open(staging, destination, error));
    }
    return check_vacant(staging, error);
}

static llmc_status write_whole(llmc_staging *staging, bool is_legacy, const llmc_export *model,
                               llmc_error *error) {
    LLMC_TRY(is_legacy ? llmc_write_legacy_model(staging->draft, model, error)
                       : llmc_write_model_folder(staging->draft, model, error));
    LLMC_TRY(check_vacant(staging, error)); // again, since the write may have taken minutes
    return llmc_staging_publish(staging, error);
}

// ---- The model

static llmc_status convert(const settings *s, llmc_model_source *source,
                           llmc_companions *companions, char *destination, llmc_staging *staging,
                           llmc_error *error) {
    LLMC_REQUIRE(source->has_weights, error, "%s: is a shape alone, with no weights to convert",
                 source->path);
    LLMC_TRY(open_destination(staging, destination, error));
    bool is_legacy = llmc_ends_with(destination, ".bin");
    LLMC_REQUIRE(!is_legacy || !s->tokenizer, error, "--tokenizer: a .bin file holds no tokenizer");

    if (!is_legacy) LLMC_TRY(llmc_companions_gather(companions, source, s->tokenizer, error));

    if (source->config.lora_rank) LLMC_TRY(llmc_peft_merge(source, error));
    if (source->base.has_vision_tower) llmc_print_notice(LLMC_VISION_NOTICE);
    llmc_export model = {&source->config, source->weights, source->dtype, &source->tokens,
                         .companions = companions};
    if (s->dtype == TO_FP32 || (is_legacy && model.dtype == LLMC_F16)) model.dtype = LLMC_F32;
    if (s->dtype == TO_BF16) model.dtype = LLMC_BF16;
    LLMC_TRY(write_whole(staging, is_legacy, &model, error));
    llmc_print_escaped(stderr, "wrote %s: %s, %lld parameters in %s\n", destination,
                       llmc_family_name(source->config.family),
                       (long long)llmc_parameter_count(&source->config),
                       llmc_dtype_name(model.dtype));
    return LLMC_OK;
}

int llmc_convert_command(int argc, char **argv) {
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    static llmc_staging staging;
    llmc_abandon_on_signal(&staging);
    llmc_error error;
    llmc_bundle bundle = {0};
    llmc_status status =
        llmc_open_model(&bundle.checkpoint, arguments.operands[0], llmc_print_notice, &error);
    if (status == LLMC_OK) {
        status = convert(&s, &bundle.checkpoint.source, &bundle.companions, arguments.operands[1],
                         &staging, &error);
    }
    llmc_staging_close(&staging);
    llmc_bundle_clear(&bundle);
    return llmc_exit_status(status, &error);
}
