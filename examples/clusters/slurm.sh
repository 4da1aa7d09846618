#!/bin/bash
# Starts Ray on the job's nodes, and runs `asyncrl train` on it. Activate asyncrl's environment, and then:
#
#   sbatch --nodes 2 --gpus-per-node 8 --time 24:00:00 examples/clusters/slurm.sh --model M --out /shared/run
#
# The run saves and exits ten minutes before its time is up. The same command, or a requeue, resumes it.
#SBATCH --job-name=asyncrl
#SBATCH --exclusive
#SBATCH --signal=B:TERM@600
#SBATCH --no-kill
set -euo pipefail

# A token for this job alone. srun passes it on in the environment, which other users cannot read.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
head=$SLURMD_NODENAME
address=$(hostname):${RAY_PORT:-6379}

# A step for each node, so that with --no-kill a node's failure ends only its own engines.
start_ray() {
    srun --nodes=1 --ntasks=1 --whole --nodelist="$1" ray start --block --disable-usage-stats "${@:2}" &
}
start_ray "$head" --head --port="${address##*:}" --include-dashboard=false
timeout 300 sh -c "until ray health-check --address $address 2>/dev/null; do sleep 1; done"
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    [ "$node" = "$head" ] || start_ray "$node" --address="$address"
done

# The run divides the GPUs that it finds, so every node must have joined.
timeout 600 python - "$address" "$SLURM_JOB_NUM_NODES" <<'END'
import sys, time, ray
ray.init(sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
END

# With exec, Slurm's signal reaches the driver, and no process of Ray's. Slurm ends those when the driver exits.
exec asyncrl train --address "$address" "$@"
