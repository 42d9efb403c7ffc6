# Finds the compilers, OpenMP, MPI and the GPU's architecture.

comma := ,

ifneq ($(NO_OMP),1)
OPENMP := $(shell echo 'int main(void) { return 0; }' | \
    $(CC) -fopenmp -include omp.h -x c - -o /dev/null 2>/dev/null && echo -fopenmp)
endif

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
    $(if $(OPENMP),,-Wno-unknown-pragmas) $(if $(filter 1,$(WERROR)),-Werror)
# llm.c's PRECISION only chooses the command line's default.
DEFINES := -D_POSIX_C_SOURCE=200809L -D_DEFAULT_SOURCE -D_FILE_OFFSET_BITS=64 \
    $(if $(filter FP32,$(PRECISION)),-DLLMC_DEFAULT_FP32)
ifneq ($(filter-out BF16 FP32,$(PRECISION)),)
$(error PRECISION=$(PRECISION): use BF16 or FP32)
endif

ALL_CFLAGS = -std=c11 -I. -fPIC -fvisibility=hidden -fno-math-errno -pthread $(OPENMP) \
    $(DEFINES) $(WARNINGS) $(CFLAGS)
HOST_LIBS = $(OPENMP) -pthread -lm -ldl

# Only their headers are needed here: MPI and NCCL are loaded when a run has several ranks.
MPICC ?= mpicc
ifeq ($(filter 1,$(NO_MULTI_GPU) $(NO_USE_MPI)),)
MPI_LINE := $(shell $(MPICC) -show 2>/dev/null)
MPI_INCLUDES := $(patsubst -I%,%,$(filter -I%,$(MPI_LINE)))
MPI_LIBRARY := $(firstword $(realpath $(foreach d,$(patsubst -L%,%,$(filter -L%,$(MPI_LINE))), \
    $(d)/libmpich.so $(d)/libmpi.so)) libmpi.so)
ifneq ($(wildcard $(addsuffix /mpi.h,$(MPI_INCLUDES))),)
MPI_CFLAGS := $(addprefix -isystem ,$(MPI_INCLUDES)) -DLLMC_MPI_LIBRARY=\"$(MPI_LIBRARY)\"
endif
endif
NCCL_FLAGS := $(if $(filter 1,$(NO_MULTI_GPU)),-DLLMC_NO_NCCL,$(if $(NCCL_HOME),-I$(NCCL_HOME)/include))

ifeq ($(NO_CUDA),1)
override NVCC :=
else ifeq ($(origin NVCC),undefined)
NVCC := $(firstword $(shell command -v nvcc) \
    $(wildcard $(CUDA_HOME)/bin/nvcc $(CUDA_PATH)/bin/nvcc /usr/local/cuda/bin/nvcc))
endif

ifneq ($(NVCC),)
# The cards in this machine; with none, code that runs on every supported card.
FOUND_CAPABILITIES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
    tr -d . | grep -E '^([89][0-9]|[0-9]{3})$$' | sort -nu)
ifeq ($(GPU_COMPUTE_CAPABILITY),)
override GPU_COMPUTE_CAPABILITY := $(or $(FOUND_CAPABILITIES),80 90)
endif
ifneq ($(filter 35 37 5% 6% 7%,$(GPU_COMPUTE_CAPABILITY)),)
$(error GPU_COMPUTE_CAPABILITY=$(GPU_COMPUTE_CAPABILITY): llmc needs 80 (A100, RTX 30) or more; NO_CUDA=1 builds for the CPU)
endif
NEWEST := $(lastword $(GPU_COMPUTE_CAPABILITY))
GPU_CODE := $(foreach c,$(GPU_COMPUTE_CAPABILITY),-gencode=arch=compute_$(c)$(comma)code=sm_$(c)) \
    -gencode=arch=compute_$(NEWEST),code=compute_$(NEWEST)
HOPPER_CODE := -gencode=arch=compute_90a,code=sm_90a

ALL_NVCCFLAGS = -std=c++17 -I. -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra \
    $(if $(filter 1,$(WERROR)),-Werror=all-warnings -Xcompiler=-Werror) $(NVCCFLAGS)
CUDA_ROOT := $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_LIBRARY_FOLDERS := $(wildcard $(CUDA_ROOT)/lib64 $(CUDA_ROOT)/lib)
CUDA_LIBS := $(foreach d,$(CUDA_LIBRARY_FOLDERS),-L$(d) -Wl$(comma)-rpath$(comma)$(d)) \
    -lcublasLt -lcudart_static -lstdc++ -ldl -lrt
endif

# Objects depend on these files, which change only when the flags do.
record = @mkdir -p $(@D); echo '$(1)' | cmp -s - $@ || echo '$(1)' >$@
$(BUILD)/c.flags: FORCE
	$(call record,$(CC) $(ALL_CFLAGS))
$(BUILD)/cuda.flags: FORCE
	$(call record,$(NVCC) $(ALL_NVCCFLAGS) $(GPU_CODE))
$(BUILD)/ranks.flags: FORCE
	$(call record,$(MPI_CFLAGS) $(NCCL_FLAGS))
