# The ranks stop at their next step once this file exists. Slurm's warning, USR1, would kill a launcher.
export DKD_STOP_FILE=$SLURM_SUBMIT_DIR/.stop-$SLURM_JOB_ID
rm -f "$DKD_STOP_FILE"
asked=''
trap 'asked=yes; touch "$DKD_STOP_FILE" || true' USR1 TERM
trap 'rm -f "$DKD_STOP_FILE"' EXIT

# A node's Slurm name need not resolve, but its address does.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(sinfo --noheader --Node --nodes="$first_node" --format=%o | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# A busy controller lets requests time out.
insist() { "$@" || { sleep 2 && "$@"; } || { sleep 5 && "$@"; }; }

# Usage: run_or_requeue SECONDS_TO_SAVE MAX_REQUEUES COMMAND...
# Only a job that was asked to stop is requeued: one that fails for its own reasons would fail again.
run_or_requeue() {
  local seconds=$1 most=$2 ranks status=0
  "${@:3}" &
  ranks=$!
  wait "$ranks" || status=$?  # A signal ends this wait.
  [[ $status != 0 && (-n $asked || -e $DKD_STOP_FILE || $status == 143) ]] || return "$status"
  if timeout "$seconds" tail --pid="$ranks" -f /dev/null && wait "$ranks"; then return; fi
  if [[ $(insist squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != RUNNING ]]; then
    echo "Slurm is ending this job. It may requeue one that it pre-empts, but not one that was cancelled." >&2
  elif ((${SLURM_RESTART_COUNT:-0} < most)); then
    echo "Requeuing job $SLURM_JOB_ID." >&2
    insist scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Job $SLURM_JOB_ID has been requeued $most times. Submit it again to go on." >&2
  fi
  return 75
}
