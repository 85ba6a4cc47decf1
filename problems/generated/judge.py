"""Run the package on a problem, which has `run` and `assess`, and say what came of it."""

import re
import signal
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import torchsde_degenerate as td

STANDARD_ERRORS = 4  # Of Monte Carlo, beyond which an answer is wrong.
FAR_OVER = 3  # Times the tolerance. A larger `grid_error` needs a warning, or the answer is wrong.


@dataclass
class Verdict:
    outcome: str  # "right", "wrong", "refused", "crashed" or "slow".
    detail: str
    covered: bool | None = None  # Whether the 95% interval for log p holds the answer.
    precise: bool | None = (
        None  # Whether it is within the promised tolerance, with no help from `grid_error`.
    )
    coarseness: float = 0.0  # `grid_error` over the tolerance.
    seconds: float = 0.0  # Of CPU.


class OutOfTime(BaseException):
    """No handler of the package's may take this for an error in the model, or for Ctrl-C."""


def stop(*_):
    raise OutOfTime


def grid_error(result):
    return float(getattr(result, "grid_error", 0))


def failure(error):
    """A refusal is raised by the package on purpose. Torch's own errors are RuntimeErrors too."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(Path(td.__file__).parent)
    if isinstance(error, (ValueError, RuntimeError)) and ours and frame.line.startswith("raise"):
        return Verdict("refused", f"{type(error).__name__}: {error}")
    return Verdict(
        "crashed", f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {error}"
    )


def judge(problem, seed=0, limit=0, **options):
    """`options` go to `fit` or `estimate`. `limit` is in CPU seconds, and needs a POSIX system."""
    began, verdict = time.process_time(), None
    if limit:
        signal.signal(signal.SIGPROF, stop)
        signal.setitimer(signal.ITIMER_PROF, limit)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            result = problem.run(seed, **options)
    except OutOfTime:
        verdict = Verdict("slow", f"stopped after {limit:g} s")
    except Exception as error:
        verdict = failure(error)
    finally:
        if limit:
            signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.process_time() - began
    verdict = verdict or problem.assess(result)
    is_told = any(re.search("grid_error|tolerance|steps", str(one.message)) for one in caught)
    if verdict.outcome == "right" and not verdict.coarseness <= FAR_OVER and not is_told:
        verdict.outcome = "wrong"
        verdict.detail += f"; grid_error is {verdict.coarseness:.1f} times the tolerance, with no warning"
    verdict.seconds = seconds
    return verdict
