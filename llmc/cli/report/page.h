// A run, or several, as one HTML page, which has no script and loads nothing.
#ifndef LLMC_REPORT_PAGE_H
#define LLMC_REPORT_PAGE_H

#include "llmc/cli/report/history.h"

// A page loads nothing and runs no script. It is also by this that llmc knows a page for its own.
#define LLMC_PAGE_POLICY                                                                           \
    "<meta http-equiv=\"Content-Security-Policy\" "                                                \
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"

void llmc_write_page(llmc_buffer *page, const llmc_history *history, const char *title);
llmc_status llmc_write_comparison(llmc_buffer *page, const llmc_history *runs, char *const *names,
                                  int count, llmc_error *error);

// What both kinds of page share. The note is HTML.
void llmc_begin_page(llmc_buffer *page, const char *title);
void llmc_end_page(llmc_buffer *page, const char *note);
extern const char llmc_page_style[];

#endif
