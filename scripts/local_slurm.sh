#!/bin/bash
# Run a command beside a one-node Slurm cluster on loopback, which lives only as long as the command.
# Needs root, and Debian's slurm-wlm and munge. It touches no Slurm or munge that is already set up.
#
#   scripts/local_slurm.sh pytest tests/scripts/test_slurm.py
#   scripts/local_slurm.sh bash

set -euo pipefail
if [[ $# == 0 || $EUID != 0 ]] || ! command -v slurmctld slurmd munged > /dev/null; then
    echo "Usage, as root and after 'apt-get install slurm-wlm munge': $0 COMMAND..." >&2
    exit 2
fi
# The daemons listen on the address of the host's name.
if [[ $(getent ahostsv4 "$(hostname)") != 127.* ]]; then
    echo "$(hostname) must resolve to a loopback address. Add it to /etc/hosts as 127.0.1.1." >&2
    exit 2
fi

folder=$(mktemp -d)
chmod 755 "$folder"
mkdir "$folder/state" "$folder/spool"
export SLURM_CONF=$folder/slurm.conf LOCAL_SLURM=$folder
cat > "$SLURM_CONF" << EOF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$folder/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=1024
PartitionName=local Nodes=localhost Default=YES
EOF

daemons=()
stop() {
    timeout 10 scancel --partition=local || true
    for _ in {1..40}; do
        [[ $(timeout 10 squeue --noheader) ]] || break
        sleep 1
    done
    kill "${daemons[@]}" || true
    wait
    rm -rf "$folder"
}
trap stop EXIT

start() {
    "$@" >> "$folder/daemons.log" 2>&1 &
    daemons+=($!)
}
await() {
    for _ in {1..60}; do
        "$@" && return
        sleep 0.5
    done
    cat "$folder/daemons.log" >&2
    exit 1
}
idle() { [[ $(sinfo --noheader --format=%t 2> /dev/null) == idle ]]; }

mungekey --create --keyfile="$folder/munge.key"
start munged --foreground --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed"
await test -S "$folder/munge.socket"
start slurmctld -D
start slurmd -D -N localhost
await idle
"$@"
