# The tokenizer against the tokenizers library. These need Python with transformers and pytest,
# and download two real tokenizers.

PYTHON ?= python3
.PHONY: test-tokenizer bench-tokenizer

test-tokenizer: bin/llmc $(BUILD)/tests/test_tokenizer
	BUILD=$(BUILD) $(PYTHON) -m pytest -q -rs dev/text

bench-tokenizer: bin/llmc
	$(PYTHON) dev/bench/tokenizer.py
