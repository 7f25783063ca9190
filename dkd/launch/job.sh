# The ranks stop at their next step once this file exists. Slurm's warning, USR1, would kill a launcher.
export DKD_STOP_FILE=$SLURM_SUBMIT_DIR/.stop-$SLURM_JOB_ID
rm -f "$DKD_STOP_FILE"
got_signal=''
trap 'got_signal=yes; touch "$DKD_STOP_FILE" || true' USR1 TERM
trap 'rm -f "$DKD_STOP_FILE"' EXIT

# The ranks meet at the first node's address, because its name in Slurm need not resolve.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(sinfo --noheader --Node --nodes="$first_node" --format=%o | sed -n 1p)
export MASTER_ADDR
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi

# Runs a command up to three times, because a busy controller lets requests time out.
with_retries() {
  "$@" || { sleep 2 && "$@"; } || { sleep 5 && "$@"; }
}

# Usage: run_or_requeue SECONDS_TO_SAVE MAX_REQUEUES COMMAND...
# Only a job that was asked to stop is requeued: one that fails for its own reasons would fail again.
run_or_requeue() {
  local seconds_to_save=$1
  local max_requeues=$2
  local status=0

  "${@:3}" &
  local pid=$!
  wait "$pid" || status=$?  # A signal ends this wait while the command still runs.
  if [[ $status == 0 ]]; then
    return 0
  fi
  if [[ -z $got_signal && ! -e $DKD_STOP_FILE && $status != 143 ]]; then  # 143 is an end by TERM.
    return "$status"
  fi

  # The ranks get time to save a checkpoint. If they finish their work instead, the job has succeeded.
  if timeout "$seconds_to_save" tail --pid="$pid" -f /dev/null && wait "$pid"; then
    return 0
  fi

  if [[ $(with_retries squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != RUNNING ]]; then
    echo "Slurm is ending this job. It may requeue one that it pre-empts, but not one that was cancelled." >&2
  elif ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "Requeuing job $SLURM_JOB_ID." >&2
    with_retries scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Job $SLURM_JOB_ID has been requeued $max_requeues times. Submit it again to go on." >&2
  fi
  return 75  # EX_TEMPFAIL
}
