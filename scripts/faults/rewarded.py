"""GRPO with a reward that differs between the answers of an untrained model."""

from typing import Any

from meshloop.configs import hf

import meshloop


@meshloop.register
class Rewarded(hf.GRPO):
    def reward(self, row: dict[str, Any], text: str) -> float:
        return sum(map(ord, text)) % 7
