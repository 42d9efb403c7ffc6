# shellcheck shell=bash
# What the download scripts share: files from the Hugging Face hub, whole or not at all.
#
#   HF_TOKEN      an access token; by default, the one that `hf auth login` stored
#   HF_ENDPOINT   a mirror of https://huggingface.co
set -euo pipefail

hub=${HF_ENDPOINT:-https://huggingface.co}
hub=${hub%/}
hf_home=${HF_HOME:-${XDG_CACHE_HOME:-${HOME-}/.cache}/huggingface}
MAX_FAILURES=5 # in a row, with no new bytes
MAX_RATE_LIMITS=10
STALL_SECONDS=30

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

token=${HF_TOKEN:-${HUGGING_FACE_HUB_TOKEN-}}
token_file=${HF_TOKEN_PATH:-$hf_home/token}
token_file=${token_file/#\~\//${HOME-}/}
if [[ -z $token && -r $token_file && ! ${HF_HUB_DISABLE_IMPLICIT_TOKEN-} =~ ^(1|[Tt]rue|TRUE|ON|YES)$ ]]; then
    token=$(<"$token_file")
fi
token=${token//[[:space:]]/}

# lock FOLDER: waits for any other download into it. Files named $scratch.* last until the exit.
lock() {
    local tool
    for tool in curl flock sha1sum sha256sum; do
        command -v $tool >/dev/null || fail "$tool is needed and was not found"
    done
    scratch=$1/.download
    [[ -d $1 ]] || made_folder=$1
    # The holder removes the lock's file as it ends, so a waiter may get a file that has gone.
    while mkdir -p "$1" || exit 1; do
        exec 9>>"$scratch.lock"
        if ! flock --nonblock 9; then
            echo "waiting for another download into $1" >&2
            flock 9 || fail "$1: cannot be locked"
        fi
        if [[ /dev/fd/9 -ef $scratch.lock ]]; then break; fi
    done
    trap unlock EXIT
    rm -f "$scratch.headers" "$scratch.json"
}

unlock() {
    if [[ ${curl_pid-} ]] && kill "$curl_pid" 2>/dev/null; then wait "$curl_pid" || true; fi
    rm -f "$scratch.headers" "$scratch.json" "$scratch.lock"
    if [[ ${made_folder-} ]]; then rmdir "$made_folder" 2>/dev/null || true; fi
}

size_of() { if [[ -f $1 ]]; then wc -c <"$1"; else echo 0; fi; }

# reply PATTERN: its group, in the last header that matches, of the last request and its redirects
reply() { sed -nE "s/^$1.*/\\1/Ip" "$scratch.headers" | tail -n 1; }

# request URL FILE: adds the rest of the file, and gives curl's status.
request() {
    local status=0 progress=--silent
    if [[ -t 2 && $2 != "$scratch.json" ]]; then progress=--progress-bar; fi
    : >"$scratch.headers"
    # The token goes through a pipe, since other users can read a command line.
    curl --fail --location $progress --show-error --continue-at - --output "$2" \
        --connect-timeout $STALL_SECONDS --speed-limit 1 --speed-time $STALL_SECONDS \
        --header @<(printf %s "${token:+Authorization: Bearer $token}") \
        --dump-header "$scratch.headers" "$1" &
    curl_pid=$!
    wait $curl_pid || status=$?
    curl_pid=
    return $status
}

wait_out_rate_limit() {
    local seconds
    seconds=$(reply 'ratelimit:.*; *t=([0-9]{1,3})')
    seconds=${seconds:-$(reply 'retry-after: *([0-9]{1,3})')}
    echo "the hub's rate limit is reached: waiting ${seconds:=60} s" >&2
    sleep $((10#$seconds + 1)) 9>&-
}

# transfer URL FILE: requests until the file has all come.
transfer() {
    local CANNOT_WRITE=23 NO_RANGES=33 status http failures=0 rate_limits=0 most_bytes
    most_bytes=$(size_of "$2")
    until request "$1" "$2"; do
        status=$?
        http=$(reply 'HTTP\/[0-9.]+ ([0-9]+)')
        if [[ $http == 416 ]]; then
            return 0 # no bytes lie past those that we have
        elif ((status == CANNOT_WRITE)); then
            fail "$2: cannot be written; is the disk full?"
        elif [[ $http == 429 ]]; then
            ((++rate_limits <= MAX_RATE_LIMITS)) || fail "$1: the hub's rate limit does not lift"
            wait_out_rate_limit
        elif [[ $http == 401 && $token ]]; then
            echo "the hub refused the token: trying without it" >&2
            token=
        elif [[ $http == 4?? && $http != 408 ]]; then
            fail "$1 was refused ($http): check the name. What is private or gated needs its terms" \
                "accepted on the hub, and a token from \`hf auth login\` or in HF_TOKEN"
        elif (($(size_of "$2") > most_bytes)); then
            most_bytes=$(size_of "$2") failures=0
        elif ((++failures == MAX_FAILURES)); then
            fail "$1 did not arrive whole; check the network, and run this again to continue"
        elif ((status == NO_RANGES)); then
            rm -f "$2"
        else
            sleep $((2 ** failures / 2)) 9>&-
        fi
    done
}

# matches FILE SIZE HASH: either may be empty. The hub gives a large file's SHA-256, and git's
# SHA-1 for a small one.
matches() {
    local size found=
    size=$(size_of "$1")
    [[ -f $1 && ${2:-$size} == "$size" ]] || return 1
    case ${#3} in
    64) found=$(sha256sum <"$1") ;;
    40) found=$({ printf 'blob %d\0' "$size" && cat "$1"; } | sha1sum) ;;
    esac
    [[ ${found%% *} == "$3" ]]
}

# fetch URL FILE SIZE HASH [CHECK...]: with no size or hash, those in the hub's reply count. CHECK
# is a command that is given the file. The file keeps a hidden name until it has passed.
fetch() {
    local partial=${2%/*}/.${2##*/}.part size hash
    echo "downloading $2" >&2
    for _ in 1 2; do # what an earlier run left may have been bad, so once more from the start
        transfer "$1" "$partial"
        size=${3:-$(reply 'x-linked-size: *([0-9]+)')}
        hash=${4:-$(reply 'x-linked-etag: *"?([0-9a-f]{64}|[0-9a-f]{40})')}
        if matches "$partial" "$size" "$hash" && { (($# == 4)) || "${@:5}" "$partial"; }; then
            sync "$partial"
            mv "$partial" "$2"
            return
        fi
        rm -f "$partial"
    done
    fail "$1 is not the expected file: its size, hash or header is wrong"
}
