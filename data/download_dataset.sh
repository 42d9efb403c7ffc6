#!/usr/bin/env bash
# Downloads a data set that is already tokenized for GPT-2. Needs curl.
# shellcheck source=data/hub.sh
source "$(dirname "$(realpath "$0")")/hub.sh" || exit 1

usage() {
    cat <<'END'
usage: data/download_dataset.sh NAME [--shards N] [--out FOLDER]

  tinyshakespeare  0.3 million tokens
  fineweb          up to 103 training shards of 100 million tokens (200 MB), and one to validate
  fineweb-edu      up to 1001 such shards, and one to validate
  hellaswag        the file that -h 1 scores

--shards is 10 unless given, and FOLDER is dev/data/NAME. Run it again to go on after a break.
HF_ENDPOINT names a mirror of https://huggingface.co. The token in HF_TOKEN, or else that of
`hf auth login`, raises the hub's rate limit.
END
}

wrong_call() {
    echo "download_dataset.sh: $1" >&2
    usage >&2
    exit 2
}

SHARD_MAGIC=20240520
HELLASWAG_MAGIC=20240522

# is_whole MAGIC FILE: the header is right, and a shard has the size that its header gives.
is_whole() {
    local magic tokens
    [[ -f $2 ]] || return 1
    read -r magic _ tokens < <(od -An -td4 -N12 "$2") || return 1
    [[ $magic == "$1" ]] && (($1 != SHARD_MAGIC || $(size_of "$2") == 1024 + 2 * ${tokens:-0}))
}

# fetch_file REPOSITORY FILE MAGIC
fetch_file() {
    local path=$folder/$2
    if is_whole "$3" "$path"; then return; fi
    [[ ! -e $path ]] || fail "$path exists, and is not the whole file: remove it, or give another --out"
    fetch "$hub/datasets/$1/resolve/main/$2" "$path" '' '' is_whole "$3"
}

# fetch_shards REPOSITORY PREFIX MOST
fetch_shards() {
    ((shards <= $3)) || wrong_call "$name has only $3 training shards"
    fetch_file "$1" "${2}_val_000000.bin" $SHARD_MAGIC
    for ((shard = 1; shard <= shards; shard++)); do
        fetch_file "$1" "$(printf '%s_train_%06d.bin' "$2" $shard)" $SHARD_MAGIC
    done
}

name='' folder='' shards=10
while (($# > 0)); do
    case $1 in
    -h | --help) usage && exit ;;
    --shards | --out)
        (($# > 1)) || wrong_call "$1 needs a value"
        if [[ $1 == --out ]]; then folder=$2; else shards=$2; fi
        shift
        ;;
    tinyshakespeare | fineweb | fineweb-edu | hellaswag)
        [[ -z $name ]] || wrong_call "name one data set at a time"
        name=$1
        ;;
    *) wrong_call "unknown data set or flag: $1" ;;
    esac
    shift
done
[[ -n $name ]] || wrong_call "name a data set"
[[ $shards =~ ^[1-9][0-9]{0,5}$ ]] || wrong_call "--shards $shards: expected a number from 1"
folder=${folder:-$(cd "$(dirname "$0")/.." && pwd)/dev/data/$name}
lock "$folder"

starter_pack=karpathy/llmc-starter-pack
case $name in
tinyshakespeare)
    fetch_file $starter_pack tiny_shakespeare_train.bin $SHARD_MAGIC
    fetch_file $starter_pack tiny_shakespeare_val.bin $SHARD_MAGIC
    ;;
fineweb) fetch_shards kjj0/fineweb10B-gpt2 fineweb 103 ;;
fineweb-edu) fetch_shards karpathy/fineweb-edu-100B-gpt2-token-shards edu_fineweb 1001 ;;
hellaswag) fetch_file $starter_pack hellaswag_val.bin $HELLASWAG_MAGIC ;;
esac
rm -f "$folder"/.*fineweb_train_*.bin.part # of a run that asked for more shards

if [[ $name == hellaswag ]]; then
    echo "-h 1 reads dev/data/hellaswag/hellaswag_val.bin, from the folder that you train in."
else
    echo "Train with: -i '$folder/*_train*.bin' -j '$folder/*_val*.bin'"
fi
