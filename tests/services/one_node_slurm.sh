#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster that has only loopback, and ends with it.
# Usage, as root: one_node_slurm.sh EMPTY_FOLDER COMMAND...
set -euo pipefail
if [ $$ != 1 ]; then
  exec unshare --net --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
state=$1
shift
export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=$state/slurm.conf

hostname localhost
ip link set lo up
# Slurm resolves names with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs tmpfs /run
mkdir /run/munge "$state/controller" "$state/node"

cat > "$SLURM_CONF" <<CONF
ClusterName=tandem
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=only Nodes=localhost Default=YES
CONF

mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file "$state/munge.log" --seed-file /run/munge/seed
slurmctld -D &> "$state/controller.log" &
slurmd -D &> "$state/node.log" &
until [ "$(sinfo --noheader --format %t 2> /dev/null)" = idle ]; do
  if ((SECONDS > 90)); then
    tail "$state"/*.log
    exit 1
  fi
  sleep 0.5
done
"$@"
