#!/usr/bin/env bash
# arm-root.sh FOLDER QEMU: unpacks an aarch64 Python with kernproof's dependencies there. FOLDER/usr/bin/python starts
# it under QEMU. The packages are those of this Debian or Ubuntu release, so they suit its cross compiler.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
root=$(realpath --canonicalize-missing "$1")
mkdir -p "$(dirname "$root")"
mkdir "$root"
mkdir -p "$root"/{apt/lists/partial,apt/archives/partial,usr/lib}
ln -s usr/lib "$root/lib"

# apt gets a state of its own, so the machine's packages stay as they are.
touch "$root/apt/status"
apt=(
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt"
  -o Acquire::Languages=none
)
# shellcheck source=/dev/null
source /etc/os-release
if [[ $ID == ubuntu ]]; then # which keeps arm64 in an archive apart
  keyring=/usr/share/keyrings/ubuntu-archive-keyring.gpg
  echo "deb [signed-by=$keyring] http://ports.ubuntu.com/ubuntu-ports $VERSION_CODENAME main" >"$root/apt/sources.list"
  apt+=(-o Dir::Etc::SourceList="$root/apt/sources.list" -o Dir::Etc::SourceParts=-)
elif [[ $ID != debian ]]; then
  echo "The aarch64 Python comes from Debian or Ubuntu, and this is $ID." >&2
  exit 1
fi
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$root"/apt/archives/*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory "$root"
done
rm -r "${root:?}/apt"

python=$(readlink "$root/usr/bin/python3")
packages=$root/usr/lib/python3/dist-packages
pip=(
  python -m pip install --quiet --root-user-action ignore --no-warn-conflicts --no-compile --target "$packages"
  --only-binary :all: --python-version "${python#python}" --platform manylinux2014_aarch64
)
for glibc in {17..36}; do pip+=(--platform "manylinux_2_${glibc}_aarch64"); done
mapfile -t dependencies < <(python - "$checkout/pyproject.toml" <<'PYTHON'
import sys, tomllib

with open(sys.argv[1], "rb") as file:
    dependencies = tomllib.load(file)["project"]["dependencies"]
print(*(each for each in dependencies if not each.startswith(("torch", "triton"))), sep="\n")
PYTHON
)
"${pip[@]}" "${dependencies[@]}" filelock fsspec networkx sympy typing-extensions
rm -r "${packages:?}/bin"
# pip would resolve torch's dependencies for this machine, CUDA and all. This is the oldest torch that we support.
"${pip[@]}" --no-deps torch==2.9.1 torch-c-dlpack-ext
echo "$checkout/src" >"$packages/kernproof.pth"

# Bytecode is the same on every processor, and qemu takes many times as long to make it.
if "$python" --version &>/dev/null; then
  unused='/(tests?|testing|_inductor|_dynamo|onnx|sympy|networkx|mpmath|pygments)/'
  (cd "$root/usr/lib" && "$python" -m compileall -qq -j 0 -x "$unused" "$python" python3) || true
fi

ln -s --relative "$2" "$root/usr/bin/qemu"
# -0 makes this script sys.executable, so that Python can start itself.
cat >"$root/usr/bin/python" <<'WRAPPER'
#!/bin/sh
bin=$(dirname "$(realpath "$0")")
unset PYTHONDONTWRITEBYTECODE
exec "$bin/qemu" -L "$bin/../.." -0 "$bin/python" "$bin/python3" "$@"
WRAPPER
chmod +x "$root/usr/bin/python"
