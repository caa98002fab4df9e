"""`train.py report`: tables and figures from finished runs, as one Markdown page with LaTeX and CSV files.

1. `experiments` loads the runs and groups their seeds. `grids` and `published` supply known row names.
   `redaction` replaces the paths of private data with aliases.
2. `data_groups` groups the experiments by dataset, with one row per experiment, labelled by `row_labels`.
3. `tables` and `paper_tables` build the tables, which `renderers` formats. `figures` and `misclassifications` draw.
4. `builder` assembles the page and writes the files.
"""

from .builder import write_report

__all__ = ["write_report"]
