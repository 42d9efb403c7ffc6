# make run | test | train_gpt2cu test_gpt2cu train_gpt2 test_gpt2 | all | install | dist | clean
# Variables are listed in docs/building.md.

BUILD ?= build
CFLAGS ?= -O3
NVCCFLAGS ?= -O3
PYTHON ?= python3
TRAINER ?= train_gpt2

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all run test test-programs clean FORCE

# The first commands that one types use every core, unless -j says otherwise.
ifeq ($(MAKELEVEL)$(filter-out all run test %_gpt2 %_gpt2cu bin/llmc,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(shell nproc 2>/dev/null || echo 1)
endif

include make/toolchain.mk

objects = $(patsubst %,$(BUILD)/%.o,$(1))
CLI_OBJECTS := $(call objects,$(filter-out llmc/cli/main.c,$(wildcard llmc/cli/*.c llmc/cli/*/*.c)))
HOST_OBJECTS := $(call objects,$(filter-out llmc/cli/% llmc/cuda/absent.c,$(wildcard llmc/*/*.c llmc/*/*/*.c)))
NO_CUDA_OBJECTS := $(call objects,llmc/cuda/absent.c)
CUDA_OBJECTS := $(call objects,$(wildcard llmc/cuda/*.cu llmc/cuda/*/*.cu))
LIBRARY_OBJECTS := $(HOST_OBJECTS) $(if $(NVCC),$(CUDA_OBJECTS),$(NO_CUDA_OBJECTS))
PARITY_OBJECTS := $(call objects,$(wildcard dev/parity/*.c))
OP_CASE_OBJECTS := $(call objects,$(wildcard dev/tests/ops/*.c))

CPU_PROGRAMS := train_gpt2 test_gpt2
CUDA_PROGRAMS := train_gpt2cu test_gpt2cu
PROGRAMS := $(CPU_PROGRAMS) $(if $(NVCC),$(CUDA_PROGRAMS)) bin/llmc

all: $(PROGRAMS) $(BUILD)/libllmc.a $(BUILD)/libllmc.so

# ---- Objects and libraries

$(BUILD)/%.c.o: %.c $(BUILD)/c.flags
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/%.cu.o: %.cu $(BUILD)/cuda.flags
	@mkdir -p $(@D)
	$(NVCC) $(ALL_NVCCFLAGS) $(if $(findstring /sm90/,$<),$(HOPPER_CODE),$(GPU_CODE)) -MMD -MP -c $< -o $@

$(BUILD)/libllmc.a: $(LIBRARY_OBJECTS) $(BUILD)/cuda.flags
$(BUILD)/libllmc_cpu.a: $(HOST_OBJECTS) $(NO_CUDA_OBJECTS)
$(BUILD)/libcli.a: $(CLI_OBJECTS)
$(BUILD)/libparity.a: $(PARITY_OBJECTS) $(OP_CASE_OBJECTS) $(BUILD)/llmc/cli/options.c.o
$(BUILD)/%.a:
	@rm -f $@
	$(AR) rcs $@ $(filter %.o,$^)

# The number rises with each release in which a public struct or function changes.
SONAME := libllmc.so.1

$(BUILD)/libllmc.so: $(LIBRARY_OBJECTS) $(BUILD)/cuda.flags make/exports.map
	$(CC) -shared -Wl,-soname,$(SONAME) -Wl,--version-script=make/exports.map $(LDFLAGS) \
	    $(filter %.o,$^) $(CUDA_LIBS) $(HOST_LIBS) -o $@
	@ln -sf $(@F) $(@D)/$(SONAME)

# ---- Programs

LINK_CPU = $(CC) $(LDFLAGS) $^ $(HOST_LIBS) -o $@
LINK = $(CC) $(LDFLAGS) $^ $(CUDA_LIBS) $(HOST_LIBS) -o $@

train_gpt2: $(BUILD)/train_gpt2.c.o $(BUILD)/libcli.a $(BUILD)/libllmc_cpu.a
	$(LINK_CPU)
test_gpt2: $(BUILD)/test_gpt2.c.o $(BUILD)/libparity.a $(BUILD)/libllmc_cpu.a
	$(LINK_CPU)
bin/llmc: $(BUILD)/llmc/cli/main.c.o $(BUILD)/libcli.a $(BUILD)/libllmc.a
	@mkdir -p $(@D)
	$(LINK)

ifneq ($(NVCC),)
train_gpt2cu: $(BUILD)/train_gpt2.cu.o $(BUILD)/libcli.a $(BUILD)/libllmc.a
	$(LINK)
test_gpt2cu: $(BUILD)/test_gpt2.cu.o $(BUILD)/libparity.a $(BUILD)/libllmc.a
	$(LINK)
else
$(CUDA_PROGRAMS): FORCE
	$(error $@ needs the CUDA Toolkit and nvcc was not found: put it on PATH or set NVCC, or build $(@:cu=) for the CPU)
endif

# With no card, this spares the minutes that the CUDA code takes to compile.
run: $(if $(FOUND_CAPABILITIES),train_gpt2cu,train_gpt2)
	./$<

# ---- Tests

TEST_PROGRAMS := $(patsubst dev/tests/%.c,$(BUILD)/tests/%,$(wildcard dev/tests/test_*.c))
TEST_SCRIPTS := $(wildcard dev/tests/test_*.sh)

$(BUILD)/tests/%: $(BUILD)/dev/tests/%.c.o $(BUILD)/libparity.a $(BUILD)/libcli.a $(BUILD)/libllmc.a
	@mkdir -p $(@D)
	$(LINK)

test-programs: $(PROGRAMS) $(TEST_PROGRAMS)

test: test-programs
	@BUILD=$(BUILD) dev/tests/run.sh $(TEST_PROGRAMS) $(TEST_SCRIPTS)

clean:
	rm -rf $(BUILD) bin $(CPU_PROGRAMS) $(CUDA_PROGRAMS)

include $(filter-out make/toolchain.mk,$(wildcard make/*.mk))
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
