#!/usr/bin/env bash
# GPT-2 124M on 10 billion tokens of FineWeb, with llm.c's hyperparameters, on 1, 2, 4 or 8 GPUs.
# Run it again to resume. See launch.sh for the variables.
#
#   data/download_dataset.sh fineweb --shards 103 && data/download_dataset.sh hellaswag
#   scripts/gpt2_124M.sh [TRAINING FLAGS]
# shellcheck source=scripts/launch.sh
source "$(dirname "$0")/launch.sh"

launch -e d12 -i 'dev/data/fineweb/fineweb_train_*.bin' -j 'dev/data/fineweb/fineweb_val_*.bin' \
    -b 64 -t 1024 -d 524288 -x 18865 -l 6e-4 -u 700 -q 0 -c 0.1 -r 0 -z 1 \
    -v 250 -h 1 -s 5000 -o runs/gpt2_124M -n 5000 -y 1 "$@"
