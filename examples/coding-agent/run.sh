#!/bin/sh
# Usage: run.sh ROOTFS.tar [HOME]
# A coding agent's life: it clones a repository, serves, sleeps by itself, wakes on a request with its memory
# intact and a fresh credential, and races five fixes. make-rootfs.sh builds the image.
# It needs torpor, git, curl and python3 on PATH. It runs a fleet of its own, which is kept if HOME is given.
set -eu

rootfs=${1:?usage: run.sh ROOTFS.tar [HOME]}
kept_home=${2:-}
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
export TORPOR_HOME="${kept_home:-$work/home}"
unset TORPOR_SOCKET TORPOR_TOKEN
forge=

finish() {
    [ -z "$forge" ] || kill "$forge"
    [ -n "$kept_home" ] || torpor stop >/dev/null || true
    rm -rf "$work"
}
trap finish EXIT
trap 'exit 130' INT TERM

run() {
    printf '\n$ torpor %s\n' "$*"
    torpor "$@"
}
await() {
    for _ in $(seq 1200); do
        "$@" && return
        sleep 0.5
    done
    echo "gave up waiting for: $*" >&2
    return 1
}
field() { torpor show coder --json | python3 -c "import json, sys; print(json.load(sys.stdin)$1)"; }
is_asleep() { [ "$(field '["state"]')" = hibernated ]; }

# A git server on the host stands in for a forge. In a guest 127.0.0.1 is the guest, so this takes 127.0.0.2.
cp -r "$here/project" "$work/app"
git -C "$work/app" init --quiet
git -C "$work/app" add .
git -C "$work/app" -c user.name=example -c user.email=example@localhost commit --quiet -m "Add the app"
git -C "$work/app" update-server-info
# `python3 -m http.server` would first ask DNS for the name of that address.
serve='import http.server, os, socketserver, sys
os.chdir(sys.argv[1])
server = socketserver.ThreadingTCPServer(("127.0.0.2", 0), http.server.SimpleHTTPRequestHandler)
print("serving on port", server.server_address[1])
server.serve_forever()'
python3 -u -c "$serve" "$work/app" >"$work/forge.log" 2>&1 &
forge=$!
await grep -qs ' port ' "$work/forge.log"
forge_address=127.0.0.2:$(sed -n 's/.* port \([0-9]*\).*/\1/p' "$work/forge.log")

# The credential is read from this file at every wake.
mkdir -p "$TORPOR_HOME"
echo monday >"$TORPOR_HOME/example-token"
printf '\n[credentials.token]\nfile = "%s"\n' "$TORPOR_HOME/example-token" >>"$TORPOR_HOME/config.toml"

run image import debian "$rootfs"
run create coder --image debian --publish 0:8000 --allow "$forge_address" --credential token \
    --run "git clone http://$forge_address/.git app && exec python3 app/server.py"
url=http://127.0.0.1:$(field '["ports"][0]["host_port"]')/
visit() { curl --silent --fail --noproxy '*' "$url"; }
printf '\n$ curl %s\n' "$url"
await visit

run set coder --idle 2s
await is_asleep
run show coder

echo tuesday >"$TORPOR_HOME/example-token"
printf '\n$ curl %s\n' "$url"
visit
run set coder --idle 5m
run show coder

# Each fork applies the fix with its own number. The original is not touched.
run race coder --count 5 --cwd /workspace/app --judge 'python3 -B test_median.py' -- sh try-fix.sh
winner=$(torpor ls --json | python3 -c 'import json, sys; print(*(vm["name"] for vm in json.load(sys.stdin) if vm["parent"]))')
run exec "$winner" -- git -C app diff
