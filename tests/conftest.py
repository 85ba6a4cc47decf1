import hypothesis
import matplotlib
import pytest
import torch

matplotlib.use("agg")
torch.set_num_threads(1)  # The suite runs one process for each core.
torch.backends.cudnn.allow_tf32 = False  # The tests' own convolutions must have all their digits.
hypothesis.settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take a device run")


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def by_paths(monkeypatch):
    """`estimate` then treats a linear model, whose answer is known, like any other."""
    monkeypatch.setattr("torchsde_degenerate._estimation.objective.is_linear", lambda _: False)


@pytest.fixture(params=["filter", "paths"])
def either_way(request):
    if request.param == "paths":
        request.getfixturevalue("by_paths")
