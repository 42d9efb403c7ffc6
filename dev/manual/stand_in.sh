#!/usr/bin/env bash
# Stands for the program whose name it is called by, while the manual's commands run.
set -eu
PATH=$REAL_PATH
llmc=$ROOT/bin/llmc

# The flags as they are must make a plan. Then a small model takes two short steps with them.
train() {
    "$llmc" plan "$@" >/dev/null
    local word before='' small=()
    for word in "$@"; do
        if [[ $before =~ ^(-e|--model)$ && $word != demo && $word != */* && ! -e $word ]]; then
            small=(-e "$SCRATCH/small.json")
        fi
        before=$word
    done
    exec "$llmc" train "$@" "${small[@]}" -x 2 -b 1 -t 32 -d -1 -m 1 -g 8 --device cpu --precision fp32
}

case $(basename "$0")/${1:-} in
llmc/train) train "${@:2}" ;;
llmc/*) exec "$llmc" "$@" ;;
train_gpt2*) train "$@" ;;
download_model.sh/*) test -d "$HF_HUB_CACHE/models--${1/\//--}" ;;
download_dataset.sh/*) mkdir -p dev/data && cp -r "$1" dev/data ;;
make/run) train ;;
make/install) # with no PREFIX, or one outside, it is staged
    [[ $* == *"PREFIX=$SCRATCH"* ]] || set -- "$@" DESTDIR="$SCRATCH/stage"
    exec make -sC "$ROOT" "$@"
    ;;
make/*) exec make -nC "$ROOT" "$@" >/dev/null ;; # the targets have their own places in CI
*)
    echo "$(basename "$0") cannot run here: open its block with \`\`\`sh skip: WHY" >&2
    exit 1
    ;;
esac
