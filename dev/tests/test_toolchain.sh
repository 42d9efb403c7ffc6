#!/usr/bin/env bash
# What make would compile, for stand-ins of other toolkits and cards.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

# machine RELEASE "ARCHITECTURES" "CARDS"
machine() {
    mkdir -p bin include
    printf '#!/bin/sh\nif [ "%s" = --version ]; then echo "release %s, V"; else printf "compute_%%s\\n" %s; fi\n' \
        "\$1" "$1" "$2" >bin/nvcc
    printf '#!/bin/sh\nprintf "%%s\\n" %s\n' "$3" >bin/nvidia-smi
    chmod +x bin/*
}
build() { env -i PATH="$PWD/bin:$PATH" make -C "$root" BUILD="$PWD/build" NO_USE_MPI=1 "$@" >out 2>&1 || { cat out && false; }; }
# plan CAPABILITIES
plan() { build -n "$PWD/build/libllmc.a" GPU_COMPUTE_CAPABILITY="$1"; }

only_hoppers_owners_compile_its_kernels() {
    machine 12.4 '75 80 86 89 90' 8.6
    plan ""
    says out code=sm_86
    says out sm90/absent.cu
    lacks out sm90/linear_forward.cu
    machine 12.4 '75 80 86 89 90' '9.0 8.0'
    plan ""
    says out sm90/linear_forward.cu
    lacks out sm90/absent.cu
}

with_no_card_every_card_is_served() {
    machine 12.4 '75 80 86 89 90' ''
    plan ""
    says out sm90/linear_forward.cu
    grep fp8/cast.cu out | grep code=sm_80 | grep -q code=sm_89
}

a_card_newer_than_the_toolkit_gets_ptx() {
    machine 12.4 '75 80 86 89 90' 12.0
    plan ""
    says out 'CUDA 12.4 does not know compute capability 120'
    says out code=compute_89
    lacks out compute_120
    refused 1 'knows only 75 80 86 89 90' plan 120
}

an_old_toolkit_leaves_the_cpu() {
    machine 11.8 '75 80 86 89 90' 8.0
    plan ""
    says out 'llmc needs 12.0 or later'
    lacks out .cu.o
}

installing_nccl_is_noticed() {
    machine 12.4 80 8.0
    build "$PWD/build/nccl.flags"
    cp build/nccl.flags before
    touch include/nccl.h
    build "$PWD/build/nccl.flags"
    refused 1 differ cmp before build/nccl.flags
}

run_tests only_hoppers_owners_compile_its_kernels with_no_card_every_card_is_served \
    a_card_newer_than_the_toolkit_gets_ptx an_old_toolkit_leaves_the_cpu installing_nccl_is_noticed
