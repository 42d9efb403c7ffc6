// A run as one HTML page, which has no script and loads nothing.
#ifndef LLMC_REPORT_PAGE_H
#define LLMC_REPORT_PAGE_H

#include "llmc/cli/report/history.h"

// A page loads nothing and runs no script. It is also by this that llmc knows a page for its own.
#define LLMC_PAGE_POLICY                                                                           \
    "<meta http-equiv=\"Content-Security-Policy\" "                                                \
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"

void llmc_write_page(llmc_buffer *page, const llmc_history *history, const char *title);

extern const char llmc_page_style[];

#endif
