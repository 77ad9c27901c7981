#!/bin/bash
# Start a server and train through it, on one node. Five minutes before the time limit the job checkpoints and queues
# itself again.
#
#   sbatch scripts/with_server.sbatch --model_path MODEL --drafter eagle3 --ckpt_save_path RUN
#
# Submit it with the Python environment active, and `vllm` on the PATH. By default a vLLM that extracts hidden states
# takes half of the GPUs, and the trainer has one rank on each of the others. These variables change that:
#
#   SERVER_GPUS     How many GPUs the server takes, or fewer if the model's heads do not divide by that.
#   SERVER_FLAGS    More flags for the server, such as --max-model-len 8192.
#   SERVE           Another server's command, without --host and --port.
#   RANKS_PER_NODE  The trainer's ranks.

#SBATCH --job-name=speculator
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

IFS=, read -ra gpus <<< "$CUDA_VISIBLE_DEVICES"
server_gpus=${SERVER_GPUS:-$(((${#gpus[@]} + 1) / 2))}
devices() { (IFS=, && echo "$*"); }
port=$((20000 + SLURM_JOB_ID % 10000))
export no_proxy=127.0.0.1${no_proxy:+,$no_proxy}

states=$(mktemp -d /dev/shm/speculator-states.XXXXXX) || exit
trap '[[ $server ]] && kill -- "-$server"; rm -rf "$states"' EXIT
server=
if [[ ! $SERVE ]]; then
    SERVE=$(python -m speculator vllm "$@" --hidden_states_path="$states" --server_gpus=$((server_gpus ? server_gpus : 1))) || exit
    server_gpus=${SERVE##* }
fi

# In a process group of its own, so that all of it ends with the job. If it dies, the trainer waits for its restart.
# vLLM refuses to extract hidden states under the allocator's expandable_segments.
CUDA_VISIBLE_DEVICES=$(devices "${gpus[@]:0:server_gpus}") \
    env -u PYTORCH_CUDA_ALLOC_CONF -u PYTORCH_ALLOC_CONF setsid bash -c "for start in 1 2 3; do $SERVE $SERVER_FLAGS --host 127.0.0.1 --port $port; done" &
server=$!
until curl --silent --fail --output /dev/null "http://127.0.0.1:$port/health"; do
    if ! kill -0 "$server" 2> /dev/null; then
        echo "The server did not start. Its own messages are above." >&2
        server= && exit 1
    fi
    sleep 1
done

# Seconds that the ranks get for their checkpoint, once they are asked to stop.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=200

# In the background, because bash runs a trap only between commands or during `wait`.
CUDA_VISIBLE_DEVICES=$(devices "${gpus[@]:server_gpus}") \
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    -m speculator.train_speculator "$@" --server="http://127.0.0.1:$port" &
job=$!

checkpoint() {
    kill -TERM "$job"
    wait "$job"
}
trap 'checkpoint; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'checkpoint; exit' TERM
wait "$job"
