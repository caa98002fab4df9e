#!/usr/bin/env bash
# Benchmark longtail against plain PyTorch, and save the results in results/speed.json. --help lists the options.
# To test and benchmark a new GPU, run:  scripts/benchmark.sh --check
[[ " $* " != *" --check "* ]] || extra=dev
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

PYTHONPATH=$CHECKOUT${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -P -m longtail.benchmarks "$@"
