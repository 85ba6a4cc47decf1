"""The code behind each model in tests/fixtures/format-2-kinds, and its right answer.

The first release to write format 2 wrote those folders by running this file. They are never written again.
"""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file
from torch.distributions import Categorical, MixtureSameFamily, Normal, Poisson

import torchsde_degenerate as td
from tests.helpers import ROOT, SDE, Linear, bistable, brownian, first, log_normal, on_grid, rng, whole
from tests.io import released_models
from tests.io.released_models import MIDDLE, TS, Model, fitted
from tests.paths.grid import solve
from tests.series.smoothers import NAN, forward_backward, kalman

FOLDER = ROOT / "tests" / "fixtures" / "format-2-kinds"
IMAGE_FOLDER = ROOT / "tests" / "fixtures" / "format-2-images"
IMAGE_KINDS = ("any-mask", "fixed-mask", "components", "resized")
END = len(TS) - 1  # Conditions on the path are judged there, and the others at MIDDLE.
AT, VALUES = [0.2, 0.4, 0.7, 0.9], [0.6, NAN, -0.3, -0.8]
SUBJECTS = torch.tensor([[0.1, 0.2, 0.1, -0.1], [-0.1, -0.3, NAN, NAN]])[..., None]
CELLS = torch.tensor([1.2, -0.5, 1.0, 1.3, -0.2, 0.9])
TURN = torch.eye(6) - 1 / 3  # A reflection that mixes all six cells.


class Renamed(SDE):
    def __init__(self):
        super().__init__(None, lambda t, x: torch.ones_like(x))
        self.force = bistable().f


def counts(g):
    return Poisson(2 * g.tanh().exp())


def at_middle(*answers):
    means, sds = (torch.stack([answer[part][MIDDLE] for answer in answers]) for part in (0, 1))
    return means, sds, [answer.log_p for answer in answers]


def series():
    spring = Linear([[0.0, 1], [-2, -0.5]], [[0.0], [1]]).requires_grad_(False)
    linear, well = {"sde": spring, "observe": first}, {"sde": bistable(), "observe": whole}
    prior, quick = Normal(torch.zeros(2), 0.5), {"at": AT, "steps": None}

    def smoothed(ys, noise, prior_sd=0.0):
        return lambda: at_middle(
            *(kalman(spring, [0, 0], TS, [[1, 0]], AT, y, noise, prior_sd, euler=True) for y in ys)
        )

    def in_the_well(y, log_potential):
        return lambda: at_middle(forward_backward(bistable(), 0.5, TS, AT, y, log_potential, euler=True))

    noisy, one = in_the_well(VALUES, lambda x, y: log_normal(x, y, 0.2)), SUBJECTS[:1]
    cases, sds = [4.0, 2, NAN, 0], torch.tensor([[0.05], [0.1], [0.2], [0.1]])
    return {
        "series": Model(well, 0.5, None, noisy, quick | {"y": VALUES, "noise_std": 0.2}),
        "series-trained": Model(well, 0.5, None, noisy, {"at": AT, "y": VALUES, "noise_std": 0.2}),
        "series-exact": Model(linear, [0, 0], None, smoothed(one, 0.0), quick | {"y": one[0]}),
        "series-batch": Model(
            linear, [0, 0], None, smoothed(SUBJECTS, sds), quick | {"y": SUBJECTS, "noise_std": sds}
        ),
        "series-start-law": Model(
            linear | {"x0": prior},
            prior,
            None,
            smoothed(one, 0.1, 0.5),
            quick | {"y": one[0], "noise_std": 0.1},
        ),
        "series-likelihood": Model(
            well | {"likelihood": counts},
            0.5,
            None,
            in_the_well(cases, lambda x, y: counts(x).log_prob(y)),
            quick | {"y": cases},
        ),
    }


def paths():
    def routed(code, options=None, **condition):
        def law():
            answer = solve(lambda x: -x, (0.0, 0.0), TS, **condition)
            return *answer.end, answer.log_p

        sde = SDE(lambda t, x: -x, lambda t, x: torch.ones_like(x))
        return Model({"sde": sde} | code, 0.0, None, law, options or {}, judged_at=END)

    def near(y):
        return lambda x: log_normal(x, y, 0.3).exp()

    above, over_floor = (lambda x: x[:, 0] > 1), (lambda x: x[:, 0] + 0.5)
    floor = {"floor": -0.5, "watched": ["stay"]}
    return {
        "reach": routed({"reach": above, "toward": lambda x: x[:, 0]}, above=1.0),
        "reach-watched": routed({"reach": lambda x: x[:, 0] - 1}, above=1.0, watched=["reach"]),
        "stay": routed({"stay": over_floor}, **floor),
        "reach-and-stay": routed({"reach": above, "stay": over_floor}, above=1.0, **floor),
        "stay-and-end": routed(
            {"stay": over_floor, "observe": whole},
            {"y": 0.5, "noise_std": 0.3},
            data={END: near(0.5)},
            **floor,
        ),
        "reach-and-series": routed(
            {"reach": above, "observe": whole},
            {"at": [0.4, 0.8], "y": [-0.2, 0.5], "noise_std": 0.3},
            data={4: near(-0.2), 8: near(0.5)},
            above=1.0,
        ),
        "stay-and-series": routed(
            {"stay": over_floor, "observe": whole},
            {"at": [0.4, 0.8], "y": [-0.2, 0.5], "noise_std": 0.3, "steps": None},
            data={4: near(-0.2), 8: near(0.5)},
            **floor,
        ),
    }


