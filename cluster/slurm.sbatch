#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and runs one attrdet command there. Never launched.
# Submit it from the checkout, with attrdet's environment active and on a shared filesystem:
#   sbatch cluster/slurm.sbatch run /shared/photos --out /shared/runs/first
# A job that is requeued, or submitted again after its time limit, goes on where it stopped.
#SBATCH --job-name=attrdet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --requeue
set -euo pipefail

RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(openssl rand -hex 32)}  # Set your own to use the dashboard.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
port=$((20000 + SLURM_JOB_ID % 10000))
address=$SLURMD_NODENAME:$port

start_node() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        cluster/start-node --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
}

start_node "$SLURMD_NODENAME" --head --port="$port"
head=$!
until ray status --address="$address" > /dev/null 2>&1; do
    kill -0 "$head"  # Ends the job if the head has failed.
    sleep 2
done
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    [[ $node == "$SLURMD_NODENAME" ]] || start_node "$node" --address="$address"
done

# The other nodes are used as they join. Slurm ends them all when this script ends.
attrdet "$@" --address "$address"
