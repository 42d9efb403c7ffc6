# libFuzzer targets: each dev/fuzz/fuzz_NAME.c, with any seeds in dev/fuzz/seeds/NAME/. Needs clang.
#   make fuzz [FUZZ_TARGETS="json config"] [FUZZ_SECONDS=600]

FUZZ_CC ?= clang
FUZZ_TARGETS ?= $(patsubst dev/fuzz/fuzz_%.c,%,$(wildcard dev/fuzz/fuzz_*.c))
FUZZ_SECONDS ?= 3
FUZZ_SEED ?= 1
FUZZ_SANITIZERS := address,undefined -fno-sanitize-recover=all

.PHONY: fuzz run-fuzzers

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
