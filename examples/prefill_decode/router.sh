#!/bin/sh
# The router in front of the servers of prefill.toml and decode.toml. Send requests to its port 30000.
#
#   pip install vllm-router
#   ./router.sh http://10.0.0.1:8000 http://10.0.0.2:8000 [vllm-router's flags]
#
# For more servers, add --prefill URL and --decode URL. The router's default --kv-connector, nixl,
# is the protocol that kvplug speaks.
set -eu
prefill=${1:?the URL of a prefill server} decode=${2:?the URL of a decode server}
shift 2
exec vllm-router --vllm-pd-disaggregation --prefill "$prefill" --decode "$decode" "$@"
