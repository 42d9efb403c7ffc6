# The demo's text: the repository's own docs and sources, as a C array. Editing the sources does not
# remake it, since that would relink every program.

DEMO_DOCS := $(sort $(wildcard README.md docs/*.md))
DEMO_SOURCES := $(sort $(wildcard llmc/*.h llmc/model/*.[ch] llmc/checkpoint/*.[ch]))

$(BUILD)/demo_text.c: make/demo.mk $(DEMO_DOCS)
	@mkdir -p $(@D)
	@{ echo '#include "llmc/cli/train_job.h"'; echo 'const unsigned char llmc_demo_text[] = {'; \
	  cat $(DEMO_DOCS) $(DEMO_SOURCES) | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g'; \
	  echo '};'; echo 'const size_t llmc_demo_text_bytes = sizeof llmc_demo_text;'; } >$@

$(BUILD)/demo_text.o: $(BUILD)/demo_text.c $(BUILD)/c.flags
	$(CC) $(ALL_CFLAGS) -c $< -o $@

$(BUILD)/libcli.a: $(BUILD)/demo_text.o
