#!/usr/bin/env bash
# fetch-simde.sh FOLDER: installs SIMDe from conda-forge there, since Debian 12's and Ubuntu 24.04's are too old.
set -euo pipefail

for conda in micromamba mamba conda; do
  if command -v "$conda" >/dev/null; then
    exec "$conda" create --yes --quiet --prefix "$(realpath --canonicalize-missing "$1")" \
      --override-channels --channel conda-forge --no-deps 'simde=0.8.2'
  fi
done
echo "This needs SIMDe 0.8.2 or newer. Install micromamba or conda, or name the folder that holds simde/ in SIMDE." >&2
exit 1
