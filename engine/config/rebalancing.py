"""The epochs in which a run re-weights or re-samples its classes.

Epoch indices start at 0 here, so `schedule.start: 160` first applies at `epoch == 160`.
"""

from ...losses import LOSSES
from .schema import Config


def get_rebalancing_start(config: Config) -> int | None:
    """Return the index of the first epoch that a deferred schedule rebalances, or None for other schedules."""
    return None if config.schedule.start is None else config.optim.to_epochs(config.schedule.start)


def is_weighted(config: Config, epoch: int) -> bool:
    """Return whether the loss uses class weights in `epoch`."""
    if config.schedule.name == "drw":
        return _has_schedule_started(config, epoch)
    return config.schedule.name == "reweight" or LOSSES[config.loss.name].always_weighted


def is_resampled(config: Config, epoch: int) -> bool:
    """Return whether `epoch` samples images by their class weights."""
    return config.schedule.name in ("resample", "drs") and _has_schedule_started(config, epoch)


def _has_schedule_started(config: Config, epoch: int) -> bool:
    return epoch >= (get_rebalancing_start(config) or 0)
