#!/usr/bin/env bash
# Builds a manylinux wheel into dist/, with machine code for Ampere, Ada, Hopper and Blackwell.
#
# It needs nvcc 12.8 or later, but no card and no PyTorch. The wheel's tag follows this machine's glibc, so
# build in a manylinux container to serve older systems.
set -euo pipefail
cd "$(dirname "$0")/.."

place=$(mktemp -d)
trap 'rm -r "$place"' EXIT
"${PYTHON:-python3}" -m venv "$place/venv"
export PATH=$place/venv/bin:$PATH
pip install --quiet --disable-pip-version-check auditwheel build patchelf

python -m build --wheel --outdir "$place" \
  -Ccmake.define.MOESAIC_CUDA=ON -Ccmake.define.MOESAIC_CUDA_ARCHITECTURES='8.0;8.9;9.0;10.0+PTX;12.0'
auditwheel repair --wheel-dir dist "$place"/*.whl
