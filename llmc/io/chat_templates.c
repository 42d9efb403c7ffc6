#include "llmc/io/chat_templates.h"

#include <stdlib.h>
#include <string.h>

#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/io/json.h"

#define KEY "chat_template"
#define EXTENSION ".jinja"
#define MAX_BYTES (16 * LLMC_MIB) // of one template, and of those before it together

static void write_entry(llmc_buffer *list, const char *name, size_t name_bytes, const char *text,
                        size_t text_bytes) {
    llmc_buffer_printf(list, "%s\n    {\"name\": ", list->size ? "," : "");
    llmc_json_write_string(list, name, name_bytes);
    llmc_buffer_printf(list, ", \"template\": ");
    llmc_json_write_string(list, text, text_bytes);
    llmc_buffer_printf(list, "}");
}

static llmc_status add_file(void *user, const char *folder, const char *name, llmc_error *error) {
    llmc_buffer *list = user;
    if (!llmc_ends_with(name, EXTENSION)) return LLMC_OK;
    if (list->size > MAX_BYTES) {
        return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is over the limit of 16 MiB", folder);
    }
    char path[LLMC_PATH_BYTES], *text;
    size_t size;
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    LLMC_TRY(llmc_read_file(path, MAX_BYTES, &text, &size, error));
    write_entry(list, name, strlen(name) - strlen(EXTENSION), text, size);
    free(text);
    return llmc_buffer_status(list, error);
}

static llmc_status put_in_config(llmc_buffer *config, const char *folder, const llmc_buffer *list,
                                 llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, "tokenizer_config.json", error));
    llmc_json_document old = {0};
    llmc_status status = config->bytes
                             ? llmc_json_parse_file(&old, config->bytes, config->size, path, error)
                             : LLMC_OK;
    if (status == LLMC_OK) {
        config->size = 0;
        llmc_buffer_printf(config, "{\n  \"" KEY "\": [%s\n  ]", list->bytes);
        llmc_json_write_other_members(config, old.root, KEY);
        status = llmc_buffer_status(config, error);
    }
    llmc_json_free(&old);
    return status;
}

llmc_status llmc_fold_chat_templates(const char *folder, llmc_buffer *config, llmc_buffer *template,
                                     llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, "additional_chat_templates", error));
    if (!llmc_is_folder(path)) return LLMC_OK;
    llmc_buffer list = {0};
    llmc_status status = llmc_list_folder(path, add_file, &list, error);
    if (status == LLMC_OK && list.size > 0) {
        if (template->bytes) {
            write_entry(&list, "default", strlen("default"), template->bytes, template->size);
        }
        llmc_buffer_free(template);
        status = llmc_buffer_status(&list, error);
        if (status == LLMC_OK) status = put_in_config(config, folder, &list, error);
    }
    llmc_buffer_free(&list);
    return status;
}
