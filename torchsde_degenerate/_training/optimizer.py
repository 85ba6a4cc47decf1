"""Adam in the eigenbasis of each matrix's recent gradients: SOAP (Vyas et al., 2024).

A small network's inputs are strongly correlated, so plain Adam is slow to remove the last of its error.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.linalg import identity_like

_BETAS = 0.9, 0.99
_MEMORY = 0.95  # Of the gradients' second moments, from one update to the next.
_REFRESH = 20  # Updates between eigenbases. At first they come at each power of two.
_LONGEST_SIDE = 128  # Beyond this, a matrix's basis costs more than it saves.


class _Rotated:
    """Adam moves `change`, which is the step of `weight` in the bases `left` and `right`."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.change = weight, torch.zeros_like(weight)
        self.left, self.right = (weight.new_ones(size).diag() for size in weight.shape)
        self.moments = [torch.zeros_like(basis) for basis in (self.left, self.right)]

    def see(self, gradient: Tensor) -> None:
        self.moments[0].addmm_(gradient, gradient.T, beta=_MEMORY)
        self.moments[1].addmm_(gradient.T, gradient, beta=_MEMORY)

    def refresh(self, state: dict[str, Tensor]) -> None:
        """New bases, with Adam's `state` carried over to them."""
        left, right = map(_eigenvectors, self.moments)
        if state:
            rows, columns = left.T @ self.left, self.right.T @ right
            state["exp_avg"] = rows @ state["exp_avg"] @ columns
            state["exp_avg_sq"] = rows.square() @ state["exp_avg_sq"] @ columns.square()
        self.left, self.right = left, right


def _eigenvectors(moment: Tensor) -> Tensor:
    """The scaling and the ridge keep `eigh` converging, also where there has been no gradient."""
    scaled = (moment / moment.trace()).nan_to_num(0, 0, 0)
    return torch.linalg.eigh((scaled + 1e-6 * identity_like(moment)).double()).eigenvectors.to(moment)


class Optimizer:
    """Unless it `rotates`, this is Adam itself."""

    def __init__(self, parameters: Sequence[Tensor], rotates: bool) -> None:
        self.parameters, self._count = parameters, 0
        self._rotated = {
            place: _Rotated(one)
            for place, one in enumerate(parameters)
            if rotates and one.ndim == 2 and max(one.shape) <= _LONGEST_SIDE
        }
        self._moved = [
            self._rotated[i].change if i in self._rotated else one for i, one in enumerate(parameters)
        ]
        self._adam = torch.optim.Adam(self._moved, betas=_BETAS, fused=True)

    def descend(self, loss: Tensor, rate: float) -> None:
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        self._count += 1
        is_due = self._count % _REFRESH == 0 or (self._count < _REFRESH and self._count.bit_count() == 1)
        with torch.no_grad():
            for place, (moved, gradient) in enumerate(zip(self._moved, gradients)):
                if (one := self._rotated.get(place)) is not None:
                    one.see(gradient)
                    if is_due:
                        one.refresh(self._adam.state[moved])
                    gradient = one.left.T @ gradient @ one.right
                moved.grad = gradient if gradient is None else gradient.contiguous()
            self._adam.param_groups[0]["lr"] = rate
            self._adam.step()
            self._adam.zero_grad()  # For an image, they would hold as much memory as the network.
            for one in self._rotated.values():
                one.weight.addmm_(one.left @ one.change, one.right.T)
                one.change.zero_()
