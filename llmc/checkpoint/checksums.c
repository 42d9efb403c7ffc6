#include "llmc/checkpoint/checksums.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/buffer.h"
#include "llmc/base/common.h"
#include "llmc/base/error.h"
#include "llmc/base/xxh64.h"

enum { DIGITS = 16, NAME_COLUMN = DIGITS + 2, LONGEST_LIST = 4096 };

typedef struct listing {
    llmc_buffer lines;
    const char *left_out;
} listing;

static llmc_status add_line(void *user, const char *folder, const char *name, llmc_error *error) {
    listing *list = user;
    if (strcmp(name, list->left_out) == 0) return LLMC_OK;
    char path[LLMC_PATH_BYTES];
    uint64_t checksum;
    LLMC_TRY(llmc_path_join(path, folder, name, error));
    LLMC_TRY(llmc_xxh64_file(path, 0, &checksum, error));
    llmc_buffer_printf(&list->lines, "%016" PRIx64 "  %s\n", checksum, name);
    return LLMC_OK;
}

llmc_status llmc_checksums_write(const char *folder, const char *last, llmc_error *error) {
    char path[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_join(path, folder, LLMC_CHECKSUMS_FILE, error));
    listing list = {.left_out = last};
    llmc_status status = llmc_list_folder(folder, add_line, &list, error);
    list.left_out = "";
    if (status == LLMC_OK) status = add_line(&list, folder, last, error);
    if (status == LLMC_OK) status = llmc_buffer_save(&list.lines, path, error);
    llmc_buffer_free(&list.lines);
    return status;
}

llmc_status llmc_checksum_verify(void *user, const char *path, uint64_t checksum,
                                 llmc_error *error) {
    (void)user;
    uint64_t found;
    LLMC_TRY(llmc_xxh64_file(path, 0, &found, error));
    if (found == checksum) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: does not match its checksum", path);
}

// The line's name, which now ends in a NUL, or NULL if the line is not as add_line writes it.
static const char *take_name(char *line) {
    if (strspn(line, "0123456789abcdef") != DIGITS || strncmp(line + DIGITS, "  ", 2) != 0) {
        return NULL;
    }
    char *name = line + NAME_COLUMN, *end = name + strcspn(name, "/\n");
    if (end == name || *end != '\n') return NULL;
    *end = '\0';
    return name;
}

llmc_status llmc_checksums_visit(const char *folder, const char *last, llmc_checksum_visitor *visit,
                                 void *user, llmc_error *error) {
    char list[LLMC_PATH_BYTES], path[LLMC_PATH_BYTES], *text;
    size_t size;
    LLMC_TRY(llmc_path_join(list, folder, LLMC_CHECKSUMS_FILE, error));
    LLMC_TRY(llmc_read_file(list, LONGEST_LIST, &text, &size, error));
    llmc_status status = llmc_path_format(path, error, "  %s\n", last);
    bool is_whole = strlen(text) == size && llmc_ends_with(text, path);
    for (char *line = text; status == LLMC_OK && is_whole && *line; line += strlen(line) + 1) {
        const char *name = take_name(line);
        is_whole = name != NULL;
        if (!is_whole) break;
        status = llmc_path_join(path, folder, name, error);
        if (status == LLMC_OK) status = visit(user, path, strtoull(line, NULL, 16), error);
    }
    if (!is_whole) status = LLMC_FAIL(error, LLMC_ERROR_DATA, "%s: is cut short or garbled", list);
    free(text);
    return status;
}
