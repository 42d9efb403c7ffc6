#!/usr/bin/env bash
# The Python package as its users get it: a source archive, a wheel from that, and an installation.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

python=${PYTHON:-python3}
pip() { "$python" -m pip "$@" --quiet --no-index --no-deps --no-cache-dir; }

# Unoptimized and for the CPU, to be quick.
the_wheel_builds_installs_and_trains() {
    [[ -e $root/.git ]] || skip 'not a git checkout'
    unset MAKEFLAGS MAKELEVEL BUILD PYTHONPATH LLMC_LIBRARY
    mkdir checkout
    git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C checkout -x
    (cd checkout && "$python" -c 'from setuptools import build_meta; build_meta.build_sdist("..")')
    rm -r checkout
    NO_CUDA=1 CFLAGS=-O0 MAX_JOBS=2 pip wheel --no-build-isolation llmc_torch-*.tar.gz
    local version
    version=$(llmc --version)
    pip install --target site "llmc_torch-${version#llmc }-py3-none-linux_$(uname -m).whl"
    prints_nothing diff <(cd "$root/python" && git ls-files llmc_torch) \
        <(cd site && find llmc_torch -type f ! -name '*.pyc' ! -name libllmc.so | sort)
    PYTHONPATH=site "$python" - <<'PYTHON'
import llmc_torch
import torch

assert "/site/llmc_torch/" in llmc_torch.__file__
x, weight, labels = torch.randn(8, 16, requires_grad=True), torch.randn(50, 16), torch.arange(8)
ours = llmc_torch.linear_cross_entropy(x, weight, labels)
theirs = torch.nn.functional.cross_entropy(x @ weight.T, labels)
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))
PYTHON
}

run_tests the_wheel_builds_installs_and_trains
