"""What an objective is made of, and the built-in ones."""

from .trainer.models.answers import sum_by_answer
from .trainer.tasks.classification import Classification
from .trainer.tasks.distillation import Distillation
from .trainer.tasks.objective import Objective, example_means, token_logprobs
from .trainer.tasks.policy_gradient import GroupPolicyGradient
from .trainer.tasks.preference import BradleyTerry, DirectPreference

__all__ = [
    "BradleyTerry",
    "Classification",
    "DirectPreference",
    "Distillation",
    "GroupPolicyGradient",
    "Objective",
    "example_means",
    "sum_by_answer",
    "token_logprobs",
]
