"""Train PyTorch models in less memory: `torch.compile(model, backend="lowtide")`."""

from lowtide import _accelerate
from lowtide._errors import BudgetError, UnplannedWarning
from lowtide._explain.plan import Plan, plans
from lowtide._predict import plan
from lowtide._train import train_step
from lowtide._trainers import placement as _placement
from lowtide._trainers.attach import attach
from lowtide._verify.compare import verify
from lowtide._verify.result import Verification

__all__ = [
    "BudgetError",
    "Plan",
    "UnplannedWarning",
    "Verification",
    "attach",
    "plan",
    "plans",
    "train_step",
    "verify",
]
__version__ = "0.1.0"

_accelerate.register()
_placement.register()
