#!/usr/bin/env bash
# Builds release 0.1.0 from this repository's history, for the upgrade tests, and prints the binary's path.
set -euo pipefail
cd "$(dirname "$0")/.."
commit=0db5ab0
folder=$PWD/target/previous-release

if [ ! -x "$folder/adcp-ledger" ]; then
    source=$(mktemp -d)
    trap 'rm -rf "$source"' EXIT
    git archive "$commit" | tar -x -C "$source"
    # It starts from a copy of the dependencies that are built already, and overwrites nothing of this release.
    mkdir -p "$source/target/debug" "$folder"
    for part in .fingerprint build deps; do
        [ ! -d "target/debug/$part" ] || tar -c -C target/debug --exclude '*adcp?ledger*' --exclude 'e2e-*' --exclude '*.rcgu.o' "$part" |
            tar -x -C "$source/target/debug"
    done
    # An example is built too, so that the dependencies have the features that they were built with.
    (cd "$source" && cargo build --locked --quiet --workspace --bin adcp-ledger --example caller --target-dir target)
    cp "$source/target/debug/adcp-ledger" "$folder/"
fi
echo "$folder/adcp-ledger"
