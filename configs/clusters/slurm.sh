#!/usr/bin/env bash
# Starts Ray on the allocation and runs a job on it. Before the time limit or a preemption it
# saves, and goes back into the queue. docs/clusters.md says how far this is checked.
#   sbatch slurm.sh job.yaml cluster.accelerator=gpu cluster.devices_per_host=8 cluster.slices=4
#SBATCH --job-name=shoal --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
#SBATCH --time=04:00:00 --requeue --open-mode=append --signal=B:USR1@300
set -uo pipefail

head=$(hostname --ip-address | cut --delimiter=' ' --fields=1)
port=${SHOAL_RAY_PORT:-6379}
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
node=(ray start --block --object-store-memory=200000000)

"${node[@]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false &
started=($!)
trap 'kill "${started[@]}" 2>/dev/null; wait' EXIT
until ray health-check --address="$head:$port" 2>/dev/null; do
    kill -0 "${started[0]}" || exit 1
    sleep 1
done
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --no-kill \
        "${node[@]}" --address="$head:$port" &
    started+=($!)
fi

arguments=()
for argument; do # after a requeue, --fresh would move the run aside again
    [[ $argument == --fresh && ${SLURM_RESTART_COUNT:-0} != 0 ]] || arguments+=("$argument")
done
shoal run "${arguments[@]}" --address="$head:$port" &
run=$! warned=
trap 'warned=yes; kill -TERM $run' USR1
trap 'kill -TERM $run' TERM # from scancel, or from a preemption that Slurm requeues by itself
while kill -0 $run 2>/dev/null; do wait $run; done # a signal ends a wait early
wait $run
code=$?

if [[ $code == 75 && $warned ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
