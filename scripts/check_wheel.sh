#!/usr/bin/env bash
# Builds the wheel, and runs the demo from it in another folder, without the checkout on the path.
# The venv borrows its libraries from the one given, and so needs no second torch.
set -euo pipefail
python="$(realpath --no-symlinks "$1")"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
cd "$(dirname "$0")/.."
cp -r conf evalkit kernels pyproject.toml README.md LICENSE "$scratch/source"
cd "$scratch"
"$python" -m pip wheel --quiet --no-deps --wheel-dir . ./source
rm -r source
"$python" -m venv --without-pip venv
"$python" -m pip --python venv/bin/python install --quiet --no-deps ./*.whl
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$packages" > "$(venv/bin/python -c "$packages")/borrowed.pth"
venv/bin/evalkit run variant=merge_silence+int8+lossless limit=2 out=out 2> log.txt || { cat log.txt; exit 1; }
venv/bin/evalkit report out --output report.html
grep --quiet 'lossless: the whole model' report.html
