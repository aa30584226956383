#!/bin/sh
# Usage: make-base.sh FILE.tar
# Builds a Debian root filesystem that suits E2B's default template: bash, Python, git, curl and sudo, and the
# user `user`. It needs mmdebstrap, and no root. Import it with: torpor image import base FILE.tar
set -eu

file=${1:?usage: make-base.sh FILE.tar}
# On a Debian host this is its own release, from its own mirror.
# shellcheck disable=SC2016
source=$(apt-get indextargets --format '$(CODENAME) $(REPO_URI)' 'Label: Debian' 'Component: main' 2>/dev/null |
    grep -v '^[a-z]*-' | head -n 1)
source=${source:-stable http://deb.debian.org/debian}

mkdir -p "$(dirname "$file")"
trap 'rm -f "$file.part"' EXIT
# shellcheck disable=SC2016
mmdebstrap --variant=apt --format=tar \
    --include=python3,python-is-python3,python3-venv,python3-pip,git,curl,ca-certificates,sudo,passwd,procps \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash user' \
    --customize-hook='echo "user ALL=(ALL) NOPASSWD: ALL" > "$1/etc/sudoers.d/user"' \
    --customize-hook='mkdir "$1/.torpor"' \
    --customize-hook='echo "{\"user\": \"user\", \"env\": [\"PIP_BREAK_SYSTEM_PACKAGES=1\"]}" > "$1/.torpor/image.json"' \
    "${source% *}" "$file.part" "deb ${source#* } ${source% *} main"
mv "$file.part" "$file"
