"""What makes the answer right must not depend on what makes it fast, and nothing may import in a cycle."""

import ast

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "torchsde_degenerate"
# Each may import only those before it.
LAYERS = [
    *("_base", "_compile", "_sde", "_smc", "_conditions", "_guides", "_proposals", "_paper"),
    *("_training", "_io", "_compiled", "_sampling", "_ladder", "_likelihood", "_filtering"),
    *("_bridge", "_exits", "_fitting", "_estimation", "_plotting", "_mixin", "_diffusers"),
]


def imports(path):
    """The first name, within the package, of each import in the file from another layer."""
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.split(".")[0]] if node.module else [name.name for name in node.names]
        elif isinstance(node, ast.ImportFrom | ast.Import) and not getattr(node, "level", 0):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
            yield from (name for name in names if name.startswith("torchsde_degenerate"))
            yield from ("_diffusers" for name in names if name.startswith("diffusers"))


def files(layer):
    return sorted((PACKAGE / layer).glob("*.py")) or [PACKAGE / f"{layer}.py"]


def test_every_file_is_in_a_layer():
    listed = {path for layer in LAYERS for path in files(layer)}
    assert set(PACKAGE.rglob("*.py")) - listed == {PACKAGE / "__init__.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    assert [(path.name, name) for path in files(layer) for name in imports(path) if name not in allowed] == []


def test_only_evidence_tells_the_kinds_of_condition_apart():
    kinds = {"Gaussian", "Event", "Exact", "Tilt", "EarlyLanding"}
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "_conditions":
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            assert not kinds & {node.name for node in nodes if isinstance(node, ast.alias)}, path
