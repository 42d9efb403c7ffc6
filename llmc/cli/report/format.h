// Text and numbers, as a reader wants them.
#ifndef LLMC_REPORT_FORMAT_H
#define LLMC_REPORT_FORMAT_H

#include "llmc/base/buffer.h"

// Safe in an element or a quoted attribute. Control characters and bytes that are not UTF-8 become
// U+FFFD.
void llmc_html_text(llmc_buffer *page, const char *text, size_t size);

// Returned by value, so that a call can be an argument: printf("%s", llmc_brief(x, 3).text).
typedef struct llmc_figure {
    char text[32];
} llmc_figure;

// Each gives a dash for a value that is not finite.
llmc_figure llmc_brief(double value, int digits); // 0.00031, 3.28, 646k, 10.2B
llmc_figure llmc_grouped(double count);           // 18,865
llmc_figure llmc_duration(double seconds);        // 42 s, 3 min 05 s, 2 h 10 min, 4 d 7 h
llmc_figure llmc_byte_size(double bytes);         // 12.0 KiB, 474.7 MiB, 21.4 GiB

#endif
