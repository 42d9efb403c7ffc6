# The tokenizer against the tokenizers library. These need Python with transformers and pytest,
# and download two real tokenizers.

.PHONY: test-tokenizer test-downloads bench-tokenizer

test-tokenizer: bin/llmc $(BUILD)/tests/test_tokenizer
	BUILD=$(BUILD) $(PYTHON) -m pytest -q -rs dev/text/test_tokenizer.py

# Against a mock of the hub on this machine.
test-downloads:
	$(PYTHON) -m pytest -q dev/text/test_downloads.py

bench-tokenizer: bin/llmc
	$(PYTHON) dev/bench/tokenizer.py
