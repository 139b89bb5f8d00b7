#!/usr/bin/env bash
# The checks that need a GPU, in pieces of under ten minutes that need no network.
#   bash benchmarks/accelerator.sh parity | speed WORK | sudoku
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/accelerator}
mkdir -p "$out"

case ${1:-} in
  parity) # Logits, losses, gradients and trajectories in float32; bfloat16 with fused attention.
    python -m pytest tests/test_{sphere,vocab,reference,sampling}.py | tee "$out/parity.txt" ;;
  speed) # WORK is train, exact, top1 or stochastic, at the size of OpenWebText, beside PyTorch.
    python -m benchmarks.speed accelerator --only "${2:?name the work}" | tee "$out/speed-$2.md" ;;
  sudoku) # The paper's hard-Sudoku run. It saves after nine minutes; repeat until it ends.
    timeout 540 python -m sflm_jax.main --config=sudoku --workdir="$out/sudoku" "${@:2}" ;;
  *) sed -n '2,3s/^# *//p' "$0" >&2; exit 2 ;;
esac
