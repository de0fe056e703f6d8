#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks from a wheel, on a machine with no network.
#
#     scripts/gpu_check.sh WHEEL [RESULTS_FOLDER [BENCH_OPTION...]]
#
# scripts/build_wheel.sh makes the wheel anywhere with nvcc. The machine needs PyTorch, rich, pytest and
# hypothesis, and uses pytest-xdist and transformers if it has them. A step that fails does not stop the others.
set -uo pipefail

wheel=$(realpath -e "${1:?usage: $0 WHEEL [RESULTS_FOLDER [BENCH_OPTION...]]}") || exit
results=$(realpath -m "${2:-build/gpu_check}")
python=${PYTHON:-python3}
cd "$(dirname "$0")/.." || exit

site=$(mktemp -d)
trap 'rm -r "$site"' EXIT
mkdir -p "$results" && "$python" -m pip install --quiet --no-index --no-deps --target "$site" "$wheel" || exit
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

has() { "$python" -c "import importlib.util, sys; sys.exit(importlib.util.find_spec('$1') is None)"; }

failed=()
step() {
  local name=$1
  shift
  "$python" "$@" 2>&1 | tee "$results/$name.txt" || failed+=("$name")
}

# Without this, a wheel that cannot use the GPU would skip every test and pass.
report=$("$python" -m moesaic info) || exit
echo "$report"
grep -q '^CUDA *on' <<<"$report" || exit

workers=()
has xdist && workers=(-n 8)
OMP_NUM_THREADS=2 step tests -m pytest -q -k cuda "${workers[@]}"
MOESAIC_CUDA_KERNELS=portable OMP_NUM_THREADS=2 step portable -m pytest -q -k cuda -m 'not slow and not large' \
  "${workers[@]}" tests/ops tests/promises
step bench -m moesaic bench --device cuda --json "$results/bench.json" "${@:3}"
has transformers && step model -m moesaic bench model --device cuda --shape qwen3-30b deepseek-v4 \
  --json "$results/model.json"

if ((${#failed[@]})); then
  echo "failed: ${failed[*]}"
  exit 1
fi
