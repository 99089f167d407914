#!/bin/sh
# Shows that the proofs can fail. Applies each patch in tests/planted, or each one named, to a scratch
# copy of the tree, and runs the command on its first line, in which a test must then fail.
# With --check, only sees that every patch still applies.
set -eu
cd "$(dirname "$0")/.."
scratch=$PWD/target/planted
if [ "${1:-}" = --check ]; then
    status=0
    for bug in tests/planted/*.patch; do
        patch -s -f -p1 --dry-run < "$bug" > /dev/null || { echo "$bug no longer applies"; status=1; }
    done
    exit $status
fi
[ $# -gt 0 ] || set -- tests/planted/*.patch

rm -rf "$scratch/tree"
mkdir -p "$scratch/tree"
git ls-files -z --cached --others --exclude-standard | tar -c --null -T - | tar -xm -C "$scratch/tree"

# A copy of the built dependencies saves building them again, and keeps planted code out of the real build.
if [ -d target/debug ] && [ ! -d "$scratch/target" ]; then
    mkdir "$scratch/target"
    tar -c -C target --format=posix --exclude=incremental --exclude='*adcp[-_]ledger*' debug | tar -x -C "$scratch/target"
fi

status=0
for bug in "$@"; do
    name=$(basename "$bug" .patch)
    log=$scratch/$name.log
    command=$(sed -n '1s/^# Must fail: //p' "$bug")
    patch -s -f -p1 --no-backup-if-mismatch -d "$scratch/tree" < "$bug"
    (cd "$scratch/tree" && CARGO_TARGET_DIR=$scratch/target sh -c "$command") > "$log" 2>&1 || true
    patch -s -f -R -p1 --no-backup-if-mismatch -d "$scratch/tree" < "$bug"
    # A patch that does not compile has not been caught.
    if grep -q '^test result: FAILED' "$log"; then
        echo "caught      $name, by $command"
    else
        echo "NOT CAUGHT  $name: see $log"
        status=1
    fi
done
exit $status
