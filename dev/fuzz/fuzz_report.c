// Any log gives a page or an error, and none of its text becomes markup.
#include "dev/fuzz/fuzz.h"
#include "llmc/cli/report/page.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    // The first line is run.json, and the rest is the log.
    const uint8_t *end = memchr(data, '\n', size);
    size_t first = end ? (size_t)(end + 1 - data) : 0;
    fuzz_file("run.json", data, first);
    fuzz_file("metrics.jsonl", data + first, size - first);
    llmc_history history = {0};
    llmc_buffer page = {0};
    if (llmc_history_read(&history, fuzz_folder(), NULL) == LLMC_OK) {
        llmc_write_page(&page, &history, "run");
        llmc_history twice[] = {history, history};
        llmc_write_comparison(&page, twice, (char *[]){"a", "b"}, 2, NULL);
        FUZZ_REQUIRE(!strstr(page.bytes, "<script") && page.size < 400000 + 8 * size);
    }
    llmc_buffer_free(&page);
    llmc_history_free(&history);
    return 0;
}