def ends():
    cell = SDE(lambda t, x: -x, lambda t, x: 0.7 + 0.3 * x.tanh())
    mixed = SDE(cell.f, lambda t, x: TURN.to(x) * cell.g(t, x @ TURN.to(x))[:, None], "general")
    code, x0 = {"sde": mixed, "observe": lambda x: x @ TURN.to(x)}, TURN @ torch.full((6,), 0.5)

    def cells():
        means, sds, log_ps = zip(*(on_grid(cell, 0.5, TS, MIDDLE, y=y, euler=True) for y in CELLS.tolist()))
        turn = TURN.double()
        return turn @ torch.stack(means), (turn**2 @ torch.stack(sds) ** 2).sqrt(), sum(log_ps)

    def from_two_starts():
        """Brownian motion from N(±1, 0.2²), given 0.5 at the end."""
        centres = torch.tensor([-1.0, 1]).double()
        terms = log_normal(0.5, centres, 1.04**0.5) - torch.tensor(2.0).log()
        means, shares = centres + 0.54 / 1.04 * (0.5 - centres), terms.softmax(0)
        mean = shares @ means
        variance = 0.54 * 0.5 / 1.04 + shares @ (means - mean) ** 2
        return mean, variance.sqrt(), float(terms.logsumexp(0))

    def as_image():
        return torch.full((4,), 0.25), torch.full((4,), (0.5 - 0.25 / 4) ** 0.5), float(log_normal(2.0, 0, 2))

    two = MixtureSameFamily(Categorical(torch.ones(2)), Normal(torch.tensor([-1.0, 1]), 0.2))
    older = released_models.models()
    plain = older["float64"]
    return {
        "every-y": replace(plain, x0=0.5),
        "renamed": replace(
            plain, code=plain.code | {"sde": Renamed()}, x0=0.5, options={"names": {"drift": "force"}}
        ),
        "start-mixture": Model({"sde": brownian(), "observe": whole, "x0": two}, two, 0.5, from_two_starts),
        "image-state": Model(
            {"sde": brownian(), "observe": lambda x: x.sum((1, 2, 3))}, torch.zeros(1, 2, 2), 2.0, as_image
        ),
        "early-landing": replace(older["cir-low"], options={"y": 0.02}),
        "smoothed-end": Model(code, x0, None, cells, {"y": CELLS, "steps": None}),
        "refined-end": Model(code, x0, None, cells, {"y": CELLS, "steps": None, "ess": 0.99}),
    }


def models():
    """Made afresh for each use, because loading writes into a network."""
    return released_models.models() | ends() | series() | paths()


def write(kind, model):
    bridge = fitted(kind, replace(model, options={"steps": 150} | model.options))
    bridge.save(FOLDER / kind)
    samples = bridge.sample(model.y, 4000, generator=rng())
    if not bridge._model.is_smoothed:  # A smoother is fitted again on loading, and may get better.
        times = torch.tensor([0, 0.2, 0.5, 0.8, 0.9, 0.13, 0.46, 0.77], dtype=torch.float64)
        x = samples.xs[(times * (len(model.ts) - 1)).round().long(), ::1000].flatten(0, 1)
        t = times.repeat_interleave(4)
        save_file({"t": t, "x": x, "u": bridge.control(t, x, model.y)}, FOLDER / kind / "control.safetensors")
    noted = {"ess": round(float(samples.ess.min()), 3), "log_likelihood": samples.log_likelihood.tolist()}
    (FOLDER / kind / "released.json").write_text(json.dumps(noted) + "\n")
    print(kind, noted, "against", model.law()[2], flush=True)


def inpainted(pipe, kind, images):
    masks = {"mask_image": torch.arange(8).expand(8, 8) > 3} if kind == "any-mask" else {}
    return pipe(images, 2, num_inference_steps=4, generator=rng(), output_type="pt", **masks).images


def write_images(kind):
    images = torch.rand(16, 1 if kind == "components" else 3, 8, 8, generator=rng())
    mask = None if kind == "any-mask" else torch.arange(8)[:, None].expand(8, 8) > 4
    shape = {"components": 3 if kind == "components" else None, "size": (4, 4) if kind == "resized" else None}
    unet = td.ImageSubspace.from_images(images, mask, **shape).make_unet((8,))
    pipe = td.train_inpainting(images, mask, unet=unet, steps=20, seed=0, progress=False, **shape)
    pipe.save_pretrained(IMAGE_FOLDER / kind)
    expected = {"given": images[:2].clone(), "images": inpainted(pipe, kind, images[:2]).contiguous()}
    save_file(expected, IMAGE_FOLDER / kind / "expected.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, each in models().items():
        if not (FOLDER / name).exists():
            write(name, each)
    for name in IMAGE_KINDS:
        if not (IMAGE_FOLDER / name).exists():
            write_images(name)
