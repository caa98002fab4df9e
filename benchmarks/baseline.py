"""The eager baseline: LDAM-DRW on long-tailed CIFAR (exp, factor 100), as a conventional PyTorch script.

Like Cao et al.'s code, it uses a DataLoader with four workers, PIL transforms, float32, eager mode, `.item()` at every
step and an evaluation after every epoch. Unlike theirs, it writes no logs or checkpoints. It imports nothing from
longtail, so that no change to longtail can affect it.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

SOURCES = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.padding = (out_channels - in_channels) // 2
        self.residual = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride=out_channels // in_channels, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding)) if self.padding else x
        return self.residual(x).add_(shortcut).relu_()


class CosineResNet(nn.Module):
    def __init__(self, depth: int, num_classes: int) -> None:
        super().__init__()
        widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
        stem = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
        self.body = nn.Sequential(*stem, *map(BasicBlock, [16, *widths], widths))
        self.head = nn.Parameter(F.normalize(torch.empty(64, num_classes).uniform_(-1, 1), dim=0))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(self.body(x).mean((2, 3))) @ F.normalize(self.head, dim=0)


def compute_ldam_loss(cosines: Tensor, labels: Tensor, margins: Tensor, weights: Tensor | None) -> Tensor:
    return F.cross_entropy(30 * (cosines - margins * F.one_hot(labels, len(margins))), labels, weights)


def select_long_tailed_subset(labels: list[int]) -> tuple[list[int], np.ndarray]:
    """Return the indices and the class counts of the subset with exponential imbalance and factor 100."""
    num_classes, rng = max(labels) + 1, np.random.RandomState(0)
    counts = np.array([int(len(labels) / num_classes * 0.01 ** (j / (num_classes - 1))) for j in range(num_classes)])
    indices = [rng.permutation(np.flatnonzero(np.equal(labels, j)))[:count] for j, count in enumerate(counts)]
    return np.concatenate(indices).tolist(), counts


def build_loaders(name: str, root: Path, stride: int, pin_memory: bool) -> tuple[DataLoader, DataLoader, np.ndarray]:
    source = SOURCES[name]
    normalization = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    augmentation = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *normalization]
    train = source(root, train=True, transform=transforms.Compose(augmentation), download=True)
    test = source(root, train=False, transform=transforms.Compose(normalization), download=True)
    indices, counts = select_long_tailed_subset(train.targets)
    return (
        DataLoader(Subset(train, indices[::stride]), 128, shuffle=True, num_workers=4, pin_memory=pin_memory),
        DataLoader(Subset(test, range(0, len(test), stride)), 100, num_workers=4, pin_memory=pin_memory),
        counts,
    )


def compute_margins_and_weights(counts: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    margins = torch.tensor(0.5 * (counts.min() / counts) ** 0.25, dtype=torch.float32, device=device)
    weights = torch.tensor(1 / (1 - 0.9999**counts), dtype=torch.float32, device=device)  # The scale cancels.
    return margins, weights


def get_schedule(epoch: int, epochs: int) -> tuple[float, bool]:
    """Return the learning rate of `epoch`, which starts at 1, and whether the loss uses class weights."""
    decay_count = (epoch > 0.8 * epochs) + (epoch > 0.9 * epochs)
    return 0.1 * (epoch / 5 if epoch <= 5 else 0.01**decay_count), decay_count > 0


def print_epoch(epoch_seconds: list[float], loss: float, accuracy: float) -> None:
    print(f"epoch {len(epoch_seconds)}  loss {loss:.4f}  accuracy {accuracy:.2f}%  {epoch_seconds[-1]:.2f} s")


def write_result(path: Path | None, epoch_seconds: list[float], accuracy: float, device: torch.device) -> None:
    if path:
        environment = {"peak_gpu_bytes": torch.cuda.max_memory_reserved() if device.type == "cuda" else None}
        result = {"epoch_seconds": epoch_seconds, "test": {"accuracy": accuracy}, "environment": environment}
        path.write_text(json.dumps(result))


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dataset", choices=["cifar10", "cifar100"], default="cifar10")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--depth", type=int, default=32)
    parser.add_argument("--every", type=int, default=1, help="use only every n-th image, for a quick comparison")
    parser.add_argument("--out", type=Path, help="the JSON file to write the timings to")
    return parser


def main() -> None:
    args = build_parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")  # Use four workers even with fewer cores.
    device = torch.device(args.device)
    torch.backends.cudnn.benchmark = True
    train_loader, test_loader, counts = build_loaders(
        args.dataset, args.root, args.every, pin_memory=device.type == "cuda"
    )
    model = CosineResNet(args.depth, len(counts)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=2e-4)
    margins, weights = compute_margins_and_weights(counts, device)

    epoch_seconds, accuracy = [], 0.0
    for epoch in range(1, args.epochs + 1):
        start_time = time.perf_counter()
        optimizer.param_groups[0]["lr"], is_weighted = get_schedule(epoch, args.epochs)
        model.train()
        losses = []
        for images, labels in train_loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            loss = compute_ldam_loss(model(images), labels, margins, weights if is_weighted else None)
            losses.append(loss.item())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            is_correct = [
                model(images.to(device, non_blocking=True)).argmax(1).cpu() == labels for images, labels in test_loader
            ]
        accuracy = 100 * torch.cat(is_correct).double().mean().item()
        epoch_seconds.append(time.perf_counter() - start_time)
        print_epoch(epoch_seconds, float(np.mean(losses)), accuracy)

    write_result(args.out, epoch_seconds, accuracy, device)


if __name__ == "__main__":
    main()
