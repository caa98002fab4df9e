"""The CIFAR ResNets of He et al. (2016, section 4.2), with parameter-free shortcuts."""

from typing import Annotated, Literal

import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import Tensor, nn

from ..utils.errors import InputError
from .batch_norm import register_single_value_hooks
from .classifier import Classifier
from .heads import HEADS, HeadType

Shortcut = Literal["subsample", "average"]


class Block(nn.Module):
    """A basic residual block with two 3×3 convolutions. `in_channels` defaults to `channels // stride`."""

    def __init__(self, channels: int, stride: int, shortcut: Shortcut, in_channels: int | None = None) -> None:
        super().__init__()
        in_channels = in_channels or channels // stride
        self.stride = stride
        self.shortcut = shortcut
        self.added_channels = channels - in_channels
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = self.bn2(self.conv2(out))
        out += self.skip(x)
        return F.relu(out, inplace=True)

    def skip(self, x: Tensor) -> Tensor:
        """Apply the skip connection. With stride 2, downsample `x` and zero-pad its channels equally on both sides."""
        if self.stride == 1:
            return x
        # A 1×1 pool equals x[:, :, ::2, ::2], but keeps the output and the gradient in channels_last.
        # ceil_mode keeps the last row and column of an odd size, as the convolution does.
        x = F.avg_pool2d(x, 1, stride=2) if self.shortcut == "subsample" else F.avg_pool2d(x, 2, ceil_mode=True)
        return F.pad(x, (0, 0, 0, 0, self.added_channels // 2, self.added_channels // 2))


def count_stage_blocks(depth: int) -> int:
    block_count, remainder = divmod(depth - 2, 6)
    if block_count < 1 or remainder:
        raise InputError(f"The depth of a CIFAR ResNet must be 6n + 2, such as 20, 32 or 56, got {depth}.")
    return block_count


def build_stage(
    block_count: int, in_channels: int, channels: int, stride: int, shortcut: Shortcut = "subsample"
) -> nn.Sequential:
    """Build a sequence of blocks. Only the first changes the resolution and the number of channels."""
    first_block = Block(channels, stride, shortcut, in_channels)
    return nn.Sequential(first_block, *(Block(channels, 1, shortcut) for _ in range(block_count - 1)))


class CifarResNet(Classifier):
    """Three stages of (depth − 2) / 6 blocks, with 16, 32 and 64 channels multiplied by `width`.

    The defaults give the network of Cao et al. (2019). Cui et al. (2019) use shortcut="average", init="glorot".
    """

    def __init__(
        self,
        depth: int,
        num_classes: int,
        head: HeadType = "linear",
        *,
        shortcut: Shortcut = "subsample",
        init: Literal["kaiming", "glorot"] = "kaiming",
        width: Annotated[int, Ge(1), Le(32)] = 1,
    ) -> None:
        super().__init__()
        block_count = count_stage_blocks(depth)
        self.conv1 = nn.Conv2d(3, 16 * width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16 * width)
        self.layer1 = build_stage(block_count, 16 * width, 16 * width, 1, shortcut)
        self.layer2 = build_stage(block_count, 16 * width, 32 * width, 2, shortcut)
        self.layer3 = build_stage(block_count, 32 * width, 64 * width, 2, shortcut)
        self.linear = HEADS[head](64 * width, num_classes)

        initialize_weight = nn.init.kaiming_normal_ if init == "kaiming" else nn.init.xavier_uniform_
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                initialize_weight(module.weight)
        if init == "glorot" and isinstance(self.linear, nn.Linear):
            nn.init.zeros_(self.linear.bias)
        register_single_value_hooks(self)

    def features(self, images: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(images)), inplace=True)
        return self.layer3(self.layer2(self.layer1(x))).mean((2, 3))
