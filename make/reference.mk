# Parity with transformers. See docs/testing.md.

.PHONY: test-reference

test-reference: test_gpt2 bin/llmc
	$(PYTHON) -m pytest -q -rs --durations=3 dev/reference
