"""Runs the code of the tutorial and of the illustrated recipes, which writes their pictures."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGES = ["tutorial.md", "recipes/control-limits.md"]

for page in PAGES:
    text, names = (DOCS / page).read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
