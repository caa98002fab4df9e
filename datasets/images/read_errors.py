"""The error for image files that cannot be read, and its aggregation, so that one message lists all of them."""

from collections.abc import Mapping
from types import TracebackType

from ...utils.errors import InputError
from ...utils.text import escape_control_characters


class UnreadableImagesError(InputError):
    """Image files are missing, corrupt or unsupported. `reasons` maps each path to a phrase such as "is corrupt"."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(reasons)  # A decoding worker's error is pickled as its type and its `args`.
        self.reasons = reasons

    def __str__(self) -> str:
        lines = [escape_control_characters(f"{path} {reason}.") for path, reason in sorted(self.reasons.items())]
        if len(lines) == 1:
            return f"{lines[0]} Replace or remove it."
        return "\n  ".join([f"{len(lines):,} images cannot be read. Replace or remove them:", *lines])


class ReadErrorCollector:
    """A reusable, thread-safe context manager that suppresses `UnreadableImagesError` and records its files."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, UnreadableImagesError):
            return False
        self.reasons.update(error.reasons)
        return True

    def raise_if_any(self) -> None:
        """Raise one `UnreadableImagesError` for all recorded files, if there are any."""
        if self.reasons:
            raise UnreadableImagesError(self.reasons)
