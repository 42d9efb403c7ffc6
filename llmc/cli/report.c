// llmc report: the logs of a run, or of several, as one HTML page.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/base/error.h"
#include "llmc/base/staging.h"
#include "llmc/cli/commands.h"
#include "llmc/cli/options.h"
#include "llmc/cli/output.h"
#include "llmc/cli/report/page.h"

typedef struct settings {
    const char *out;
} settings;

static const llmc_option OPTIONS[] = {
    {"-o", "--out", LLMC_TEXT(settings, out, "PAGE.html"), NULL,
     "in place of RUN/report.html or comparison.html; -: standard output"},
    {0},
};

static const llmc_syntax SYNTAX = {
    .usage = "llmc report [FLAGS] RUN_FOLDER...",
    .summary =
        "Writes a page with a run's curves, memory, samples and settings, and prints its\n"
        "path. The run may be in progress, or llm.c's. A log file may stand for the folder.\n"
        "Several runs are drawn together, by tokens and by seconds.",
    .groups = {{"Flags", OPTIONS, 0}},
    .fewest_operands = 1,
    .most_operands = INT_MAX,
};

// Only an earlier report is replaced. Each has this policy in its head.
static llmc_status check_owner(const char *path, llmc_error *error) {
    if (!llmc_exists(path)) return LLMC_OK;
    char head[512];
    size_t size;
    LLMC_TRY(llmc_read_head(path, head, sizeof head, &size, error));
    if (size == 0 || strstr(head, LLMC_PAGE_POLICY)) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_FILE,
                     "%s: exists, and is not a report of llmc's: move it, or choose another --out",
                     path);
}

static llmc_status deliver(const llmc_buffer *page, const char *path, llmc_error *error) {
    LLMC_TRY(llmc_buffer_status(page, error));
    if (strcmp(path, "-") == 0) {
        fwrite(page->bytes, 1, page->size, stdout);
        return LLMC_OK;
    }
    LLMC_TRY(check_owner(path, error));
    LLMC_TRY(llmc_replace_file(path, page->bytes, page->size, error));
    llmc_print_escaped(stdout, "%s\n", path);
    return LLMC_OK;
}

static llmc_status report(char *const *runs, int count, const char *out, llmc_history *histories,
                          llmc_buffer *page, llmc_error *error) {
    if (!histories) return LLMC_FAIL(error, LLMC_ERROR_MEMORY, "out of memory for the report");
    // So that a slip cannot replace a log or a checkpoint's file.
    LLMC_REQUIRE(!out || strcmp(out, "-") == 0 || llmc_ends_with(out, ".html"), error,
                 "--out is \"%s\": give a name that ends in .html, or - for standard output", out);
    for (int i = 0; i < count; i++) LLMC_TRY(llmc_history_read(&histories[i], runs[i], error));
    if (count > 1) {
        LLMC_TRY(llmc_write_comparison(page, histories, runs, count, error));
        return deliver(page, out ? out : "comparison.html", error);
    }
    char parent[LLMC_PATH_BYTES], beside[LLMC_PATH_BYTES];
    LLMC_TRY(llmc_path_parent(parent, runs[0], error));
    const char *folder = llmc_is_folder(runs[0]) ? runs[0] : parent;
    LLMC_TRY(llmc_path_join(beside, folder, "report.html", error));
    char *whole_path = realpath(folder, NULL);
    llmc_write_page(page, histories, llmc_path_name(whole_path ? whole_path : folder));
    free(whole_path);
    return deliver(page, out ? out : beside, error);
}

int llmc_report_command(int argc, char **argv) {
    settings s = {0};
    llmc_arguments arguments = llmc_parse_arguments(&SYNTAX, argc, argv, &s);
    if (arguments.finished) return arguments.exit_status;
    int count = arguments.operand_count;
    llmc_history *histories = calloc((size_t)count, sizeof *histories);
    llmc_buffer page = {0};
    llmc_error error;
    llmc_status status = report(arguments.operands, count, s.out, histories, &page, &error);
    for (int i = 0; histories && i < count; i++) llmc_history_free(&histories[i]);
    free(histories);
    llmc_buffer_free(&page);
    return llmc_exit_status(status, &error);
}
