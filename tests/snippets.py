"""Run the Python blocks of a Markdown page in order, as one program."""

import re
import sys
from pathlib import Path


def blocks(page):
    return re.findall(
        r"^```python\n(.*?)^```", Path(page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


if __name__ == "__main__":
    for number, block in enumerate(blocks(sys.argv[1]), 1):
        exec(compile(block, f"{sys.argv[1]}, block {number}", "exec"))
    print("Every block ran.")
