"""Data parallelism for one run under `torchrun`. With a single process, everything here is a no-op.

Only the backbone's pass is sharded. Every rank gathers all features, and computes the head and the loss terms on the
full batch. A method therefore needs no distributed code, even if it compares the images of a batch or keeps statistics.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...utils.errors import TrainingError, UserError
from .rng import derive_seed, get_default_generator

T = TypeVar("T")

# The other ranks wait while rank 0 downloads and verifies the data.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process and the world size. The default is a single process."""

    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def apply_sharded(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `function(inputs)` on every rank. Each rank computes the rows `inputs[rank::size]`."""
        if self.size == 1:
            return function(inputs)
        local_inputs = inputs[self.rank :: self.size]
        with self._fork_rng_per_rank(inputs.device):
            # A rank without rows computes one and discards it, so that it also has gradients to average.
            local_outputs = function(local_inputs if len(local_inputs) else inputs[:1])[: len(local_inputs)]
        constant_outputs = local_outputs.detach()
        outputs = self.interleave(constant_outputs, len(inputs))
        # Only the local rows have a gradient. Multiplying it by `size` makes the mean over the ranks the full gradient.
        outputs[self.rank :: self.size] = constant_outputs + self.size * (local_outputs - constant_outputs)
        return outputs

    def interleave(self, local_rows: Tensor, row_count: int) -> Tensor:
        """Gather all `row_count` rows, of which each rank holds `rows[rank::size]` as `local_rows`."""
        if self.size == 1:
            return local_rows
        padded_rows = local_rows.new_zeros(math.ceil(row_count / self.size), *local_rows.shape[1:])
        padded_rows[: len(local_rows)] = local_rows
        shards = [torch.empty_like(padded_rows) for _ in range(self.size)]
        dist.all_gather(shards, padded_rows)
        return torch.stack(shards, dim=1).flatten(0, 1)[:row_count].clone()

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over the ranks."""
        if self.size > 1:
            tensor = tensor.detach().clone()
            dist.all_reduce(tensor)
        return tensor

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        if self.size == 1:
            return
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return
        # One all-reduce of a flat buffer is much faster than one per tensor.
        flat_buffer = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat_buffer.div_(self.size))
        averages = flat_buffer.split([gradient.numel() for gradient in gradients])
        for gradient, average in zip(gradients, averages, strict=True):
            gradient.copy_(average.view(gradient.shape))

    def broadcast_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. Return its result, or raise its error, on every rank."""
        if self.size == 1:
            return function()
        payload: list[Any] = [None]
        if self.is_rank_zero:
            try:
                payload = [function()]
            except (UserError, TrainingError, OSError) as error:
                payload = [error]
        dist.broadcast_object_list(payload, 0)
        if isinstance(payload[0], Exception):
            raise payload[0]
        return payload[0]

    @contextmanager
    def _fork_rng_per_rank(self, device: torch.device) -> Iterator[None]:
        """Give each rank its own dropout masks. Outside the block, all ranks must draw the same numbers."""
        seed = derive_seed(int(torch.randint(2**31, ())), self.rank)
        generator = get_default_generator(device)
        shared_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(shared_state)


@contextmanager
def init_distributed(on_gpu: bool) -> Iterator[DistributedContext]:
    """Join the process group if `torchrun` started several processes. With `on_gpu`, select GPU `LOCAL_RANK`."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield DistributedContext()
        return
    if on_gpu:
        local_rank, gpu_count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise UserError(f"LOCAL_RANK is {local_rank}, but there are {gpu_count} GPUs. Start one process per GPU.")
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=COLLECTIVE_TIMEOUT)
    yield DistributedContext(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not in a `finally`: after an error, the ranks could deadlock here
