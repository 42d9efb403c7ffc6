// All-or-nothing output: what a second writer, a failure and a kill leave behind.
#include <sys/stat.h>

#include "dev/tests/scratch.h"
#include "llmc/base/buffer.h"
#include "llmc/base/staging.h"

static llmc_error error;

static llmc_status add_entry(void *list, const char *folder, const char *name, llmc_error *why) {
    char path[LLMC_PATH_BYTES], *bytes = NULL;
    size_t size;
    if (llmc_path_join(path, folder, name, why) == LLMC_OK && llmc_is_file(path)) {
        llmc_read_file(path, 100, &bytes, &size, why);
    }
    llmc_buffer_printf(list, "%s=%s ", name, bytes ? bytes : "/");
    free(bytes);
    return LLMC_OK;
}

// `wanted` has "NAME=TEXT " for each file, and "NAME=/ " for each folder.
static bool holds(const char *folder, const char *wanted) {
    llmc_buffer list = {0};
    llmc_buffer_append(&list, "", 0);
    CHECK_OK(llmc_list_folder(folder, add_entry, &list, &error));
    bool same = strcmp(list.bytes, wanted) == 0;
    if (!same) printf("  %s holds: %s\n", folder, list.bytes);
    llmc_buffer_free(&list);
    return same;
}

static bool draft(const llmc_staging *set, const char *name, const char *text) {
    char path[LLMC_PATH_BYTES];
    return llmc_path_join(path, set->draft, name, NULL) == LLMC_OK && put_text(path, text);
}

static void die(llmc_staging *staging) { llmc_file_close(&staging->lock); }

static bool a_replaced_file_keeps_its_mode_its_links_and_its_neighbours(void) {
    struct stat facts;
    CHECK(put_text("replaced/a", "old") && put_text("replaced/a.tmp", "mine"));
    CHECK(chmod("replaced/a", 0640) == 0 && symlink("a", "replaced/link") == 0);
    CHECK_OK(llmc_replace_file("replaced/link", "new", 3, &error));
    CHECK(holds("replaced", "a=new a.tmp=mine link=new "));
    CHECK(stat("replaced/a", &facts) == 0 && (facts.st_mode & 0777) == 0640);
    return true;
}

static bool a_second_writer_is_refused_and_harms_nothing(void) {
    static llmc_staging first;
    CHECK(put_text("two/a", "old"));
    CHECK_OK(llmc_staging_open(&first, "two/a", &error));
    CHECK(put_text(first.draft, "first"));
    CHECK_FAILS(llmc_replace_file("two/a", "second", 6, &error), LLMC_ERROR_FILE,
                "two/a: another llmc is writing it");
    CHECK_OK(llmc_staging_publish(&first, &error));
    llmc_staging_close(&first);
    return holds("two", "a=first ");
}

static bool an_unpublished_draft_does_not_last(void) {
    static llmc_staging set;
    CHECK(put_text("drafts/a", "old"));
    CHECK_OK(llmc_staging_open_set(&set, "drafts", "x", NULL, &error));
    CHECK(draft(&set, "a", "failed"));
    llmc_staging_close(&set);
    CHECK(holds("drafts", "a=old "));

    CHECK_OK(llmc_staging_open_set(&set, "drafts", "x", NULL, &error));
    CHECK(draft(&set, "a", "killed"));
    die(&set);
    CHECK_OK(llmc_staging_open_set(&set, "drafts", "x", NULL, &error));
    CHECK(draft(&set, "b", "new"));
    CHECK_OK(llmc_staging_publish(&set, &error));
    llmc_staging_close(&set);
    return holds("drafts", "a=old b=new ");
}

// A folder in the way of "c" stops the moves half way, as a kill would.
static bool a_half_published_set_is_noticed_and_completed(void) {
    static llmc_staging set;
    CHECK(put_text("half/a", "old") && put_text("half/b", "old") && put_text("half/d", "old"));
    CHECK_OK(llmc_make_folder("half/c", &error));
    CHECK_OK(llmc_staging_open_set(&set, "half", "x", "a", &error));
    CHECK(draft(&set, "a", "new") && draft(&set, "b", "new") && draft(&set, "c", "new"));
    CHECK_OK(llmc_staging_delete(&set, "d", &error));
    CHECK(!llmc_set_is_half_published("half", "x"));
    CHECK_FAILS(llmc_staging_publish(&set, &error), LLMC_ERROR_FILE, "half/c");
    llmc_staging_close(&set);
    CHECK(holds("half", ".x.llmc-commit=/ a=old b=new c=/ d=old "));
    CHECK(llmc_set_is_half_published("half", "x"));

    CHECK_OK(llmc_remove("half/c", &error));
    CHECK_OK(llmc_staging_open_set(&set, "half", "x", "a", &error));
    llmc_staging_close(&set);
    return holds("half", "a=new b=new c=new ");
}

static int tests(void) {
    return RUN(a_replaced_file_keeps_its_mode_its_links_and_its_neighbours) +
           RUN(a_second_writer_is_refused_and_harms_nothing) +
           RUN(an_unpublished_draft_does_not_last) +
           RUN(a_half_published_set_is_noticed_and_completed);
}

int main(void) { return run_in_scratch_folder(tests); }
