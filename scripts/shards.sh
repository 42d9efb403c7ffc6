# shellcheck shell=bash
# Functions that write token shards from the shell, on standard output.

# little_endian BITS NUMBER...
little_endian() {
    local number shift byte
    for number in "${@:2}"; do
        for ((shift = 0; shift < $1; shift += 8)); do
            printf -v byte '\\x%02x' $((number >> shift & 255))
            printf %b "$byte"
        done
    done
}

# shard_header BITS TOKENS: BITS is each token's, 16 or 32
shard_header() {
    if (($1 == 16)); then little_endian 32 20240520 1 "$2"; else little_endian 32 20240801 7 "$2"; fi
    head -c 1012 /dev/zero
}
