#!/bin/sh
# Installs PostgreSQL's binaries if they are missing. The demo and the tests run private servers from them.
set -eu

oldest=15

is_usable() {
    [ -x "$1/postgres" ] && [ -x "$1/initdb" ] || return 1
    major=$("$1/initdb" --version | sed 's/^[^0-9]*\([0-9]*\).*/\1/')
    [ "${major:-0}" -ge "$oldest" ]
}

# The places that adcp-ledger looks in.
is_installed() {
    on_path=$(command -v postgres) && is_usable "$(dirname "$(readlink -f "$on_path")")" && return
    for dir in /usr/lib/postgresql/*/bin /usr/pgsql-*/bin /opt/homebrew/opt/postgresql*/bin \
        /usr/local/opt/postgresql*/bin /home/linuxbrew/.linuxbrew/opt/postgresql*/bin \
        /Applications/Postgres.app/Contents/Versions/*/bin; do
        is_usable "$dir" && return
    done
    return 1
}

fail() {
    echo "$1" >&2
    exit 1
}

if [ -n "${ADCP_LEDGER_PG_BIN:-}" ]; then
    is_usable "$ADCP_LEDGER_PG_BIN" || fail "PostgreSQL $oldest or later is not in $ADCP_LEDGER_PG_BIN, which ADCP_LEDGER_PG_BIN names."
    exit 0
fi
is_installed && exit 0

by_hand="Install PostgreSQL $oldest or later, or set ADCP_LEDGER_PG_BIN to the folder that holds initdb and postgres."
if command -v apt-get >/dev/null; then
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    echo "PostgreSQL's binaries are missing. Installing them with: ${sudo:+sudo }apt-get install postgresql" >&2
    { $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends postgresql; } ||
        fail "That failed. $by_hand"
elif command -v brew >/dev/null; then
    echo "PostgreSQL's binaries are missing. Installing them with: brew install postgresql@17" >&2
    brew install postgresql@17 || fail "That failed. $by_hand"
else
    fail "PostgreSQL's binaries are missing, and there is no apt or Homebrew. $by_hand"
fi
is_installed || fail "The packaged PostgreSQL is too old. $by_hand"
