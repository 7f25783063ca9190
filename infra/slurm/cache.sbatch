#!/bin/bash
# The cache job, from the top of a checkout: sbatch infra/slurm/cache.sbatch RECIPE [KEY=VALUE]...
#SBATCH --job-name=dkd-cache
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
##SBATCH --gpus-per-node=4
#SBATCH --time=4:00:00
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
set -e
source dkd/launch/job.sh
# export GLOO_SOCKET_IFNAME=ib0 NCCL_SOCKET_IFNAME=ib0
run_or_requeue 165 50 srun --kill-on-bad-exit=1 infra/slurm/on-node launch/cache.py "$@"
