#!/bin/sh
# Usage: make-rootfs.sh FILE.tar
# Builds a Debian root filesystem with Python, pytest, SQLite and git. It needs mmdebstrap, and no root.
set -eu

file=${1:?usage: make-rootfs.sh FILE.tar}
# On a Debian host this is its own release, from its own mirror.
# shellcheck disable=SC2016
source=$(apt-get indextargets --format '$(CODENAME) $(REPO_URI)' 'Label: Debian' 'Component: main' 2>/dev/null |
    grep -v '^[a-z]*-' | head -n 1)
source=${source:-stable http://deb.debian.org/debian}

trap 'rm -f "$file.part"' EXIT
mmdebstrap --variant=apt --format=tar --include=python3,python3-venv,python3-pip,python3-pytest,sqlite3,git,ca-certificates,curl \
    "${source% *}" "$file.part" "deb ${source#* } ${source% *} main"
mv "$file.part" "$file"
