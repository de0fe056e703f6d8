name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    steps:
      - name: Install Python and nvcc
        run: |
          apt-get update && apt-get install --yes curl git python3-venv
          curl --fail --remote-name https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg --install cuda-keyring_1.1-1_all.deb
          apt-get update && apt-get install --yes cuda-nvcc-13-0 cuda-cudart-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - uses: actions/checkout@v5
      - run: .ci/run

  wheel:
    runs-on: ubuntu-latest
    container: pytorch/manylinux2_28-builder:cuda13.0
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: PYTHON=/opt/python/cp312-cp312/bin/python scripts/build_wheel.sh
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
