#!/bin/sh
# Puts a VM to sleep and wakes it, warm and then cold, with a process's memory intact.
# It needs `torpor` on PATH, and removes the VM that it makes.
set -eu

vm=walk-through-$$
run() {
    printf '\n$ torpor'
    for word in "$@"; do
        case $word in
        *' '*) printf " '%s'" "$word" ;;
        *) printf ' %s' "$word" ;;
        esac
    done
    echo
    torpor "$@"
}

run create "$vm"
trap 'torpor rm "$vm" --purge --yes' EXIT

# A process that knows a secret which is written nowhere, and tells it when asked.
torpor exec "$vm" -- sh <<'GUEST'
mkfifo /tmp/ask /tmp/answer
sh -c 'secret=$(head -c 8 /dev/urandom | md5sum | head -c 8)
       while read _ </tmp/ask; do echo "process $$ remembers $secret" >/tmp/answer; done' </dev/null &
GUEST
ask() { run exec "$vm" -- sh -c 'echo >/tmp/ask; cat /tmp/answer'; }
ask

# Asleep, it has no process on the host and holds no memory.
run hibernate "$vm"
run ls
run restore "$vm"
ask

# Cold, it is only compressed chunks. Any command wakes it.
run hibernate "$vm" --cold
ask
run ls
