"""Declare the current source files and registry entries to be the shipped code.

Run `python -m scripts.update_code_manifest` in the checkout before committing an edit. Stored runs of the shipped code
then stay current, so if the edit changes any number, also increment NUMERICS_VERSION in engine/runs/code_identity.py.
"""

import json

from longtail.engine.runs.code_identity import MANIFEST_PATH, build_manifest


def main() -> None:
    sections = []
    for section, items in build_manifest().items():
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in items.items())
        sections.append(f" {json.dumps(section)}: {{\n" + ",\n".join(lines) + "\n }")
    MANIFEST_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
