# The tests, linters and benchmarks. docs/testing.md says what each checks and needs.

.PHONY: test test-programs test-dist test-endurance test-docs test-neon test-sanitizers check-hopper \
    test-reference test-tokenizer test-downloads test-report test-python bench bench-tokenizer \
    lint fuzz run-fuzzers

# ---- With a C compiler alone

TEST_PROGRAMS := $(patsubst dev/tests/%.c,$(BUILD)/tests/%,$(wildcard dev/tests/test_*.c))
TEST_SCRIPTS := $(wildcard dev/tests/test_*.sh)

$(BUILD)/tests/%: $(BUILD)/dev/tests/%.c.o $(BUILD)/libparity.a $(BUILD)/libcli.a $(BUILD)/libllmc.a
	@mkdir -p $(@D)
	$(LINK)

test-programs: $(PROGRAMS) $(TEST_PROGRAMS)

test: test-programs
	@BUILD=$(BUILD) dev/tests/run.sh $(TEST_PROGRAMS) $(TEST_SCRIPTS)

FAULTY_CALLS := write fsync rename llmc_model_summarize_step llmc_model_decode

$(BUILD)/tests/train_with_faults: $(BUILD)/dev/tests/trainer/faults.c.o $(BUILD)/train_gpt2.c.o \
    $(BUILD)/libcli.a $(BUILD)/libllmc_cpu.a
	@mkdir -p $(@D)
	$(LINK_CPU) $(addprefix -Wl$(comma)--wrap=,$(FAULTY_CALLS))

$(BUILD)/tests/to_llm_c_folder: $(BUILD)/dev/tests/trainer/to_llm_c_folder.c.o $(BUILD)/libllmc_cpu.a
	@mkdir -p $(@D)
	$(LINK_CPU)

test-programs: $(BUILD)/tests/train_with_faults $(BUILD)/tests/to_llm_c_folder

# On a GPU: make test-endurance TRAINER=train_gpt2cu KILLS=8
KILLS ?= 200
test-endurance: $(TRAINER)
	TRAINER=$(TRAINER) KILLS=$(KILLS) dev/tests/trainer/endurance.sh

# As two NCCL ranks on one GPU: make test-dist TRAINER=train_gpt2cu
test-dist: $(TRAINER) $(BUILD)/tests/train_with_faults
	@BUILD=$(BUILD) TRAINER=$(TRAINER) HAS_MPI=$(if $(MPI_CFLAGS),1,0) dev/tests/run.sh dev/tests/dist/ranks.sh

# The manual's commands.
test-docs: bin/llmc $(BUILD)/libllmc.a $(BUILD)/libllmc.so
	@dev/tests/run.sh dev/manual/run.sh

# Compiles and links Hopper's kernels, which a build for other cards leaves out.
check-hopper: $(if $(NVCC),$(BUILD)/hopper.so)
$(BUILD)/hopper.so: $(HOST_OBJECTS) $(PORTABLE_OBJECTS) $(HOPPER_OBJECTS)
	$(LINK) -shared -Wl,--no-undefined

# ---- With Python

# Parity with transformers.
test-reference: test_gpt2 bin/llmc
	$(PYTHON) -m pytest -q -rs --durations=3 dev/reference

# Against the tokenizers library and transformers' chat templates; downloads three real tokenizers.
test-tokenizer: bin/llmc $(BUILD)/tests/test_tokenizer
	BUILD=$(BUILD) $(PYTHON) -m pytest -q -rs dev/text/test_tokenizer*.py dev/text/test_tables.py \
	    dev/text/test_templates.py

# Against a mock of the hub on this machine.
test-downloads: bin/llmc
	$(PYTHON) -m pytest -q dev/text/test_downloads.py

bench-tokenizer: bin/llmc
	$(PYTHON) dev/bench/tokenizer.py
	$(PYTHON) dev/bench/chats.py

