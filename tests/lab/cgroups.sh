# shellcheck shell=bash
# Each node gets a cgroup of its own, which it sees as the root.

V1_CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)
V2_CONTROLLERS=(cpu cpuset memory pids)

unified() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

# create_cgroups NODE_DIRECTORY: records the groups in the file "cgroups" there.
create_cgroups() {
  local name controller group
  name=$(namespace "${1##*/}")
  if unified; then
    # A v2 group that holds processes cannot hand on controllers, so ours sit under the root.
    for controller in "${V2_CONTROLLERS[@]}"; do
      grep -qw "$controller" /sys/fs/cgroup/cgroup.subtree_control && continue
      echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
      echo "$controller" >>"$LAB_DIR/enabled-controllers"
    done
    echo "/sys/fs/cgroup/$name" >"$1/cgroups"
  else
    # Under the caller's own groups, so that its limits cover the lab.
    for controller in "${V1_CONTROLLERS[@]}"; do
      grep -E "^[0-9]+:([^:]*[,=])?$controller(,[^:]*)?:" /proc/self/cgroup | sed -E "s|^[^:]*:[^:]*:(.*)|/sys/fs/cgroup/$controller\1/$name|"
    done >"$1/cgroups"
  fi
  while read -r group; do
    mkdir -p "$group"
    if [[ $group == /sys/fs/cgroup/cpuset/* ]]; then
      cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
      cat "$group/../cpuset.mems" >"$group/cpuset.mems"
    fi
  done <"$1/cgroups"
}

join_cgroups() {
  local group
  while read -r group; do echo $BASHPID >"$group/cgroup.procs"; done <"$1/cgroups"
}

# Runs as the node's first process, in its own mount and cgroup namespaces. $1 is v1 or v2.
mount_cgroups() {
  local hierarchy controller
  if [ "$1" = v2 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/daemons
    # The process that holds the namespaces is outside this PID namespace; launch_node moves it.
    echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
    await delegate_controllers
    return
  fi
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ hierarchy _; do
    for controller in "${V1_CONTROLLERS[@]}"; do
      [[ ,${hierarchy#name=}, == *",$controller,"* ]] || continue
      mkdir "/sys/fs/cgroup/$controller"
      mount -t cgroup -o "${hierarchy/name=/none,name=}" cgroup "/sys/fs/cgroup/$controller"
    done
  done </proc/self/cgroup
}

delegate_controllers() { sed -E 's/(^| )/ +/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control; }

# vacate_cgroup NODE_DIRECTORY: on v2, moves the holder of the namespaces out of the node's root group.
vacate_cgroup() {
  unified || return 0
  await test -e "$(cat "$1/cgroups")/daemons"
  cat "$1/pid" >"$(cat "$1/cgroups")/daemons/cgroup.procs"
}

remove_cgroups() {
  local group
  [ -e "$1/cgroups" ] || return 0
  while read -r group; do
    [ ! -e "$group" ] || await find "$group" -depth -type d -delete
  done <"$1/cgroups"
}

restore_cgroup_controllers() {
  local controller
  [ -e "$LAB_DIR/enabled-controllers" ] || return 0
  while read -r controller; do
    # Refused while something else has come to use it.
    echo "-$controller" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control || true
  done <"$LAB_DIR/enabled-controllers"
}
