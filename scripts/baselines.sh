#!/usr/bin/env bash
# Compare the training methods and every refit of ERM in one table, on one dataset.
# Arguments go to train.py:  scripts/baselines.sh data.name=cifar100 data.factor=50 seed=0
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
shopt -s nocasematch

run_train_py() { "$PYTHON" "$CHECKOUT/train.py" "$@"; }
config=$CHECKOUT/configs/tables/baselines.yaml

# Status 1 means that some runs failed; the others are still refitted and reported.
status=0
run_train_py "$config" "$@" || status=$?
if ((status > 1)) || [[ " $* " =~ \ (--dry-run|--folders|--help|-h)\  ]]; then
    exit $status
fi

# The report call must not repeat --fresh, and the call that lists the ERM runs replaces --rows.
report_args=("$config") erm_args=("$config") previous_arg=''
for arg in "$@"; do
    [[ $arg == --fresh ]] || report_args+=("$arg")
    [[ $previous_arg == --rows || $arg == --rows* ]] || erm_args+=("$arg")
    previous_arg=$arg
done
while IFS= read -r run_directory; do
    [[ ! -f $run_directory/result.json ]] || run_train_py refit "$run_directory" || status=1
done < <(run_train_py "${erm_args[@]}" --rows ERM --folders)

run_train_py "${report_args[@]}"  # All runs are finished, so this only rebuilds the report, now with the refits.
exit $status
