"""The keys of a config's `data` section that control how custom images are read and split."""

from dataclasses import dataclass

from ..utils.errors import InputError
from .images.crops import CentralCrop
from .images.decoding import PreprocessingConfig


@dataclass(frozen=True)
class DataOptions:
    """docs/configuration.md explains each key. In a list without a header, a column is named by its number."""

    images: str | None = None
    val: str | None = None
    test: str | None = None
    path_column: str = "auto"
    label_column: str | tuple[str, ...] = "auto"
    split_column: str = "auto"
    group_column: str | tuple[str, ...] = "auto"
    class_level: int | str = "auto"
    group_level: int | str = "auto"
    encoding: str = "auto"
    exclude: tuple[str, ...] = ()
    duplicates: str = "drop"
    folds: int = 0
    fit: str = "crop"

    # The following are not config keys.
    crop: CentralCrop | None = None  # set for the ImageNet pipeline
    strict: bool = True  # False: detect no split markers or ambiguous layouts, and split by position
    named_list_only: bool = False  # ignore the lists next to the one that the root names

    def __post_init__(self) -> None:
        if self.duplicates not in ("drop", "keep"):
            raise InputError(f"duplicates must be drop or keep, not {self.duplicates!r}.")
        for key, level in {"class_level": self.class_level, "group_level": self.group_level}.items():
            if level != "auto" and not (isinstance(level, int) and level >= 1):
                raise InputError(f"{key} must be auto or an integer from 1, not {level!r}.")
        object.__setattr__(self, "exclude", (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude))

    @property
    def preprocessing(self) -> PreprocessingConfig:
        return PreprocessingConfig(self.fit, crop=self.crop)
