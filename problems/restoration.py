"""Linear measurements of 32×32 colour images."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, conv1d, pad


class Task(NamedTuple):
    """An operator that acts on channels and on each side by a matrix, or else by a mask."""

    channels: Tensor = torch.eye(3)
    side: Tensor = torch.eye(32)
    visible: Tensor = torch.tensor(1.0)
    noise_std: float = 0.0

    def __call__(self, images):
        return self.visible * separable(self.channels, self.side, images)

    def adjoint(self, y):
        return separable(self.channels.T, self.side.T, self.visible * y)


def separable(channels, side, x):
    return torch.einsum("dc,nchw->ndhw", channels, side @ x @ side.T)


PIXELS, BELL = torch.eye(32)[:, None], (-(torch.arange(-4, 5) / 1.5).square() / 2).softmax(0)
TASKS = {
    "Hole": Task(visible=pad(torch.zeros(16, 16), (8,) * 4, value=1)),
    "Super-resolution": Task(side=avg_pool1d(PIXELS, 4)[:, 0].T),
    "Deblurring": Task(side=conv1d(pad(PIXELS, (4, 4), "reflect"), BELL[None, None])[:, 0].T, noise_std=0.02),
    "Colourising": Task(channels=torch.full((1, 3), 1 / 3)),
}
