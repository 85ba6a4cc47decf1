"""Judge the package's defaults on random problems. Prints a line for each seed, then the totals."""

import argparse
import math
import statistics
import time
from collections import Counter

from benchmarks import report
from problems.generated import FAMILIES, generate, judge

parser = argparse.ArgumentParser(prog="python -m benchmarks.random_problems", description=__doc__)
parser.add_argument("--family", choices=FAMILIES, nargs="+", default=["endpoint"])
parser.add_argument("--method", choices=["sde", "euler"], default="sde", help="whose answer is asked for")
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=200)
parser.add_argument("--seeds", type=int, nargs="+", help="in place of --first and --count")
parser.add_argument("--seconds", type=float, default=math.inf, help="CPU time for each family, in all")
parser.add_argument(
    "--limit", type=float, default=300, help="CPU seconds for one seed; then it counts as slow"
)
args = parser.parse_args()


def share(flags):
    flags = [flag for flag in flags if flag is not None]
    return f"{statistics.fmean(flags):.1%}" if flags else ""


def totals(family):
    verdicts, end = {}, time.process_time() + args.seconds
    for seed in args.seeds or range(args.first, args.first + args.count):
        problem = generate(family, seed, None if args.method == "sde" else args.method)
        limit = min(args.limit, end - time.process_time())
        # A call that the end of the whole budget cuts short says nothing.
        if limit <= 0 or ((verdict := judge(problem, seed, limit)).outcome == "slow" and limit < args.limit):
            break
        verdicts[seed] = verdict
        outcome = f"{family} {seed}, {verdict.outcome} in {verdict.seconds:.1f} s"
        print(f"{outcome}: {' '.join(verdict.detail.split())} [{problem.words}]", flush=True)
    counts, seconds = (
        Counter(one.outcome for one in verdicts.values()),
        [one.seconds for one in verdicts.values()],
    )
    return (
        f"{family}, {args.method}",
        f"{len(verdicts)} from {min(verdicts, default='')}",
        *(counts[outcome] for outcome in ("wrong", "crashed", "refused", "slow")),
        share(one.covered for one in verdicts.values()),
        share(one.precise for one in verdicts.values()),
        f"{statistics.median(seconds or [0]):.1f}",
        f"{max(seconds, default=0):.1f}",
    )


rows = [totals(family) for family in args.family]
report.header(
    "Family", "Seeds", "Wrong", "Crashed", "Refused", "Slow", "Covered", "Precise", "Median, s", "Slowest, s"
)
for row in rows:
    report.row(*row)
