#!/bin/bash
# The job that slurm.py submits: slurm_job.sh MAX_CRASHES MAX_RETRIES COMMAND...
set -uo pipefail
max_crashes=$1
max_retries=$2
shift 2
errors=$(mktemp)
trap 'rm -f "$errors"' EXIT

# SIGTERM reaches this script when Slurm is ending the job. After a preemption Slurm requeues it
# itself, and after scancel nobody should.
ended=false
trap 'ended=true' TERM

# The first task to exit must not take down one that is still saving. Some versions of srun do
# not inherit --cpus-per-task.
{
  srun --kill-on-bad-exit=0 --wait=300 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "$@" 2>&1 >&3 | (trap '' TERM && tee "$errors" >&2)
} 3>&1
status=$?

if ((status == 0)) || $ended; then exit $status; fi
# srun returns the highest status, so the tasks that lost a peer hide that peer's user error.
if ((status == 1)) || grep -q '^Error: ' "$errors"; then exit 1; fi
if ((status != 143)); then
  kind=crashes limit=$max_crashes
  if ((status == 75)); then kind=retries limit=$max_retries; fi
  echo $status >>"slurm-$SLURM_JOB_ID.$kind"
  if (($(wc -l <"slurm-$SLURM_JOB_ID.$kind") > limit)); then
    echo "Error: the run needs more than --max-$kind=$limit restarts." >&2
    exit $status
  fi
fi
scontrol requeue "$SLURM_JOB_ID"
exit $status
