"""The compiled baseline: the run of baseline.py, optimized with PyTorch's own features only.

The images stay on the device, and a full epoch is augmented at once. The network is channels-last and uses bfloat16,
SGD is fused, and no step synchronizes with the device. `torch.compile` fuses the forward pass, the loss and the
backward pass, and on a GPU replays them as CUDA graphs. Like baseline.py, it uses no longtail code and writes no logs.
"""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from . import baseline

BATCH_SIZE = 128
TEST_BATCH_SIZE = {"cuda": 2000, "cpu": 250}
PADDING = 4


def crop_and_flip(images: Tensor) -> Tensor:
    """Take a random crop of each zero-padded image (N, H, W, 3), and flip it with probability 0.5."""
    count, size, device = len(images), images.shape[1], images.device
    padded = F.pad(images, (0, 0, *[PADDING] * 4))
    rows, columns = torch.randint(2 * PADDING + 1, (2, count, 1), device=device) + torch.arange(size, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    return padded[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


class Network(torch.nn.Module):
    """Maps uint8 images (N, H, W, 3) to cosines. The head runs in float32, as in longtail."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: baseline.CosineResNet, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.register_buffer("mean", torch.tensor(baseline.MEAN))
        self.register_buffer("std", torch.tensor(baseline.STD))

    def forward(self, images: Tensor) -> Tensor:
        inputs = ((images / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            feature_maps = self.model.body(inputs)
        return F.normalize(feature_maps.float().mean((2, 3))) @ F.normalize(self.model.head, dim=0)


def main() -> None:
    parser = baseline.build_parser(__doc__)
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()
    device = torch.device(args.device)
    torch.backends.cudnn.benchmark = True

    source = baseline.SOURCES[args.dataset]
    train = source(args.root, train=True, download=True)
    test = source(args.root, train=False, download=True)
    indices, counts = baseline.select_long_tailed_subset(train.targets)
    indices = indices[:: args.every]
    images, labels = torch.from_numpy(train.data)[indices].to(device), torch.tensor(train.targets)[indices].to(device)
    test_images = torch.from_numpy(test.data)[:: args.every].contiguous().to(device)
    test_labels = torch.tensor(test.targets)[:: args.every].to(device)

    network = Network(baseline.CosineResNet(args.depth, len(counts)), getattr(torch, args.precision))
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=2e-4, fused=True)
    margins, class_weights = baseline.compute_margins_and_weights(counts, device)
    equal_weights = torch.ones_like(class_weights)  # Passing None would recompile when DRW starts.

    mode = "reduce-overhead" if device.type == "cuda" else None

    @torch.compile(mode=mode, dynamic=False)
    def compute_loss(images: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return baseline.compute_ldam_loss(network(images), labels, margins, weights)

    @torch.compile(mode=mode, dynamic=False)
    def count_correct(images: Tensor, labels: Tensor) -> Tensor:
        return (network(images).argmax(1) == labels).sum()

    epoch_seconds, accuracy = [], 0.0
    for epoch in range(1, args.epochs + 1):
        start_time = time.perf_counter()
        optimizer.param_groups[0]["lr"], is_weighted = baseline.get_schedule(epoch, args.epochs)
        order = torch.randperm(len(labels), device=device)
        batches = list(
            zip(crop_and_flip(images[order]).split(BATCH_SIZE), labels[order].split(BATCH_SIZE), strict=True)
        )
        loss_sum, correct_count = torch.zeros((), device=device), torch.zeros((), device=device)
        network.train()
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            loss = compute_loss(*batch, class_weights if is_weighted else equal_weights)
            loss_sum += loss.detach()
            loss.backward()
            optimizer.step()

        network.eval()
        test_batch_size = TEST_BATCH_SIZE[device.type]
        with torch.no_grad():
            for batch in zip(test_images.split(test_batch_size), test_labels.split(test_batch_size), strict=True):
                torch.compiler.cudagraph_mark_step_begin()
                correct_count += count_correct(*batch)
        accuracy = 100 * correct_count.item() / len(test_labels)
        epoch_seconds.append(time.perf_counter() - start_time)
        baseline.print_epoch(epoch_seconds, loss_sum.item() / len(batches), accuracy)

    baseline.write_result(args.out, epoch_seconds, accuracy, device)


if __name__ == "__main__":
    main()
