#!/usr/bin/env bash
# A broker and the learner on the first node; on each other node, a relay and an actor for each remaining core.
#
#   sbatch deploy/slurm/train.sbatch AGENT ENV_ID [the learner's options]
#
# Submit it from a folder that every node sees, with `tensorbroker` on the PATH.
#
#SBATCH --job-name=tensorbroker
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

if (($# < 2 || SLURM_JOB_NUM_NODES < 2)); then
    echo "usage: sbatch --nodes=N train.sbatch AGENT ENV_ID [the learner's options], where N is 2 or more" >&2
    exit 2
fi
export AGENT=$1 ENV_ID=$2
shift 2

# Other jobs may share the nodes, so ports follow the job's id, and even the relays on loopback want keys.
export RUN=$PWD/runs/slurm-$SLURM_JOB_ID PORT=$((20000 + SLURM_JOB_ID % 4000 * 3))
export TENSORBROKER_KEYS=$RUN/keys TENSORBROKER_KEY=$RUN/keys/client.key TENSORBROKER_HTTP_TOKEN_FILE=$RUN/keys/token
export TENSORBROKER_ADDRESS=127.0.0.1:$PORT # on each node, its own broker or relay

# A node's name is Slurm's own, and need not resolve. Slurm reaches the node by its NodeAddr.
FIRST_ADDRESS=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p') || true
export FIRST_ADDRESS FIRST_NAME=$SLURMD_NODENAME

# This runs on the other nodes, where srun has also set the address that it was started from.
first_node() {
    if [[ $FIRST_ADDRESS ]] && getent ahostsv4 "$FIRST_ADDRESS" >/dev/null; then
        echo "$FIRST_ADDRESS"
    else
        echo "${SLURM_LAUNCH_NODE_IPADDR:-${FIRST_ADDRESS:-$FIRST_NAME}}"
    fi
}

# One node of actors. It fails only if they all do.
act() {
    files=$RUN/relay-$SLURMD_NODENAME actors=() status=1
    trap 'tensorbroker stop --pid-file "$files.pid"' EXIT # without cgroups, Slurm loses track of a daemon
    tensorbroker serve --daemon --pid-file "$files.pid" --log-file "$files.log" \
        --bind "$TENSORBROKER_ADDRESS" --pub "127.0.0.1:$((PORT + 1))" --http "127.0.0.1:$((PORT + 2))" \
        --upstream "$(first_node):$PORT" --upstream-key "$TENSORBROKER_KEY" || return
    for _ in $(seq $((SLURM_CPUS_PER_TASK > 1 ? SLURM_CPUS_PER_TASK - 1 : 1))); do
        tensorbroker actor "$AGENT" --env "$ENV_ID" &
        actors+=($!)
    done
    for actor in "${actors[@]}"; do
        wait "$actor" && status=0
    done
    return $status
}
export -f first_node act

# The learner writes its results before the broker goes. Slurm ends the other nodes' processes with the job.
finish() {
    if kill "${learner:-}" 2>/dev/null; then wait "$learner" || true; fi
    tensorbroker stop --pid-file "$RUN/broker.pid"
}
trap finish EXIT
trap 'exit 143' TERM

# A job that was requeued finds its keys and its checkpoint.
mkdir -p "$RUN"
if [[ ! -e $TENSORBROKER_KEYS ]]; then
    tensorbroker keygen "$TENSORBROKER_KEYS"
    od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$TENSORBROKER_HTTP_TOKEN_FILE"
fi
if [[ -e $RUN/resume.npz ]]; then set -- --resume "$@"; fi

tensorbroker serve --daemon --pid-file "$RUN/broker.pid" --log-file "$RUN/broker.log" \
    --bind "0.0.0.0:$PORT" --pub "0.0.0.0:$((PORT + 1))" --http "0.0.0.0:$((PORT + 2))"

tensorbroker learner "$AGENT" --env "$ENV_ID" --out "$RUN" "$@" &
learner=$!

# Without actors, the learner would wait until the time limit.
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes=$others --ntasks=$others --cpus-per-task="$SLURM_CPUS_PER_TASK" --exclude="$SLURMD_NODENAME" \
    --export=ALL bash -c act || kill $$ 2>/dev/null &

wait "$learner"
