# make install [PREFIX=DIR] [DESTDIR=DIR] | uninstall | dist | examples | test-install | test-wheel

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
DIST_FOLDER ?= dist
VERSION := $(shell sed -n 's/.*define LLMC_VERSION "\(.*\)"/\1/p' llmc/llmc.h)

.PHONY: install uninstall dist examples test-install test-wheel

# A relative path starts from here, and a leading ~ is the home folder in every shell.
absolute = $(if $(filter /%,$(firstword $(1))),$(1),$(if $(filter ~/%,$(firstword $(1))),$(patsubst ~/%,$(HOME)/%,$(1)),$(CURDIR)/$(1)))
TO_PREFIX = $(DESTDIR)$(call absolute,$(PREFIX))
TO_LIBDIR = $(DESTDIR)$(call absolute,$(LIBDIR))

install: bin/llmc $(BUILD)/libllmc.a $(BUILD)/libllmc.so
	install -d "$(TO_PREFIX)/bin" "$(TO_PREFIX)/include/llmc" "$(TO_LIBDIR)/pkgconfig"
	install -m 755 bin/llmc "$(TO_PREFIX)/bin"
	install -m 644 llmc/llmc.h llmc/ops.h "$(TO_PREFIX)/include/llmc"
	install -m 644 $(BUILD)/libllmc.a "$(TO_LIBDIR)"
	install -m 755 $(BUILD)/libllmc.so "$(TO_LIBDIR)/libllmc.so.$(VERSION)"
	ln -sf libllmc.so.$(VERSION) "$(TO_LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(TO_LIBDIR)/libllmc.so"
	@printf '%s\n' "prefix=$(call absolute,$(PREFIX))" "libdir=$(call absolute,$(LIBDIR))" '' \
	    'Name: llmc' 'Description: Trains GPT-2 and Llama models in C and CUDA' \
	    'Version: $(VERSION)' 'Cflags: -I"$${prefix}/include"' 'Libs: -L"$${libdir}" -lllmc' \
	    'Libs.private: $(strip $(CUDA_LIBS) $(HOST_LIBS))' >"$(TO_LIBDIR)/pkgconfig/llmc.pc"
	@chmod 644 "$(TO_LIBDIR)/pkgconfig/llmc.pc"

uninstall:
	rm -f $(foreach f,bin/llmc include/llmc/llmc.h include/llmc/ops.h,"$(TO_PREFIX)/$(f)") \
	    $(foreach f,libllmc.a libllmc.so $(SONAME) libllmc.so.$(VERSION) pkgconfig/llmc.pc,"$(TO_LIBDIR)/$(f)")

# The last commit's files, whatever else the working tree holds.
dist:
	@test -e .git || { echo 'make dist needs a git checkout' >&2; false; }
	@mkdir -p "$(DIST_FOLDER)"
	git archive --prefix=llmc-$(VERSION)/ -o "$(DIST_FOLDER)/llmc-$(VERSION).tar.gz" HEAD

$(BUILD)/examples/%: $(BUILD)/examples/%.c.o $(BUILD)/libllmc.a
	$(LINK)

examples: $(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c))

test-install: bin/llmc $(BUILD)/libllmc.a $(BUILD)/libllmc.so
	@BUILD=$(BUILD) CC="$(CC)" dev/tests/run.sh dev/tests/install.sh

test-wheel: bin/llmc
	@PYTHON=$(PYTHON) dev/tests/run.sh dev/tests/wheel.sh
