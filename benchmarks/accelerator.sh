#!/usr/bin/env bash
# The checks that need a GPU, in pieces of under ten minutes that need no network.
#   bash benchmarks/accelerator.sh parity | speed WORK | profile | sudoku [paper|best]
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/accelerator}
mkdir -p "$out"

case ${1:-} in
  parity) # Logits, losses, gradients and trajectories in float32; bfloat16 with fused attention.
    XLA_PYTHON_CLIENT_PREALLOCATE=false python -m pytest -n 4 \
      tests/test_{sphere,vocab,reference,sampling,self_conditioning,transforms}.py \
      tests/test_platforms.py::test_cudnn_equals_jaxs_attention_in_value_and_gradient |
      tee "$out/parity.txt" ;;
  speed) # Beside PyTorch. WORK is train, exact, top1 or stochastic at OpenWebText's size, or Sudoku.
    # Shares are of PEAK_TFLOPS, by default an H100's dense bfloat16 figure.
    python -m benchmarks.speed accelerator --only "${2:?name the work}" \
      --peak-tflops "${PEAK_TFLOPS:-989}" "${@:3}" | tee "$out/speed-$2.md" ;;
  profile) # Five train steps at that size, on made-up text. Open the trace in Perfetto.
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    python -c 'import sys; from benchmarks import measure; measure.write_inputs(50_258, sys.argv[1])' "$scratch"
    python -m sflm_jax.main --config=owt --workdir="$scratch/run" --profile \
      --config.data.{path="$scratch/corpus.txt",tokenizer="$scratch/tokenizer.json",cache_dir="$scratch"} \
      --config.train.{steps=10,batch_size=32,report=False} --config.sample.steps=2 \
      --config.eval.{judge=None,validation=False} "${@:2}"
    cp -r "$scratch/run/tensorboard/plugins/profile" "$out" ;;
  sudoku) # The hard-Sudoku run. It saves after nine minutes; repeat until it ends.
    recipe=${2:-paper}
    # The best recipe's extra pass and Muon leave it 14,280 steps in the paper's FLOPs.
    [[ $recipe == best ]] && same_budget=(--config.{train.steps=14280,sample.steps=32})
    status=0
    timeout 540 python -m sflm_jax.main --config=sudoku --config.recipe="$recipe" \
      --workdir="runs/sudoku-$recipe" "${same_budget[@]}" "${@:3}" || status=$?
    cp "runs/sudoku-$recipe/metrics.jsonl" "$out/sudoku-$recipe.jsonl"
    exit $status ;;
  *) sed -n '2,3s/^# *//p' "$0" >&2; exit 2 ;;
esac
