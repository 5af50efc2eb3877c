#!/bin/bash
# Run on every node that is to work. KEYS is the folder from make_keys.py. Further
# arguments go to `dask worker`, such as --nthreads 8 --memory-limit 16GB.
set -eu
keys=${1:?usage: start_worker.sh KEYS [OPTION...]}
shift

# Dask imports from its temporary directory, which by default all users share.
DASK_TEMPORARY_DIRECTORY=$(mktemp -d "${DASK_TEMPORARY_DIRECTORY:-${TMPDIR:-/tmp}}/dask-XXXXXXXX")
export DASK_TEMPORARY_DIRECTORY

DASK_CONFIG="$keys/dask.json" exec dask worker \
    --scheduler-file "$keys/scheduler-file" --death-timeout 120 \
    --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
