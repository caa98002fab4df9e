"""The network of RIDE (Wang et al., 2021): a CIFAR ResNet whose last two stages and head are replicated per expert."""

from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import Tensor, nn

from .batch_norm import register_single_value_hooks
from .classifier import Classifier
from .heads import CosineHead, HeadType
from .resnet import build_stage, count_stage_blocks


class ExpertHeads(nn.Module):
    """One head per expert. The input is the experts' concatenated features, and the output is their mean output."""

    expert_count: int

    def forward_experts(self, features: Tensor) -> Tensor:
        """Map features (N, E · D) to the outputs of each expert (E, N, C)."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        return self.forward_experts(features).mean(0)

    def _split_by_expert(self, matrix: Tensor) -> Tensor:
        """Reshape (rows, E · D) to (E, rows, D)."""
        return matrix.unflatten(1, (self.expert_count, -1)).transpose(0, 1)


class LinearExpertHeads(ExpertHeads, nn.Linear):
    def __init__(self, expert_count: int, feature_size: int, num_classes: int) -> None:
        super().__init__(expert_count * feature_size, num_classes)
        self.expert_count = expert_count
        nn.init.normal_(self.weight, std=(2 / feature_size) ** 0.5)  # Kaiming initialization with one expert's fan-in
        bound = feature_size**-0.5
        self.bias = nn.Parameter(torch.empty(expert_count, 1, num_classes).uniform_(-bound, bound))

    def forward_experts(self, features: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self._split_by_expert(features), self._split_by_expert(self.weight).mT)


class CosineExpertHeads(ExpertHeads, CosineHead):
    def __init__(self, expert_count: int, feature_size: int, num_classes: int) -> None:
        super().__init__(expert_count * feature_size, num_classes)
        self.expert_count = expert_count
        weights = [CosineHead(feature_size, num_classes).weight.detach() for _ in range(expert_count)]
        self.weight = nn.Parameter(torch.cat(weights))

    def forward_experts(self, features: Tensor) -> Tensor:
        feature_size = self.in_features // self.expert_count
        features = F.rms_norm(self._split_by_expert(features), [feature_size], eps=1e-20)
        weight = F.rms_norm(self._split_by_expert(self.weight.T), [feature_size], eps=1e-20)
        return features @ weight.mT / (feature_size / self.scale)


class ExpertResNet(Classifier):
    """A shared first stage with 16 channels, then stages with 24 and 48 per expert. `width` multiplies all three."""

    def __init__(
        self,
        depth: int,
        num_classes: int,
        head: HeadType = "linear",
        *,
        experts: Annotated[int, Ge(1), Le(32)] = 3,
        width: Annotated[int, Ge(1), Le(32)] = 1,
    ) -> None:
        super().__init__()
        block_count = count_stage_blocks(depth)
        channels1, channels2, channels3 = 16 * width, 24 * width, 48 * width
        self.conv1 = nn.Conv2d(3, channels1, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels1)
        self.layer1 = build_stage(block_count, channels1, channels1, stride=1)
        self.layer2s = nn.ModuleList(build_stage(block_count, channels1, channels2, stride=2) for _ in range(experts))
        self.layer3s = nn.ModuleList(build_stage(block_count, channels2, channels3, stride=2) for _ in range(experts))
        head_class = CosineExpertHeads if head == "cosine" else LinearExpertHeads
        self.linear = head_class(experts, channels3, num_classes)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
        register_single_value_hooks(self)

    def features(self, images: Tensor) -> Tensor:
        shared = self.layer1(F.relu(self.bn1(self.conv1(images)), inplace=True))
        branches = zip(self.layer2s, self.layer3s, strict=True)
        return torch.cat([layer3(layer2(shared)).mean((2, 3)) for layer2, layer3 in branches], 1)
