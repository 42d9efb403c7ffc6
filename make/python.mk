# make test-python [PYTEST_FLAGS=...] | bench [BENCH_FLAGS=...]. Both need PyTorch in PYTHON.

WITH_BINDING = LLMC_LIBRARY=$(abspath $(BUILD)/libllmc.so) \
    PYTHONPATH=$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}

.PHONY: test-python bench

test-python: $(BUILD)/libllmc.so
	$(WITH_BINDING) $(PYTHON) -m pytest python/tests $(PYTEST_FLAGS)

bench: $(BUILD)/libllmc.so $(if $(NVCC),train_gpt2cu,train_gpt2)
	$(WITH_BINDING) $(PYTHON) dev/bench/run.py --out $(BUILD)/bench.jsonl $(BENCH_FLAGS)
