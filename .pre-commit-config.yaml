# The style checks of scripts/test.sh. Enable them with:  pip install pre-commit && pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        types: [python]
        additional_dependencies: &ruff [ruff==0.17.9]  # the version in constraints.txt
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        types: [python]
        additional_dependencies: *ruff
