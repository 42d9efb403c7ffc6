# Parity with transformers. See docs/testing.md.

PYTHON ?= python3

.PHONY: test-reference

$(BUILD)/libparity.a: $(BUILD)/llmc/cli/options.c.o

test-reference: test_gpt2 bin/llmc
	$(PYTHON) -m pytest -q -rs --durations=3 dev/reference
