#!/bin/bash
# A job script to adapt, if you prefer your own to --mode=launch:
#   sbatch scripts/clusters/train.sbatch --model=lm.GPT2Small --fdl.train_files='data/*.jsonl'
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none meshloop "$@"
status=$?
if [ "$status" = 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
