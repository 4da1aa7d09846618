#!/bin/sh
# Submits `asyncrl train` to a running Ray cluster, with the files in the current directory:
#
#   examples/clusters/ray_job.sh --engine vllm --learners 4 --generators 4 --out /shared/run
#
# Ray reads the cluster's token from RAY_AUTH_TOKEN, from the file that RAY_AUTH_TOKEN_PATH names, or from
# ~/.ray/auth_token. `ray get-auth-token` prints it on the head node. The token is not encrypted on its way,
# so reach the dashboard through a tunnel: `ssh -L 8265:127.0.0.1:8265 HEAD`, or `kubectl port-forward`.
set -eu
export RAY_AUTH_MODE="${RAY_AUTH_MODE:-token}"
exec ray job submit --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" --working-dir . -- \
    asyncrl train "$@"
