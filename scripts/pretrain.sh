#!/usr/bin/env bash
# From a folder of text to a model and its report: one pass with --recipe fast. Run it again to
# resume. See launch.sh for the variables.
#
#   scripts/pretrain.sh TEXT_FOLDER RUN_FOLDER [TRAINING FLAGS]
#
# With a GPU and 20 MB of text or more, the model is qwen3_small.json, of 85M parameters and its
# embedding. Otherwise it is the demo's. It reads bytes, unless --tokenizer names a tokenizer.
scripts=$(dirname "$0")
# shellcheck source=scripts/launch.sh
source "$scripts/launch.sh"

if [[ $# -lt 2 || $1 == -* || $2 == -* ]]; then
    echo "usage: $0 TEXT_FOLDER RUN_FOLDER [TRAINING FLAGS]" >&2
    exit 2
fi
llmc=$scripts/../bin/llmc
require "$llmc"

kib=$(du -skL --apparent-size -- "$1" | cut -f 1)
gpus=${GPUS:-$(count_gpus)}
shape=(-e demo -b 8 -t 256)
if ((gpus > 0 && kib >= 20000)); then shape=(-e "$scripts/qwen3_small.json" -b 16 -t 1024); fi
if ((gpus == 0)); then PROGRAM=${PROGRAM:-$scripts/../train_gpt2}; fi

(launch "${shape[@]}" -i "$1" --recipe fast -r 0 -z 1 -v 200 -s 1000 -g 200 --print-every 20 \
    -n 1000 -nk 2 -y 1 "${@:3}" -o "$2")
"$llmc" report "$2"
