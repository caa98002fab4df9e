#!/usr/bin/env bash
# The later methods beside ERM, LDAM-DRW and balanced softmax: train every cell with three seeds, then report.
# Arguments go to train.py:  scripts/modern_table.sh optim.epochs=2 seed=0 --columns '*-exp100'
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

exec "$PYTHON" "$CHECKOUT/train.py" "$CHECKOUT/configs/tables/modern_table.yaml" "$@"
