"""Knowledge distillation (Hinton et al., 2015), with the defaults of DiVE (He et al., 2021), arXiv 2103.15042."""

from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Le

from ..losses import Loss
from .base import Batch, Method, Network, Output, ParameterGroup, Student, Teacher, View


class Distill(Method):
    """(1 − weight) · the student method's terms + weight · T² · KL(teacher ‖ student), both at temperature T.

    The teacher receives the same augmented and mixed images as the student. Its probabilities are raised to `power`
    and renormalized. A power below 1 shifts probability toward the rare classes.
    """

    def __init__(
        self,
        network: Network,
        loss: Loss,
        *,
        teacher: Teacher,
        student: Student,
        weight: Annotated[float, Ge(0), Le(1)] = 0.5,
        temperature: Annotated[float, Gt(0)] = 2.0,
        power: Annotated[float, Gt(0)] = 0.5,
    ) -> None:
        super().__init__(network, loss)
        self.teacher = teacher
        self.student = student
        self.weight = weight
        self.temperature = temperature
        self.power = power

    def views(self, default_view: View) -> list[View]:
        return self.student.views(default_view)

    def parameter_groups(self) -> list[ParameterGroup]:
        return self.student.parameter_groups()

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        self.student.begin_epoch(epoch, epochs)

    def mix(self, *views: Batch) -> list[Batch]:
        """Return the student's views, followed by the first view with the teacher's probabilities as mixed labels.

        The teacher runs here and not in `forward`, so that it runs only once per SAM step.
        """
        student_views = self.student.mix(*views)
        images = student_views[0].images
        with torch.no_grad():
            # softmax(z)^power, renormalized, equals softmax(power · z).
            shares = (self.teacher(images) * (self.power / self.temperature)).softmax(1).T
        return [*student_views, Batch(images, self.loss.classes[:, None].expand_as(shares), shares)]

    def forward(self, *views: Batch) -> Output:
        *student_views, teacher_view = views
        assert teacher_view.shares is not None
        outputs, terms = self.student(*student_views)

        # Like the teacher's logits, these have no margin and no class prior.
        log_probabilities = (self.loss.logits(outputs) / self.temperature).log_softmax(1)
        divergence = F.kl_div(log_probabilities, teacher_view.shares.T, reduction="batchmean")
        distillation = self.weight * self.temperature**2 * divergence

        terms = {name: (1 - self.weight) * term for name, term in terms.items()}
        if "distillation" in terms:  # The student is also a `Distill`.
            distillation = distillation + terms["distillation"]
        return Output(outputs, terms | {"distillation": distillation})
