#!/usr/bin/env bash
# Downloads a data set that is already tokenized for GPT-2. Needs curl.
set -euo pipefail

usage() {
    cat <<'END'
usage: data/download_dataset.sh NAME [--shards N] [--out FOLDER]

  tinyshakespeare  0.3 million tokens
  fineweb          up to 103 training shards of 100 million tokens (200 MB), and one to validate
  fineweb-edu      up to 1001 such shards, and one to validate
  hellaswag        the file that -h 1 scores

--shards is 10 unless given, and FOLDER is dev/data/NAME. Run it again to go on after a break.
HF_ENDPOINT names a mirror of https://huggingface.co.
END
}

wrong_call() {
    echo "download_dataset.sh: $1" >&2
    usage >&2
    exit 2
}

fail() {
    echo "download_dataset.sh: $1" >&2
    exit 1
}

SHARD_MAGIC=20240520
HELLASWAG_MAGIC=20240522

# is_whole FILE MAGIC: the header is right, and a shard has the size that its header gives.
is_whole() {
    local magic tokens
    [[ -f $1 ]] || return 1
    read -r magic _ tokens < <(od -An -td4 -N12 "$1") || return 1
    [[ $magic == "$2" ]] && (($2 != SHARD_MAGIC || $(wc -c <"$1") == 1024 + 2 * ${tokens:-0}))
}

# fetch REPOSITORY FILE MAGIC: the file keeps a hidden name until it is whole.
fetch() {
    local url=${HF_ENDPOINT:-https://huggingface.co}/datasets/$1/resolve/main/$2
    local path=$folder/$2 partial=$folder/.$2.part
    if is_whole "$path" "$3"; then return; fi
    echo "$path" >&2
    curl --fail --location --retry 3 --continue-at - --progress-bar --output "$partial" "$url" ||
        fail "cannot download $url"
    if ! is_whole "$partial" "$3"; then
        rm -f "$partial"
        fail "$url is cut short or is not the expected file"
    fi
    mv "$partial" "$path"
}

# fetch_shards REPOSITORY PREFIX MOST
fetch_shards() {
    ((shards <= $3)) || wrong_call "$name has only $3 training shards"
    fetch "$1" "${2}_val_000000.bin" $SHARD_MAGIC
    for ((shard = 1; shard <= shards; shard++)); do
        fetch "$1" "$(printf '%s_train_%06d.bin' "$2" $shard)" $SHARD_MAGIC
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
command -v curl >/dev/null || fail "curl is not installed"
folder=${folder:-$(cd "$(dirname "$0")/.." && pwd)/dev/data/$name}
mkdir -p "$folder"

starter_pack=karpathy/llmc-starter-pack
case $name in
tinyshakespeare)
    fetch $starter_pack tiny_shakespeare_train.bin $SHARD_MAGIC
    fetch $starter_pack tiny_shakespeare_val.bin $SHARD_MAGIC
    ;;
fineweb) fetch_shards kjj0/fineweb10B-gpt2 fineweb 103 ;;
fineweb-edu) fetch_shards karpathy/fineweb-edu-100B-gpt2-token-shards edu_fineweb 1001 ;;
hellaswag)
    fetch $starter_pack hellaswag_val.bin $HELLASWAG_MAGIC
    echo "-h 1 reads dev/data/hellaswag/hellaswag_val.bin, from the folder that you train in."
    exit
    ;;
esac
echo "Train with: -i '$folder/*_train*.bin' -j '$folder/*_val*.bin'"
