#!/usr/bin/env bash
# What `make install` and `make dist` give, used as a program outside the checkout would use it.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

prefix="$scratch/the prefix"
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig LD_LIBRARY_PATH=$prefix/lib
STRICT=(-Wall -Wextra -pedantic -Werror)
read -ra compiler <<<"${CC:-cc}" # such as "ccache cc"

# compile PKG_CONFIG_FLAGS COMMAND...: pkg-config escapes spaces, which xargs understands.
compile() { xargs pkg-config llmc <<<"$1" | xargs "${@:2}"; }
shared() { compile '--cflags --libs' "${compiler[@]}" -std=c99 "${STRICT[@]}" "$@"; }
files_in() { (cd "$1" && find . ! -type d | sort | xargs); }

installs_under_destdir_and_uninstalls() {
    make -sC "$root" install PREFIX="$prefix"
    make -sC "$root" install PREFIX=/opt/llmc DESTDIR="$PWD/stage"
    local version
    version=$(pkg-config --modversion llmc)
    equal "$("$prefix/bin/llmc" --version)" "llmc $version"
    equal "$(files_in stage/opt/llmc)" "./bin/llmc ./include/llmc/llmc.h ./include/llmc/ops.h \
./lib/libllmc.a ./lib/libllmc.so ./lib/libllmc.so.$version ./lib/libllmc.so.1 ./lib/pkgconfig/llmc.pc"
    says stage/opt/llmc/lib/pkgconfig/llmc.pc 'prefix=/opt/llmc'
    lacks stage/opt/llmc/lib/pkgconfig/llmc.pc stage
    says <(readelf -d stage/opt/llmc/lib/libllmc.so) '[libllmc.so.1]'
    make -sC "$root" uninstall PREFIX=/opt/llmc DESTDIR="$PWD/stage"
    prints_nothing files_in stage
}

each_header_stands_alone_in_c99_and_cxx() {
    local header
    for header in llmc ops; do
        printf '#include <llmc/%s.h>\nint main(void) { llmc_device_close(NULL); }\n' $header |
            tee program.c >program.cpp
        shared program.c -o program && ./program
        compile '--cflags --libs' "${CXX:-c++}" -std=c++11 "${STRICT[@]}" program.cpp -o program
        ./program
    done
}

exports_are_the_headers_functions_and_are_in_the_manual() {
    cat "$prefix"/include/llmc/*.h | tr -d '\n' | grep -oE 'LLMC_API [a-z][^(;#]*\(' |
        grep -oE 'llmc_\w+\(' | tr -d '(' | sort >declared
    holds "$(wc -l <declared) > 40"
    nm -D --defined-only --format=just-symbols "$prefix/lib/libllmc.so" | sort | diff - declared
    grep -oE 'llmc_\w+' "$root/docs/c-api.md" | sort -u >documented
    prints_nothing comm -13 documented declared
    # Weak symbols are C++ templates' and merge with a program's own.
    nm -g --defined-only "$prefix/lib/libllmc.a" >symbols
    # shellcheck disable=SC2016 # the fields are awk's
    prints_nothing awk '$2 ~ /[TDBR]/ && $3 !~ /llmc/' symbols
}

the_fused_loss_example_learns_linked_either_way() {
    shared "$root/examples/fused_loss.c" -o shared
    compile '--static --cflags --libs' "${compiler[@]}" "$root/examples/fused_loss.c" -o static \
        -l:libllmc.a -Wl,--as-needed
    lacks <(readelf -d static) libllmc
    ./shared >out
    LD_LIBRARY_PATH='' ./static | cmp - out
    equal "$(head -n 1 out)" "$(awk 'BEGIN { printf "loss %.4f", log(4096) }')"
    holds "$(tail -n 1 out | cut -d' ' -f2) < 4"
}

the_weighted_example_learns_its_weights() {
    shared "$root/examples/weighted_tokens.c" -o weighted
    ./weighted | tr -d , >out
    equal "$(wc -l <out)" 3
    local weight loss
    while read -r _ _ _ weight _ loss; do holds "(exp(-$loss) - $weight) ^ 2 < 0.01 ^ 2"; done <out
}

the_finetuning_example_shares_checkpoints_with_the_trainer() {
    shared "$root/examples/finetune.c" -o finetune
    ./finetune demo text.txt whole 20 >out
    holds "$(sed -n 's/^held-out loss //p' out) < 3.5"
    ./finetune demo text.txt run 10
    ./finetune demo text.txt run 20 | cmp - <(tail -n +2 out)
    same_checkpoint whole run 20
    ./finetune run text.txt tuned 1
    llmc generate --model tuned --prompt 1 --max-tokens 4
    refused 1 --restart-data llmc train -i text.txt -t 64 -x 22 -v 0 -s 0 -o run -y 1
    llmc train -i text.txt -t 64 -x 22 -v 0 -s 0 -o run -y 1 --restart-data
    ./finetune demo text.txt run 23
    equal "$(saved_steps run)" '10 20 22 23'
    refused 1 'unknown model' ./finetune absent text.txt run 1
}

nothing_leaks() {
    echo 'int main(void) { return 0; }' >empty.c
    { "${compiler[@]}" -fsanitize=leak empty.c -o empty && ./empty; } || skip 'LeakSanitizer does not run here'
    compile '--static --libs' "${compiler[@]}" -fsanitize=leak -I"$root" "$root/dev/tests/test_library.c" \
        -o library -l:libllmc.a
    (cd "$root" && "$OLDPWD/library")
}

# Unoptimized and for the CPU, to be quick.
the_archive_builds_and_runs_the_demo_with_no_sources() {
    [[ -e $root/.git ]] || skip 'not a git checkout'
    make -sC "$root" dist DIST_FOLDER="$PWD"
    tar xf llmc-*.tar.gz
    env -u MAKEFLAGS -u BUILD make -sC llmc-*/ -j2 install NO_CUDA=1 CFLAGS=-O0 PREFIX="$PWD/own"
    rm -r llmc-*
    own/bin/llmc train -x 2 -b 1 -m 1 -g 8 >out
    says out 'step    2/2'
    says out 'generating:'
}

run_tests installs_under_destdir_and_uninstalls each_header_stands_alone_in_c99_and_cxx \
    exports_are_the_headers_functions_and_are_in_the_manual \
    the_fused_loss_example_learns_linked_either_way the_weighted_example_learns_its_weights \
    the_finetuning_example_shares_checkpoints_with_the_trainer nothing_leaks \
    the_archive_builds_and_runs_the_demo_with_no_sources
