#!/usr/bin/env bash
# fetch-qemu.sh FOLDER: puts qemu-aarch64 and qemu-x86_64 there, of version 8 or newer. Older ones keep a record of
# every page that was ever mapped, so the cases with offsets past 2^31 make them take all the machine's memory.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
mkdir -p "$folder"

# shellcheck source=/dev/null
source /etc/os-release
if [[ $ID-${VERSION_ID-} == debian-12 ]]; then
  # Debian 13's are linked statically, so they run here too. They come from this machine's mirror.
  state=$(mktemp -d)
  trap 'rm -r "$state"' EXIT
  mkdir -p "$state/lists/partial"
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' 'Component: main' | sed -n 1p)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$state/sources.list"
  apt=(
    apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none -o Dir::State="$state" -o Dir::Cache="$state"
    -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=-
  )
  "${apt[@]}" update
  (cd "$state" && "${apt[@]}" download qemu-user/trixie)
  dpkg-deb --fsys-tarfile "$state"/qemu-user_*.deb |
    tar --extract --directory "$folder" --strip-components 3 ./usr/bin/qemu-{aarch64,x86_64}
else
  "$(dirname "$0")/require.sh" qemu-aarch64=qemu-user
  ln -sf "$(command -v qemu-aarch64)" "$(command -v qemu-x86_64)" "$folder"
fi

version=$("$folder/qemu-aarch64" --version | sed -nE '1s/.* version ([0-9]+).*/\1/p')
((version >= 8)) || { echo "This needs qemu 8 or newer, and found $version." >&2 && exit 1; }
