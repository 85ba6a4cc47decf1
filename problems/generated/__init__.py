"""Seeded random problems with answers from grids and Kalman filters, and a judge of the package on them."""

from problems.generated.generator import FAMILIES, generate
from problems.generated.judge import Verdict, judge

__all__ = ["FAMILIES", "Verdict", "generate", "judge"]
