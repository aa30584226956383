# shellcheck shell=sh disable=SC2016,SC2012,SC2046
# Prints a "fact = value" line for everything that a guest and a container are compared on.

echo "identity = $(id) $HOME $PATH $FROM_IMAGE $(umask)"
echo "descriptors =" $(ls /proc/self/fd)
sed -nE 's/^(SigBlk|SigIgn|NoNewPrivs|Seccomp|CapEff):\s*/\1 = /p' /proc/self/status
while read -r _ place kind options _; do
    flags=
    for flag in ro nosuid nodev noexec; do
        case ,$options, in *,$flag,*) flags="$flags $flag" ;; esac
    done
    case $place in /proc/*|/sys/firmware) ;; *) echo "mount $place = $kind$flags" ;; esac
done < /proc/mounts
stat -c 'mode %n = %F %a %u:%g' / /dev /proc /sys /dev/pts /dev/shm /dev/mqueue
for device in /dev/*; do
    if [ -L "$device" ] && [ "$device" != /dev/ptmx ]; then echo "link $device = $(readlink "$device")"
    elif [ -c "$device" ]; then stat -L -c 'device %n = %a %u:%g %t,%T' "$device"
    fi
done
# Docker and Torpor both replace the two files that are left out.
find /etc /home /root /run /tmp /var /usr/bin /usr/sbin -name torpor-test -prune -o \
    ! -path /etc/hostname ! -path /etc/resolv.conf -printf 'file %p = %y %m %U:%G %l\n' 2>/dev/null
try() {
    if (eval "$2") >/dev/null 2>&1; then echo "can $1 = yes"; else echo "can $1 = no"; fi
}
for place in / /tmp /var/tmp /run /run/lock /run/app /dev/shm /home/app; do
    try "write in $place" 'echo "#!/bin/sh" > $place/probe'
    try "run from $place" 'chmod +x $place/probe && $place/probe'
    rm -f $place/probe 2>/dev/null
done
try "link from /tmp to /var/tmp" 'cd /tmp; touch l; ln l /var/tmp/l; s=$?; rm -f l /var/tmp/l; exit $s'
try "open a terminal" 'exec 3<> /dev/ptmx'
echo "can reopen its output = yes" >> /dev/stdout
