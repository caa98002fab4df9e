"""The default method: the configured loss on a single view of the batch."""

from .base import Batch, Method, Output


class Plain(Method):
    def forward(self, batch: Batch) -> Output:
        logits = self.network(batch.images)
        return Output(logits, {"classification": self.loss(logits, batch.labels, batch.shares)})
