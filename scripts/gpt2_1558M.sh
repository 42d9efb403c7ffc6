#!/usr/bin/env bash
# GPT-2 1.5B on 34 billion tokens of FineWeb-Edu, with llm.c's hyperparameters, on 1 to 64 GPUs of
# 80 GB, in powers of two. Run it again to resume. See launch.sh for the variables.
#
#   data/download_dataset.sh fineweb-edu --shards 340 && data/download_dataset.sh hellaswag
#   scripts/gpt2_1558M.sh [TRAINING FLAGS]
# shellcheck source=scripts/launch.sh
source "$(dirname "$0")/launch.sh"

launch -e d48 -i 'dev/data/fineweb-edu/edu_fineweb_train_*.bin' -j 'dev/data/fineweb-edu/edu_fineweb_val_*.bin' \
    -b 16 -t 1024 -d 1048576 -x 32000 -l 6e-4 -u 700 -q 0.1 -c 0.1 -r 0 -z 1 \
    -v 250 -h 1 -s 4000 -o runs/gpt2_1558M -n 500 -nk 3 -nm 8000 -y 1 "$@"
