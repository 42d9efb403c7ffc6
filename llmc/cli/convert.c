// llmc convert: between Hugging Face folders and llm.c's model files, a tensor at a time.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "llmc/api/bundle.h"
#include "llmc/base/dtype.h"
#include "llmc/base/error.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/options.h"
#include "llmc/cli/output.h"
#include "llmc/io/model_source.h"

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
               "model file, and any other a Hugging Face folder. Nothing is overwritten.",
    .groups = {{"Flags", OPTIONS, 0}},
    .fewest_operands = 2,
    .most_operands = 2,
};

static llmc_status refuse_entry(void *user, const char *folder, const char *name,
                                llmc_error *error) {
    (void)user;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: already holds %s; name a new or empty folder",
                     folder, name);
}

static llmc_status check_vacant(const char *path, bool is_legacy, llmc_error *error) {
    if (!is_legacy && llmc_is_folder(path)) {
        return llmc_list_folder(path, refuse_entry, NULL, error);
    }
    if (access(path, F_OK) != 0) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE, "%s: already exists; remove it or choose another name",
                     path);
}

// Under a temporary name, so that a destination that exists is whole.
static llmc_status write_whole(const char *destination, bool is_legacy, const llmc_export *model,
                               llmc_error *error) {
    char folder[LLMC_PATH_BYTES], temporary[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_parent(folder, destination, error));
    LLMC_TRY(llmc_make_folder(folder, error));
    LLMC_TRY(llmc_path_format(temporary, error, "%s.%ld.tmp", destination, (long)getpid()));
    llmc_status status = is_legacy ? llmc_write_legacy_model(temporary, model, error)
                                   : llmc_write_model_folder(temporary, model, error);
    if (status == LLMC_OK) status = llmc_rename(temporary, destination, error);
    if (status != LLMC_OK) llmc_remove(temporary, NULL);
    return status;
}

static llmc_status convert(const settings *s, const llmc_model_source *source,
                           llmc_companions *companions, char *destination, llmc_error *error) {
    for (size_t end = strlen(destination); end > 1 && destination[end - 1] == '/'; end--) {
        destination[end - 1] = '\0';
    }
    bool is_legacy = llmc_ends_with(destination, ".bin");
    LLMC_REQUIRE(destination[0], error, "the destination's name is empty");
    LLMC_REQUIRE(source->has_weights, error, "%s: is a shape alone, with no weights to convert",
                 source->path);
    LLMC_REQUIRE(!is_legacy || !s->tokenizer, error, "--tokenizer: a .bin file holds no tokenizer");
    LLMC_TRY(check_vacant(destination, is_legacy, error));

    if (!is_legacy) LLMC_TRY(llmc_companions_gather(companions, source, s->tokenizer, error));

    llmc_export model = {&source->config, source->weights, source->dtype, &source->tokens,
                         companions};
    if (s->dtype == TO_FP32 || (is_legacy && model.dtype == LLMC_F16)) model.dtype = LLMC_F32;
    if (s->dtype == TO_BF16) model.dtype = LLMC_BF16;
    LLMC_TRY(write_whole(destination, is_legacy, &model, error));
    fprintf(stderr, "wrote %s: %s, %lld parameters in %s\n", destination,
            llmc_family_name(source->config.family),
            (long long)llmc_parameter_count(&source->config), llmc_dtype_name(model.dtype));
    return LLMC_OK;
}

int llmc_convert_command(int argc, char **argv) {
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    llmc_error error;
    llmc_bundle bundle = {0};
    llmc_status status =
        llmc_open_model(&bundle.checkpoint, arguments.operands[0], llmc_print_notice, &error);
    if (status == LLMC_OK) {
        status = convert(&s, &bundle.checkpoint.source, &bundle.companions, arguments.operands[1],
                         &error);
    }
    llmc_bundle_clear(&bundle);
    return llmc_exit_status(status, &error);
}
