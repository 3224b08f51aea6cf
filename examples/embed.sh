#!/usr/bin/env bash
# A run, a submitted job and a stream, with the `nats` CLI and jq. The CLI reads NATS_URL and NATS_TOKEN itself.
set -euo pipefail
model=all-minilm-l6-v2

# The CLI exits with 0 after a refusal, and when nobody answers.
request() {
    nats request --raw --no-templates --timeout 60s "$@" | jq --compact-output --slurp '
        if length == 0 then error("no reply") else .[] end
        | if .error then error("\(.error.code): \(.error.message)") else . end'
}

show() {
    jq --raw-output --arg name "$1" '
        .output.items[0].vector | "\($name): \(length) dimensions, first \(.[0] * 10000 | round / 10000)"'
}

request "ortyard.run.$model" '{"texts": ["hello"]}' | show run

# With an id of your own, it is safe to submit again after a timeout.
id=example-$(date +%s)-$RANDOM
request --header "Ortyard-Id:$id" "ortyard.submit.$model" '{"texts": ["goodbye"]}' >/dev/null
request "ortyard.job.wait.$id" '' | show submit

# The CLI has to be told how many replies come: a chunk for each 32 texts, and the result.
texts=$(jq --null-input --compact-output '{texts: [range(80) | "text \(.)"]}')
request --header Ortyard-Stream:true --replies 4 --reply-timeout 60s "ortyard.run.$model" "$texts" |
    jq --raw-output --slurp '
        (.[:-1][] | "chunk: \(.items | length) vectors from \(.offset)"),
        (last | .output // error("the stream timed out") | "stream: \(.items | length) vectors")'
