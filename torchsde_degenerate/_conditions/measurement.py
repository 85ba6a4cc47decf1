"""How y arises from G: with Gaussian noise, or by the user's own likelihoods."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, Normal

from .._base.guarding import guarded
from .._base.inputs import as_tensor
from .._base.naming import keywords
from .._sde.context import Context

LikelihoodFunction = Callable[..., Distribution]
Likelihoods = LikelihoodFunction | Sequence[LikelihoodFunction | None]

NOISE = "noise_std"  # As a part of the user's code, and as a covariate where each datum has its own.


class Measurement:
    """One likelihood, for all of G or for one `column`, which it gets as `(N,)`. `g` holds trial values of G.

    Attributes:
        columns: Those of G that it reads, and of y that it scores.
        covariates: The names in `per_datum` that it takes.
        size: The number of values that it scores.
    """

    def __init__(
        self,
        function: LikelihoodFunction,
        column: int | None,
        g: Tensor,
        context: Context,
        dtype: torch.dtype,
    ) -> None:
        self.function, self.column, self.dtype = function, column, dtype
        self.columns = slice(None) if column is None else slice(column, column + 1)
        self.covariates, g = keywords(function, context.by_datum), g[:, self.columns]

        def tried(g: Tensor) -> Distribution:
            return self.law(g, *context.datum(self.covariates, None, None, g))

        laws = guarded(tried, g[:3], g[:1])[0], tried(g[:1])
        self.size, alone = (math.prod(law.batch_shape[1:] + law.event_shape) for law in laws)
        if self.size != alone or (column is not None and self.size != 1):
            raise ValueError(
                f"likelihood gave {laws[0].batch_shape} laws for 3 rows of G, so something has broadcast. A "
                "covariate is (N,), as is G for a likelihood in a list. Any other gets G as (N, k)."
            )
        self.dtype = torch.float64  # Large counts need it, and most likelihoods accept it.
        with suppress(RuntimeError):
            law = tried(g[:1])
            with suppress(ValueError):
                law.log_prob(g.new_ones(law.batch_shape + law.event_shape))
            if isinstance(
                law, MultivariateNormal
            ):  # With a float32 matrix it scores float64, but draws none.
                law.loc @ law.scale_tril
            return
        self.dtype = dtype

    def law(self, g: Tensor, *covariates: Tensor) -> Distribution:
        """Given its own columns of G."""
        values = (g if self.column is None else g[:, 0]).to(self.dtype)
        law = self.function(values, **dict(zip(self.covariates, covariates)))
        if not isinstance(law, Distribution) or law.batch_shape[:1] != (len(g),):
            raise ValueError(
                f"likelihood must map G's values {tuple(values.shape)} to a torch distribution with one "
                f"entry for each row, as in lambda g: Poisson(g); got {law!r:.80}."
            )
        return law


def measurements(
    likelihood: Likelihoods | None, g: Tensor, context: Context, dtype: torch.dtype
) -> list[Measurement]:
    if likelihood is None or callable(likelihood):
        return [] if likelihood is None else [Measurement(likelihood, None, g, context, dtype)]
    is_list = isinstance(likelihood, Sequence) and all(one is None or callable(one) for one in likelihood)
    if not is_list or len(likelihood) != g.shape[1]:
        raise ValueError(
            "likelihood must be a function, or a list with a function or None for each of the "
            f"{g.shape[1]} values of observe; got {likelihood!r:.80}."
        )
    return [Measurement(one, j, g, context, dtype) for j, one in enumerate(likelihood) if one is not None]


def with_normals(likelihood: Likelihoods | None, noise_std: Tensor, k: int) -> Likelihoods:
    """With Gaussian noise written as likelihoods, which unlike `noise_std` can differ from path to path."""

    def normal(column: int) -> LikelihoodFunction:
        return lambda g: Normal(g, noise_std.expand(k)[column])

    return (
        likelihood
        if callable(likelihood)
        else [one or normal(j) for j, one in enumerate(likelihood or [None] * k)]
    )


def as_noise(noise_std: Any, g: Tensor, times: int | None = None) -> Tensor:
    """Standard deviations `(k,)` for the columns of `g`, or `(times, k)` for a series. Gradients flow."""
    noise, k = as_tensor(0.0 if noise_std is None else noise_std, "noise_std").to(g), g.shape[1]
    if isinstance(noise_std, Tensor):
        noise = noise_std.to(g)
    if k == 1 and noise.shape == (times,):
        noise = noise[:, None]
    if noise.shape not in ((), (1,), (k,), (times, k), (times, 1)) or (noise < 0).any():
        series = "" if times is None else f", or ({times}, {k}) with one for each time too"
        raise ValueError(
            f"noise_std must be a number or {k} of them, one for each observed value{series}, and none "
            f"negative; got {noise.tolist()!s:.200}."
        )
    return noise.expand(k) if times is None else noise.expand(times, k)
