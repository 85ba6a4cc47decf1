"""Every kind of bridge opens through both loaders, with the same code and the same refusals."""

import inspect

import pytest
import torch
from torch.distributions import Normal, Poisson

import torchsde_degenerate as td
from tests.helpers import SDE, rng, whole
from tests.io import format_2_models
from tests.io.released_models import TS, Small
from tests.io.test_released_models import by_bridge, by_pipeline

SERIES = {"at": [0.5, 1.0], "y": [0.2, 0.4], "noise_std": 0.2}
STUDY = SERIES | {"y": [[[0.2], [0.4]], [[0.9], [1.5]]]}


class Relaxing(SDE):
    def __init__(self):
        super().__init__(lambda t, x: self.level - x, lambda t, x: torch.ones_like(x))
        self.register_buffer("level", torch.tensor(0.0))


def dose(t, x):
    return x + 1


def kinds():
    """The code that loading needs again, and the other arguments of `fit`."""
    seen = {"sde": Relaxing(), "observe": whole}
    route = {"reach": lambda x: x[:, 0] - 1, "stay": lambda x: x[:, 0] + 1, "toward": lambda x: x[:, 0]}
    return {
        "network": (seen | {"network": Small()}, {"y": 0.5, "steps": 3}),
        "start-law": (seen | {"x0": Normal(torch.zeros(1), 0.3)}, SERIES),
        "likelihood": (seen | {"likelihood": lambda g: Poisson(g.exp())}, {"at": [0.5, 1.0], "y": [0, 2]}),
        "route": ({"sde": Relaxing()} | route, {"steps": 3}),
        "interventions": (seen | {"interventions": ([0.3], dose)}, SERIES),
        "subjects": (seen, STUDY | {"per_subject": {"level": [0.0, 3.0]}}),
    }


def fitted(kind):
    code, options = kinds()[kind]
    return td.fit(**{"x0": 0.0} | code, ts=TS, **options, seed=0, progress=False)


def paths(bridge, y=None):
    return bridge.sample(y, 4, resample=False, generator=rng()).xs


def test_the_kinds_need_every_keyword_of_the_loaders():
    used = {name for code, _ in kinds().values() for name in code}
    assert used == inspect.signature(td.Bridge.load).parameters.keys() - {"folder"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds())
def test_a_new_model_opens_through_both(kind, tmp_path):
    bridge = fitted(kind)
    bridge.save(tmp_path / "bridge")
    td.DegenerateBridgePipeline.from_bridge(bridge).save_pretrained(tmp_path / "pipeline")
    for load, folder in [(by_pipeline, "bridge"), (by_bridge, "pipeline")]:
        assert torch.equal(paths(load(tmp_path / folder, **kinds()[kind][0])), paths(bridge))
        for name in kinds()[kind][0].keys() - {"toward"}:
            with pytest.raises(ValueError, match=f"needs {name}= again"):
                load(tmp_path / folder, **kinds()[kind][0] | {name: None})
        with pytest.raises(TypeError, match="observed"):
            load(tmp_path / folder, **kinds()[kind][0], observed=whole)


@pytest.mark.parametrize("kind", format_2_models.models())
def test_a_released_model_opens_through_both(kind):
    first, second = (
        paths(load(format_2_models.FOLDER / kind, **model.code), model.y)
        for load in (by_pipeline, by_bridge)
        for model in [format_2_models.models()[kind]]
    )
    assert torch.equal(first, second)
