"""Frozen models beside the one that is trained, such as a teacher or a reward model."""

from collections.abc import Mapping
from typing import Any

from ..core.protocols import Tree
from .checksum import require_unchanged

REWARD_MODEL = "reward_model"
"""This companion scores text before a step. All others run inside the step, in the objective."""


class Companions:
    """Each has a session of its own. Their weights are read when first needed, and never saved."""

    def __init__(self, sessions: Mapping[str, Any], checksums: dict[str, Any] | None) -> None:
        """Training passes `checksums`, which its checkpoints carry."""
        self.sessions, self._checksums = sessions, checksums
        self._in_step = {name: own for name, own in sessions.items() if name != REWARD_MODEL}
        self._weights: dict[str, Tree] = {}

    def weights(self, name: str) -> Tree:
        if name not in self._weights:
            self._weights[name] = params = self.sessions[name].weights(None).params
            if self._checksums is not None:
                what = f"{name}, with which this job began,"
                require_unchanged(self._checksums, f"{name}_checksum", params, what)
        return self._weights[name]

    def fingerprints(self) -> list[str]:
        return [own.identify(None)[1] for own in self.sessions.values()]

    def models_in_step(self) -> dict[str, Any]:
        return {name: own.task.model for name, own in self._in_step.items()}

    def weights_in_step(self) -> dict[str, Tree]:
        return {name: self.weights(name) for name in self._in_step}

    def layouts_in_step(self) -> dict[str, Tree]:
        return {name: own.layout for name, own in self._in_step.items()}

    def layouts(self) -> dict[str, Tree]:
        return {name: own.layout for name, own in self.sessions.items()}
