// A run as one HTML page, which has no script and loads nothing.
#ifndef LLMC_REPORT_PAGE_H
#define LLMC_REPORT_PAGE_H

#include "llmc/cli/report/history.h"

void llmc_write_page(llmc_buffer *page, const llmc_history *history, const char *title);

extern const char llmc_page_style[];

#endif
