#!/usr/bin/env bash
# The linters, with a line for each as in dev/tests/check.h. `make lint` runs it from the root:
#   [PYTHON=python3] [LINTERS='format shell'] [LINT_JOBS=2] dev/lint.sh COMPILER_FLAG...
# shellcheck disable=SC2317 # the checks are called by name
set -u -o pipefail

PYTHON=${PYTHON:-python3}
tidy_flags=("$@")

sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

check_format() { sources '*.c' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run -Werror; }

# One file to a process: clang-tidy 14's analyzer carries state from one file to the next.
check_tidy() {
    sources '*.c' | xargs -0 -P "${LINT_JOBS:-2}" -I {} clang-tidy --quiet {} -- "${tidy_flags[@]}" 2>&1 |
        sed -E '/^[0-9]+ warnings? generated/d'
}

check_ruff() { "$PYTHON" -m ruff check --quiet && "$PYTHON" -m ruff format --quiet --diff; }
check_mypy() { "$PYTHON" -m mypy --no-error-summary; }
check_shell() { sources '*.sh' .ci/run | xargs -0 shellcheck -x; }

failed=0
for name in ${LINTERS:-format tidy ruff mypy shell}; do
    if "check_$name"; then
        echo "ok lint.$name"
    else
        echo "FAIL lint.$name"
        failed=1
    fi
done
exit $failed
