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
.PHONY: all run clean FORCE

# The first commands that one types use every core, unless -j says otherwise.
ifeq ($(MAKELEVEL)$(filter-out all run test %_gpt2 %_gpt2cu bin/llmc,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(shell nproc 2>/dev/null || echo 1)
endif

include make/toolchain.mk

objects = $(patsubst %,$(BUILD)/%.o,$(1))
CLI_OBJECTS := $(call objects,$(filter-out llmc/cli/main.c,$(wildcard llmc/cli/*.c llmc/cli/*/*.c)))
HOST_OBJECTS := $(call objects,$(filter-out llmc/cli/% llmc/cuda/absent.c,$(wildcard llmc/*/*.c llmc/*/*/*.c)))
NO_CUDA_OBJECTS := $(call objects,llmc/cuda/absent.c)
PORTABLE_OBJECTS := $(call objects,$(filter-out llmc/cuda/sm90/%,$(wildcard llmc/cuda/*.cu llmc/cuda/*/*.cu)))
NO_HOPPER_OBJECTS := $(call objects,llmc/cuda/sm90/absent.cu)
HOPPER_OBJECTS := $(filter-out $(NO_HOPPER_OBJECTS),$(call objects,$(wildcard llmc/cuda/sm90/*.cu)))
CUDA_OBJECTS := $(PORTABLE_OBJECTS) $(if $(filter 1,$(HAS_HOPPER)),$(HOPPER_OBJECTS),$(NO_HOPPER_OBJECTS))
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

$(BUILD)/llmc/cuda/device.cu.o: private ALL_NVCCFLAGS += -DLLMC_HAS_HOPPER=$(HAS_HOPPER)
$(BUILD)/llmc/cuda/collectives.cu.o: private ALL_NVCCFLAGS += $(NCCL_FLAGS)
$(BUILD)/llmc/cuda/collectives.cu.o: $(BUILD)/nccl.flags
$(BUILD)/llmc/parallel/mpi.c.o: private ALL_CFLAGS += $(MPI_CFLAGS)
$(BUILD)/llmc/parallel/mpi.c.o: $(BUILD)/mpi.flags
$(BUILD)/llmc/text/decompress.c.o: private ALL_CFLAGS += $(ARCHIVE_CFLAGS)
$(BUILD)/llmc/text/decompress.c.o: $(BUILD)/archive.flags

# The demo's text: the repository's own docs and sources, as a C array. Editing the sources does not
# remake it, since that would relink every program.
DEMO_DOCS := $(sort $(wildcard README.md docs/*.md))
DEMO_SOURCES := $(sort $(wildcard llmc/*.h llmc/model/*.[ch] llmc/checkpoint/*.[ch]))

$(BUILD)/demo_text.c: $(DEMO_DOCS)
	@mkdir -p $(@D)
	@{ echo '#include "llmc/cli/train_job.h"'; echo 'const unsigned char llmc_demo_text[] = {'; \
	  cat $(DEMO_DOCS) $(DEMO_SOURCES) | od -An -v -tu1 | sed 's/[0-9][0-9]*/&,/g'; \
	  echo '};'; echo 'const size_t llmc_demo_text_bytes = sizeof llmc_demo_text;'; } >$@

$(BUILD)/demo_text.o: $(BUILD)/demo_text.c $(BUILD)/c.flags
	$(CC) $(ALL_CFLAGS) -c $< -o $@

$(BUILD)/libllmc.a: $(LIBRARY_OBJECTS) $(BUILD)/cuda.flags
$(BUILD)/libllmc_cpu.a: $(HOST_OBJECTS) $(NO_CUDA_OBJECTS)
$(BUILD)/libcli.a: $(CLI_OBJECTS) $(BUILD)/demo_text.o
$(BUILD)/libparity.a: $(PARITY_OBJECTS) $(OP_CASE_OBJECTS)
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
test_gpt2: $(BUILD)/test_gpt2.c.o $(BUILD)/libparity.a $(BUILD)/libcli.a $(BUILD)/libllmc_cpu.a
	$(LINK_CPU)
bin/llmc: $(BUILD)/llmc/cli/main.c.o $(BUILD)/libcli.a $(BUILD)/libllmc.a
	@mkdir -p $(@D)
	$(LINK)

ifneq ($(NVCC),)
train_gpt2cu: $(BUILD)/train_gpt2.cu.o $(BUILD)/libcli.a $(BUILD)/libllmc.a
	$(LINK)
test_gpt2cu: $(BUILD)/test_gpt2.cu.o $(BUILD)/libparity.a $(BUILD)/libcli.a $(BUILD)/libllmc.a
	$(LINK)
else
$(CUDA_PROGRAMS): FORCE
	$(error $@ needs the CUDA Toolkit and nvcc was not found: put it on PATH or set NVCC, or build $(@:cu=) for the CPU)
endif

# With no card, this spares the minutes that the CUDA code takes to compile.
run: $(if $(FOUND_CAPABILITIES),train_gpt2cu,train_gpt2)
	./$<

clean:
	rm -rf $(BUILD) bin $(CPU_PROGRAMS) $(CUDA_PROGRAMS)

include make/install.mk make/tests.mk
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
