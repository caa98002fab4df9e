"""Evaluation: a network's prediction for every image of the test and validation splits."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from ...losses import Loss
from ...metrics.probabilities import MIN_PROBABILITY
from ...utils.errors import iter_with_user_errors
from ...utils.predictions import MAX_PROBABILITIES_IN_MEMORY, TOP_K, Predictions, should_keep_probabilities
from .device import Coroutine, copy_to_host
from .distributed import DistributedContext
from .feature_cache import BatchLoader, FeatureLoader
from .network import Network, get_inference_batch_size

# Outputs are summarized in chunks of at most this many values, since their probabilities need several temporary copies.
MAX_OUTPUTS_PER_CHUNK = 2**22

# Maps a chunk's outputs and labels, and the size of its split, to the chunk's rows of the arrays in `Predictions`.
SummaryFunction = Callable[[Tensor, Tensor, int], dict[str, Tensor]]


class Evaluator:
    """Runs `network` over the splits in `loaders`, sharded across the processes of `world`."""

    def __init__(
        self,
        network: Network,
        loaders: Mapping[str, BatchLoader],
        num_classes: int,
        device: torch.device,
        world: DistributedContext,
    ) -> None:
        self.network = network
        self.loaders = dict(loaders)
        self.num_classes = num_classes
        self.device = device
        self.world = world
        self.labels = {name: loader.labels for name, loader in loaders.items()}
        self._labels_on_device = {
            name: torch.tensor(labels, dtype=torch.int64, device=device) for name, labels in self.labels.items()
        }
        # Returns the forward function for one evaluation. `engine/acceleration` replaces it to return a faster one.
        self.prepare: Callable[[], Callable[[Tensor], Tensor]] = lambda: network

    def predict(self) -> Coroutine[dict[str, np.ndarray]]:
        """Return the predicted labels of each split. The label is -1 where the outputs are not finite."""

        def summarize(outputs: Tensor, labels: Tensor, split_size: int) -> dict[str, Tensor]:
            return {"predicted": _predict_labels(outputs)}

        predictions_by_split = yield from self._evaluate(summarize)
        return {name: predictions.predicted for name, predictions in predictions_by_split.items()}

    def predict_with_probabilities(self, loss: Loss, merged_size: int = 0) -> Coroutine[dict[str, Predictions]]:
        """Return the predicted labels of each split with the probabilities from `loss.probabilities`.

        A fold passes the image count of all folds as `merged_size`: their probabilities must fit in memory together.
        """

        def summarize(outputs: Tensor, labels: Tensor, split_size: int) -> dict[str, Tensor]:
            summary = summarize_probabilities(loss.probabilities(outputs), labels, max(split_size, merged_size))
            return {"predicted": _predict_labels(outputs)} | summary

        return self._evaluate(summarize)

    def _evaluate(self, summarize: SummaryFunction) -> Coroutine[dict[str, Predictions]]:
        self.network.eval()
        uses_features = any(isinstance(loader, FeatureLoader) for loader in self.loaders.values())
        forward = self.network if uses_features else self.prepare()
        predictions_by_split = {}
        for name in self.loaders:
            local_results = yield from self._evaluate_shard(name, forward, summarize)
            results = yield from copy_to_host(*map(self.world.sum, local_results.values()))
            arrays = {key: tensor.numpy() for key, tensor in zip(local_results, results, strict=True)}
            predictions_by_split[name] = Predictions(self.labels[name], **arrays)
        return predictions_by_split

    def _evaluate_shard(
        self, split_name: str, forward: Callable[[Tensor], Tensor], summarize: SummaryFunction
    ) -> Coroutine[dict[str, Tensor]]:
        """Fill the rows of this rank's images. All other rows are zero, so the sum over the ranks has each row once."""
        loader, labels, world = self.loaders[split_name], self._labels_on_device[split_name], self.world
        split_size = len(labels)

        # A dummy batch provides the shapes, which a rank needs even if its shard is empty.
        with torch.no_grad():
            dummy_summary = summarize(torch.zeros(1, self.num_classes, device=self.device), labels[:1], split_size)
        results = {key: rows.new_zeros(split_size, *rows.shape[1:]) for key, rows in dummy_summary.items()}

        chunk_size = max(1, MAX_OUTPUTS_PER_CHUNK // self.num_classes)
        if isinstance(loader, FeatureLoader):
            batch_size = chunk_size
        else:
            batch_size = get_inference_batch_size(self.network.model, self.device, loader.size)

        start = sum(len(shard) for shard in labels.tensor_split(world.size)[: world.rank])
        for images in iter_with_user_errors(loader.iter_test_batches(batch_size, world.rank, world.size)):
            with torch.no_grad():
                for outputs in forward(images).split(chunk_size):
                    stop = start + len(outputs)
                    for key, rows in summarize(outputs, labels[start:stop], split_size).items():
                        results[key][start:stop] = rows
                    start = stop
            yield  # outside `no_grad`, which would otherwise apply to the other runs
        return results


def _predict_labels(outputs: Tensor) -> Tensor:
    max_outputs, labels = outputs.max(dim=1)
    return labels.where(max_outputs < torch.inf, -1)


def summarize_probabilities(probabilities: Tensor, labels: Tensor, split_size: int) -> dict[str, Tensor]:
    """Compute a batch's rows of the probability arrays in `Predictions`, without a host synchronization.

    The full probabilities are omitted if those of `split_size` images would not fit in memory.
    """
    # The sigmoid losses give independent probabilities per class, but ECE and NLL require a sum of 1.
    probabilities = probabilities.float().clamp(min=MIN_PROBABILITY)
    probabilities = probabilities / probabilities.sum(1, keepdim=True)
    num_classes = probabilities.shape[1]
    top_k = probabilities.topk(min(TOP_K, num_classes))
    summary = {
        "label_probabilities": probabilities.gather(1, labels[:, None])[:, 0],
        "top_classes": top_k.indices.to(torch.int32),
        "top_probabilities": top_k.values,
    }
    if should_keep_probabilities(split_size, num_classes, MAX_PROBABILITIES_IN_MEMORY):
        summary["probabilities"] = probabilities
    return summary
