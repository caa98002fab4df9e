"""The method registry. A training method maps a batch to named loss terms. `base` defines its interface."""

from ..datasets.views import Batch, View
from .base import Method, Network, Output, ParameterGroup, Student, Teacher
from .bcl import BCL
from .distill import Distill
from .glmc import GLMC
from .mislas import MiSLAS
from .plain import Plain
from .proco import ProCo
from .ride import RIDE

__all__ = ["METHODS", "Batch", "Method", "Network", "Output", "ParameterGroup", "Student", "Teacher", "View"]

METHODS: dict[str, type[Method]] = {
    "plain": Plain,
    "bcl": BCL,
    "proco": ProCo,
    "glmc": GLMC,
    "ride": RIDE,
    "mislas": MiSLAS,
    "distill": Distill,
}
