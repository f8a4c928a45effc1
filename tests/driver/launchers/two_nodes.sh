#!/usr/bin/env bash
# Makes the nodes n1 and n2, joined by one cable and with no way out, and keeps them until it is killed.
# With `slurm`, a Slurm cluster runs on them. Usage, as root: two_nodes.sh EMPTY_FOLDER [slurm]
set -euo pipefail
if [ $$ != 1 ]; then
  exec unshare --net --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
state=$1
export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=$state/slurm.conf

hostname n1
mount -t tmpfs tmpfs /run
# The longer names are those that Lepton would give.
printf '127.0.0.1 localhost\n10.91.0.1 n1 job-0.pods\n10.91.0.2 n2 job-1.pods\n' > "$state/hosts"
echo 'hosts: files' > "$state/nsswitch.conf"
mount --bind "$state/hosts" /etc/hosts
mount --bind "$state/nsswitch.conf" /etc/nsswitch.conf

ip netns add n2
ip link add cable1 type veth peer name cable2 netns n2
ip address add 10.91.0.1/24 dev cable1
ip -netns n2 address add 10.91.0.2/24 dev cable2
for link in lo cable1; do ip link set $link up; done
for link in lo cable2; do ip -netns n2 link set $link up; done
cat > "$state/on-n2" <<'SCRIPT'
#!/bin/sh
exec nsenter --net=/run/netns/n2 unshare --uts sh -c 'hostname n2; exec "$@"' - "$@"
SCRIPT
chmod +x "$state/on-n2"

if [ "${2:-}" = slurm ]; then
  mkdir /run/munge "$state"/{controller,n1,n2,gpus}
  for gpu in 0 1; do mknod "$state/gpus/$gpu" c 1 3; done
  echo "Name=gpu File=$state/gpus/[0-1]" > "$state/gres.conf"
  cat > "$SLURM_CONF" <<CONF
ClusterName=tandem
SlurmctldHost=n1
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmdPidFile=/run/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
KillWait=10
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n[1-2] CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=main Nodes=n[1-2] Default=YES
PartitionName=closed Nodes=n[1-2] State=DOWN
CONF
  mungekey --keyfile /run/munge/key
  munged --force --key-file /run/munge/key --log-file "$state/munge.log" --seed-file /run/munge/seed
  slurmctld -D &> "$state/controller.log" &
  slurmd -D &> "$state/n1.log" &
  "$state/on-n2" slurmd -D &> "$state/n2.log" &
  until [ "$(sinfo --noheader --partition main --format '%D %t' 2> /dev/null)" = '2 idle' ]; do sleep 0.2; done
fi
touch "$state/ready"
while :; do sleep 1000 & wait $!; done
