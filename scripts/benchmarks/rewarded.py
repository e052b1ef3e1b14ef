"""The experiment that the GRPO benchmark loads."""

from typing import Any

from meshloop.configs import hf

import meshloop


@meshloop.register
class Rewarded(hf.GRPO):
    """Rewards always differ within a group, so that meshloop can leave no answer out."""

    def reward(self, row: dict[str, Any], text: str) -> float:
        return sum(map(ord, text)) % 101
