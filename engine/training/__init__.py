"""The training loop and its parts. Start at `trainer`, which has the epoch and the step."""
