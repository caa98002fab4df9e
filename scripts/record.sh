#!/usr/bin/env bash
# Train the missing runs of results/plan.yaml for some minutes, copy their records to results/, and remake the report.
#   scripts/record.sh --minutes 30 | --list | --pack FILE.zip | --merge FILE.zip
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"

export PYTHONPATH=$CHECKOUT${PYTHONPATH:+:$PYTHONPATH}
exec "$PYTHON" -m longtail.scripts.record "$@"
