#!/usr/bin/env bash
# Sets up .venv, serves a small model from two workers, runs a few jobs, and stops all that it started.
set -euo pipefail
source "$(dirname "$0")/environment.sh" worker

model="${TOWLINE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
port="$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
export TOWLINE_COORDINATOR="http://127.0.0.1:$port"
folder="$(mktemp -d)"
pids=()  # newest first, so that the workers stop before their coordinator

stop() {
    for pid in ${pids[@]+"${pids[@]}"}; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    rm -rf "$folder"
}
trap stop EXIT

start() {
    echo "\$ towline $* &"
    towline "$@" >"$folder/${#pids[@]}.log" 2>&1 &
    pids=("$!" ${pids[@]+"${pids[@]}"})
}

show() {
    printf '\n$ towline'
    for word in "$@"; do
        [[ "$word" == *" "* ]] && printf ' "%s"' "$word" || printf ' %s' "$word"
    done
    echo
    towline "$@"
}

start coordinator --port "$port" --state "$folder/state"
start worker --model "$model" --stages 2
start worker --model "$model" --stages 2

echo "Waiting for the workers to download and load $model."
until [ "$(cat "$folder"/*.log 2>/dev/null | grep -c ': ready$')" -ge 2 ]; do
    for pid in "${pids[@]}"; do
        kill -0 "$pid" 2>/dev/null || { tail -n 20 "$folder"/*.log >&2; exit 1; }
    done
    sleep 0.5
done

show submit "The capital of France is" --max-tokens 8 --temperature 0 --logprobs 3
show submit "Why did canal boats need horses?" --chat --max-tokens 60 --temperature 0
show status
