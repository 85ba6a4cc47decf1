"""Which of the user's functions run as compiled loops, and what keeps the others in torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ._proposals.model import Model
from ._sde.calls import reasons


@dataclass(frozen=True, repr=False)
class Compiled:
    """It is true if all of the model compiles. It prints as a line for each part that does not.

    Attributes:
        reasons: By the name of such a part, why it runs in torch, with the file and the line to blame.
    """

    reasons: dict[str, str]

    def __bool__(self) -> bool:
        return not self.reasons

    def __repr__(self) -> str:
        lines = [f"{part} runs in torch: {reason}." for part, reason in self.reasons.items()]
        return "\n".join(lines) or "The model is compiled."


def compiled(model: Model) -> Compiled:
    """A few paths call all of its code, and so trace it."""
    generator = torch.Generator().manual_seed(0)
    with model.running():
        if model.y is None:
            model.evidence.observed.value(model.chain.simulate(2, generator, torch.float64)[0][-1])
        else:
            model.draw(*model.prepared(model.y), 2, generator)
        return Compiled(reasons())
