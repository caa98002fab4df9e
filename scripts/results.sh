#!/usr/bin/env bash
# Rebuild results/report and the README's tables from the records in results/runs and results/holdout.
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
cd "$CHECKOUT"

# Build in a temporary directory, so that a failure preserves the old report and a success leaves no stale files.
staging_directory=$(mktemp -d)
trap 'rm -rf "$staging_directory"' EXIT
(cd results && shopt -s nullglob && printf '%s\n' {holdout,runs}/*/seed*/result.json) |
    LC_ALL=C sort >"$staging_directory/.records.txt"
"$PYTHON" train.py report results/runs --out "$staging_directory/report" >/dev/null
if [[ -d results/holdout ]]; then
    "$PYTHON" train.py report results/holdout --out "$staging_directory/report/holdout" >/dev/null
fi
find "$staging_directory" -name .longtail-report.json -delete
rm -rf results/report
mv "$staging_directory/report" results/report
"$PYTHON" -m longtail.scripts.readme_tables
# record.sh uses this index to detect a stale report. It is installed last, so an interrupted build counts as stale.
mv "$staging_directory/.records.txt" results/report
echo "Wrote results/report/report.md and the tables in README.md."
