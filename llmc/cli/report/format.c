#include "llmc/cli/report/format.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "llmc/base/utf8.h"

#define DASH "\xe2\x80\x93"
#define LARGEST_WHOLE 1e15

void llmc_html_text(llmc_buffer *page, const char *text, size_t size) {
    for (const char *end = text + size; text < end;) {
        size_t length = llmc_utf8_length(text, (size_t)(end - text));
        unsigned char byte = (unsigned char)*text;
        if (byte == '\r') { // a browser takes it for a line's end
            if (text + 1 == end || text[1] != '\n') llmc_buffer_append(page, "\n", 1);
        } else if (length == 0 || llmc_utf8_is_control(text, length)) {
            llmc_buffer_printf(page, "\xef\xbf\xbd");
        } else if (strchr("<>&\"'", byte)) {
            llmc_buffer_printf(page, "&#%d;", byte);
        } else {
            llmc_buffer_append(page, text, length);
        }
        text += length ? length : 1;
    }
}

__attribute__((format(printf, 1, 2))) static llmc_figure figure(const char *format, ...) {
    llmc_figure made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

llmc_figure llmc_brief(double value, int digits) {
    static const char *const SUFFIXES[] = {"", "k", "M", "B", "T"};
    if (!isfinite(value)) return figure(DASH);
    if (fabs(value) >= LARGEST_WHOLE / 2) return figure("%.*g", digits, value);
    int thousands = 0;
    // What would round to 1000 takes the next suffix.
    for (; fabs(value) >= 1000 - 500 * pow(10, -digits); thousands++) value /= 1000;
    return figure("%.*g%s", digits, value, SUFFIXES[thousands]);
}

llmc_figure llmc_grouped(double count) {
    if (!(count >= 0 && count < LARGEST_WHOLE)) return llmc_brief(count, 3);
    long long whole = llround(count);
    if (whole < 1000) return figure("%lld", whole);
    long long thousands = whole / 1000;
    return figure("%s,%03lld", llmc_grouped((double)thousands).text, whole % 1000);
}

llmc_figure llmc_duration(double seconds) {
    if (!(seconds >= 0 && seconds < LARGEST_WHOLE)) return figure(DASH);
    long long whole = llround(seconds), minutes = whole / 60, hours = minutes / 60;
    if (minutes == 0) return figure("%lld s", whole);
    if (hours == 0) return figure("%lld min %02lld s", minutes, whole % 60);
    if (hours < 48) return figure("%lld h %02lld min", hours, minutes % 60);
    return figure("%lld d %lld h", hours / 24, hours % 24);
}

llmc_figure llmc_byte_size(double bytes) {
    static const char *const UNITS[] = {"KiB", "MiB", "GiB", "TiB"};
    if (!(bytes >= 0 && bytes < LARGEST_WHOLE)) return figure(DASH);
    int unit = 0;
    while (bytes >= pow(1024, unit + 2)) unit++;
    return figure("%.1f %s", bytes / pow(1024, unit + 1), UNITS[unit]);
}
