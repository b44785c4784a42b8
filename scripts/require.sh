#!/usr/bin/env bash
# require.sh PROGRAM=PACKAGE...: installs the Debian or Ubuntu packages of missing programs, or names them.
set -euo pipefail

missing=()
for pair in "$@"; do
  command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}")
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo --non-interactive "${as_root[@]}")
if ! "${as_root[@]}" apt-get --version &>/dev/null; then
  echo "This needs packages that are missing. On Debian or Ubuntu: sudo apt-get install ${missing[*]}" >&2
  exit 1
fi
echo "Installing ${missing[*]}..."
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
