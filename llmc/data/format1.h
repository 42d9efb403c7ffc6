// A run that began with checkpoint format 1 keeps its data to the end, in later checkpoints too:
// its files, its split and its order. Its fingerprint has version 1, and says so. It differs in
// that
// - a folder gives its shards alone, `**` is `*`, and no file is left out for its name;
// - text may hold any bytes, and only a document's own delimiter marks its start;
// - a shard's hash is llmc_sample_shard's, and the fingerprint lists every file;
// - the end of the corpus is held out, and a pass drops the last partial sequence of plain text.
#ifndef LLMC_DATA_FORMAT1_H
#define LLMC_DATA_FORMAT1_H

#include "llmc/data/corpus.h"

// Accepts NULL.
bool llmc_is_format_1(const char *fingerprint);
llmc_status llmc_format_1_add_files(llmc_paths *files, const char *pattern, llmc_error *error);
// Leaves the corpus with its first `tokens`, and holds out any others.
llmc_status llmc_format_1_split(llmc_corpus *corpus, int64_t tokens, llmc_corpus **held_out,
                                llmc_error *error);

#endif
