#!/bin/bash
# What tpu.py does on each host. The run is detached, so a broken connection does not end it.
# It holds `lock` while it lives, which tells a live run from one lost in a reboot.
set -euo pipefail
cd ~/sflm-jax

running() { ! flock --nonblock --shared lock true; }

stop() {
  if running; then
    kill -TERM -- "-$(<group)"
    flock --wait 300 lock true || kill -KILL -- "-$(<group)"
  fi
}

case $1 in
  install)
    if [[ ! -e installed ]]; then
      # The image's own Python may be too old; uv fetches one.
      python3 -m pip install --quiet --upgrade --target tools uv
      rm -rf venv
      tools/bin/uv venv --quiet --python 3.12 venv
      tools/bin/uv pip install --quiet --python venv/bin/python './source[tpu,tfds,wandb]'
      touch installed
    fi
    ;;
  start)
    stop
    exec 9>lock
    flock 9
    rm -f status
    setsid bash source/launch/tpu_host.sh run "${@:2}" </dev/null >>log 2>&1 &
    echo $! >group
    ;;
  run)
    trap : TERM # Outlive the signal, to record the status after the checkpoint.
    status=0
    (cd source && . ./environment && exec ../venv/bin/python -u "${@:2}") || status=$?
    echo $status >status.partial
    mv status.partial status
    ;;
  status)
    if running; then state=running; else state=lost; fi
    if [[ -e status ]]; then state=$(<status); fi
    echo "sflm-jax status: $state"
    ;;
  log) tail -n 20 log ;;
  stop) stop ;;
esac
