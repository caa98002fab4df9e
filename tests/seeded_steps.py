"""Run seeded SGD steps of a method on a small network, for comparison with the results of the authors' code."""

import torch

from longtail.engine.training.network import Network
from longtail.methods import Batch

COUNTS = [60, 25, 10, 4, 2]
LR = 0.01


def wrap_network(model):
    return Network(model, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), dtype=torch.float32)


def make_seeded_batch(seed, batch_size=6, image_size=8):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (batch_size, image_size, image_size, 3), dtype=torch.uint8, generator=generator)
    return Batch(images, torch.randint(len(COUNTS), (batch_size,), generator=generator))


def run_seeded_steps(method, label_sources=(0,), second_epoch_weights=None):
    """Run two epochs of two steps. Yield each step's loss terms and gradient norm, before the update.

    View i takes the labels of view `label_sources[i]`, which simulates several views of the same images.
    """
    group_by_parameter = {parameter: group for group in method.parameter_groups() for parameter in group.parameters}
    groups = [{"params": [parameter], "lr": LR * group.lr_factor} for parameter, group in group_by_parameter.items()]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=2e-4)
    for step in range(4):
        if step == 2 and second_epoch_weights is not None:
            method.loss.weights.copy_(torch.from_numpy(second_epoch_weights))
        if step % 2 == 0:
            method.train().begin_epoch(step // 2, 2)
        torch.manual_seed(step)
        batches = [make_seeded_batch(10 * step + view) for view in range(len(label_sources))]
        views = [
            Batch(batch.images, batches[source].labels) for batch, source in zip(batches, label_sources, strict=True)
        ]
        terms = method(*method.mix(*views)).terms
        optimizer.zero_grad()
        sum(terms.values()).backward()
        gradient = torch.cat([parameter.grad.flatten() for parameter in group_by_parameter])
        yield [*(term.item() for term in terms.values()), gradient.norm().item()]
        optimizer.step()
