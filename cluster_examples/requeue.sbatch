#!/bin/bash
# Runs a contractile command on all nodes of the job. Shortly before the time limit it
# stops, goes back into the queue, and later continues from the tiles it had finished.
#
#     sbatch requeue.sbatch matmul A.npy B.npy -o C.zarr
#
#SBATCH --job-name=contractile
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
readonly RESUMABLE=75
readonly MOST_RESTARTS=${MOST_RESTARTS:-50}

# In the background, because bash runs no trap while a foreground command does.
contractile "$@" --slurm --resume &
job=$!

# USR1 is the warning asked for above. TERM comes from scancel or from preemption,
# and then it is for Slurm to say whether the job runs again.
out_of_time=false
trap 'signalled=true out_of_time=true; kill -TERM "$job" 2>/dev/null' USR1
trap 'signalled=true; kill -TERM "$job" 2>/dev/null' TERM

# A signal makes `wait` return early, so wait again for the command's own status.
signalled=true
while $signalled; do
    signalled=false
    wait "$job"
    status=$?
done

# 143 is death by TERM: the warning came while Python was still starting.
if $out_of_time && ((status == RESUMABLE || status == 143)); then
    if ((${SLURM_RESTART_COUNT:-0} < MOST_RESTARTS)); then
        echo "out of time: requeueing job $SLURM_JOB_ID"
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "unfinished after $MOST_RESTARTS restarts: submit it again to go on" >&2
    fi
fi
exit "$status"
