# make lint [LINTERS="format tidy ruff mypy shell"] | test-sanitizers

.PHONY: lint test-sanitizers

lint:
	@PYTHON=$(PYTHON) dev/lint.sh -std=c11 -I. $(DEFINES) $(MPI_CFLAGS)

# Programs are linked in the root, so this build gets a root of its own, made of links.
SANITIZED := $(BUILD)/sanitized
SANITIZED_SOURCES := Makefile make llmc dev docs data scripts $(wildcard *.c *.cu *.md)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# A report must not pass for the exit status of a refusal.
SANITIZER_OPTIONS := exitcode=99:allocator_may_return_null=1

test-sanitizers:
	+@mkdir -p $(SANITIZED) && ln -sf $(abspath $(SANITIZED_SOURCES)) $(SANITIZED)
	@ASAN_OPTIONS=$(SANITIZER_OPTIONS) UBSAN_OPTIONS=$(SANITIZER_OPTIONS):print_stacktrace=1 \
	    $(MAKE) --no-print-directory -C $(SANITIZED) test BUILD=objects NO_CUDA=1 \
	    CFLAGS="-O1 -g1 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)"
