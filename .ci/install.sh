# shellcheck shell=bash
# What the checks need on Debian 12, beside the CUDA Toolkit. What is present is left alone.

DEBIAN_PACKAGES=(
    gcc g++ make git curl pkg-config
    clang libclang-rt-dev clang-format clang-tidy shellcheck
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    openmpi-bin libopenmpi-dev
    libarchive-dev zstd xz-utils bzip2
    chromium fonts-dejavu-core
)
# conda-forge's PyTorch for CPUs is a fraction of the size of PyPI's.
CONDA_PACKAGES=(python=3.12 pytorch-cpu=2.13 transformers=5.17 matplotlib-base pytest ruff=0.16 mypy=1.20 pip)
PIP_PACKAGES=('accelerate==1.*' 'peft==0.22.*' 'trl==1.20.*' 'tensorboard==2.*' pyarrow 'bitsandbytes==0.51.*')
PYTHON_PACKAGES="${CONDA_PACKAGES[*]} ${PIP_PACKAGES[*]}"
ENVIRONMENT=${XDG_CACHE_HOME:-$HOME/.cache}/llmc-ci/python-$(cksum <<<"$PYTHON_PACKAGES" | cut -d' ' -f1)

install_debian_packages() {
    local package missing=() apt=(apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
    for package in "${DEBIAN_PACKAGES[@]}"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

install_python() {
    [[ $PYTHON == "$ENVIRONMENT/bin/python" && ! -e $ENVIRONMENT/complete ]] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba, or set PYTHON to an interpreter with: $PYTHON_PACKAGES"
        return 1
    fi
    rm -rf "$ENVIRONMENT"
    micromamba create -y -p "$ENVIRONMENT" -c conda-forge "${CONDA_PACKAGES[@]}" >/dev/null &&
        "$PYTHON" -m pip install -q --root-user-action ignore "${PIP_PACKAGES[@]}" &&
        touch "$ENVIRONMENT/complete"
}
