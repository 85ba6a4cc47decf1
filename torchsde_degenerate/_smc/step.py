"""The sampling step. It is the only code that adds to a weight, so a poor proposal costs time alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .faults import undefined_faults
from .protocols import Chain, Condition, Made, Particles, Proposal
from .resampling import resampled

Observer = Callable[[int, Particles], Particles | None]
RESAMPLE_BELOW = 0.5  # The usual share of effective particles at which to resample.
EVERY_TIME = 2.0  # A share that is never reached, so that every step with a twist resamples.


def step(
    chain: Chain[Made],
    condition: Condition[Made],
    proposal: Proposal[Made],
    k: int,
    particles: Particles,
    generator: torch.Generator | None,
    resample_below: float = RESAMPLE_BELOW,
) -> Particles:
    """From X_k to X_{k+1}. Under `enable_grad`, the weights carry gradients with the standard noise fixed."""
    transition, ancestors = chain.move(k, particles.x), None
    if resample_below and (log_twist := proposal.log_twist(k, particles, transition)) is not None:
        particles, ancestors = resampled(particles, log_twist, resample_below, generator)
        transition = transition if ancestors is None else transition.select(ancestors)

    law = proposal.law(k, particles, transition)
    noise, log_ratio, changed = condition.draw(k, particles, transition, law, generator)
    x, log_weights, blown = _without_blown(
        transition.next(noise), particles.log_weights + log_ratio, particles, chain.largest
    )
    memory = particles.memory | changed
    changed, log_potential = condition.update(k, memory, transition, x, generator)
    if log_potential is not None:
        log_weights = _weighted(Particles(x, log_weights, particles.groups, memory), log_potential)
    memory |= changed
    return Particles(x, log_weights, particles.groups, memory, noise, law, log_potential, ancestors, blown)


def run(
    chain: Chain[Made],
    condition: Condition[Made],
    proposal: Proposal[Made],
    steps: Iterable[int],
    particles: Particles,
    generator: torch.Generator | None,
    observers: Sequence[Observer] = (),
    resample_below: float = RESAMPLE_BELOW,
) -> Particles:
    """Take `steps`. Each observer sees the result of each, and may return particles to go on with."""
    for k in steps:
        particles = step(chain, condition, proposal, k, particles, generator, resample_below)
        for observer in observers:
            particles = observer(k, particles) or particles
    return particles


def unborn(groups: int, count: int, device: torch.device) -> Particles:
    """Particles of weight one, before the step that draws their start."""
    log_weights = torch.zeros(groups * count, dtype=torch.float64, device=device)
    return Particles(log_weights.new_empty(groups * count, 0), log_weights, groups)


def _without_blown(
    x: Tensor, log_weights: Tensor, before: Particles, largest: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A particle that blows up gets weight zero, and the state of a sound one so that it troubles nobody."""
    low, high = x.detach().aminmax()
    if -largest <= low.item() and high.item() <= largest:
        return x, log_weights, None
    blown = ~(x.abs() <= largest).all(1)
    log_weights = log_weights.masked_fill(blown, -math.inf)
    count = len(x) // before.groups
    donors = log_weights.clamp_min(-1e300).masked_fill(blown, -math.inf).view(-1, count).argmax(1)
    donors = (donors + count * torch.arange(before.groups, device=x.device)).repeat_interleave(count)
    spare = torch.where(blown[donors, None], before.x if before.x.numel() else 0, x[donors])
    return torch.where(blown[:, None], spare, x), log_weights, blown & (before.log_weights > -math.inf)


def _weighted(particles: Particles, log_potential: Tensor) -> Tensor:
    total = particles.log_weights + log_potential
    if total.max() < math.inf:
        return total
    if count := undefined_faults(particles, log_potential):
        raise ValueError(
            f"observe, likelihood or another condition gave NaN or infinity, or raised an error, on "
            f"{count} of {len(total)} paths. It must be defined wherever the SDE goes: clamp "
            "what goes into a log, a root or a rate."
        )
    return total.masked_fill(~(total < math.inf), -math.inf)
