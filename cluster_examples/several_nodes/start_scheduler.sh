#!/bin/bash
# Run on one node. KEYS is the folder from make_keys.py, and ADDRESS is this node's
# address as the other nodes see it. Further arguments go to `dask scheduler`.
set -eu
usage="usage: start_scheduler.sh KEYS ADDRESS [OPTION...]"
keys=${1:?$usage} address=${2:?$usage}
shift 2

# Dask imports from its temporary directory, which by default all users share.
DASK_TEMPORARY_DIRECTORY=$(mktemp -d "${DASK_TEMPORARY_DIRECTORY:-${TMPDIR:-/tmp}}/dask-XXXXXXXX")
export DASK_TEMPORARY_DIRECTORY

# Dask always opens an HTTP port, which asks for no key, so it stays on loopback.
DASK_CONFIG="$keys/dask.json" exec dask scheduler \
    --protocol tls --host "$address" --port 0 \
    --scheduler-file "$keys/scheduler-file" \
    --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