# The HTML page and the event files; needs Chromium and tensorboard.
test-report: bin/llmc
	SCREENSHOTS=$(abspath $(BUILD)/screenshots) $(PYTHON) -m pytest -q -rs dev/report

# make test-python [PYTEST_FLAGS=...] | bench [BENCH_FLAGS=...]
WITH_BINDING = LLMC_LIBRARY=$(abspath $(BUILD)/libllmc.so) \
    PYTHONPATH=$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}

test-python: $(BUILD)/libllmc.so
	$(WITH_BINDING) $(PYTHON) -m pytest python/tests $(PYTEST_FLAGS)

bench: $(BUILD)/libllmc.so bin/llmc $(if $(NVCC),train_gpt2cu,train_gpt2)
	$(WITH_BINDING) $(PYTHON) dev/bench/run.py --out $(BUILD)/bench.jsonl $(BENCH_FLAGS)

# ---- Linters, sanitizers and fuzzers

# make lint [LINTERS="format tidy ruff mypy shell"]
lint:
	@PYTHON=$(PYTHON) dev/lint.sh -std=c11 -I. $(DEFINES) $(MPI_CFLAGS) $(ARCHIVE_CFLAGS)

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

# libFuzzer targets: each dev/fuzz/fuzz_NAME.c, with any seeds in dev/fuzz/seeds/NAME/. Needs clang.
#   make fuzz [FUZZ_TARGETS="json config"] [FUZZ_SECONDS=600]
FUZZ_CC ?= clang
FUZZ_TARGETS ?= $(patsubst dev/fuzz/fuzz_%.c,%,$(wildcard dev/fuzz/fuzz_*.c))
FUZZ_SECONDS ?= 3
FUZZ_SEED ?= 1
FUZZ_SANITIZERS := address,undefined -fno-sanitize-recover=all

# The library is built again, instrumented, in a folder of its own.
fuzz:
	@$(MAKE) --no-print-directory run-fuzzers BUILD=$(BUILD)/fuzz CC=$(FUZZ_CC) NO_CUDA=1 NO_OMP=1 \
	    CFLAGS="-O1 -g -fsanitize=fuzzer-no-link,$(FUZZ_SANITIZERS)" \
	    LDFLAGS="-fsanitize=fuzzer,$(FUZZ_SANITIZERS)"

$(BUILD)/fuzz_%: $(BUILD)/dev/fuzz/fuzz_%.c.o $(BUILD)/libcli.a $(BUILD)/libllmc_cpu.a
	$(LINK_CPU)

run-fuzzers: $(addprefix run-fuzzer-,$(FUZZ_TARGETS))

# What a run finds stays in corpus/; an input that fails is saved beside the program.
run-fuzzer-%: $(BUILD)/fuzz_%
	@mkdir -p $(BUILD)/corpus/$*
	@$< -seed=$(FUZZ_SEED) -max_total_time=$(FUZZ_SECONDS) -timeout=20 -malloc_limit_mb=512 \
	    -artifact_prefix=$<- $(BUILD)/corpus/$* $(wildcard dev/fuzz/seeds/$*) >$<.log 2>&1 || \
	    { tail -n 60 $<.log; echo "FAIL fuzz_$*"; exit 1; }
	@echo "ok fuzz_$*: $$(tail -n 1 $<.log)"

# make test-neon: the CPU's kernels, built for 64-bit Arm and run in an emulator.
# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
NEON_TEST := $(BUILD)/aarch64/test_cpu_kernels
NEON_SOURCES := dev/tests/test_cpu_kernels.c $(wildcard llmc/cpu/*.c) llmc/base/error.c llmc/base/utf8.c \
    llmc/api/device.c llmc/api/checks.c

test-neon:
	@mkdir -p $(dir $(NEON_TEST))
	aarch64-linux-gnu-gcc $(ALL_CFLAGS) $(NEON_SOURCES) $(HOST_LIBS) -o $(NEON_TEST)
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(NEON_TEST)
