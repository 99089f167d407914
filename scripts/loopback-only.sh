#!/bin/sh
# Runs a command in a network of its own, which has only loopback. It needs Linux, `unshare` and `ip`.
set -eu
as_self=
[ "$(id -u)" = 0 ] || as_self="--map-current-user --keep-caps"
# shellcheck disable=SC2016,SC2086
exec unshare --net $as_self sh -c 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"' sh "$@"
