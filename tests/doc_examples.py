"""Extracts the examples from the docs, so that tests can run them."""

import re
from pathlib import Path


def read_code_blocks(page, language):
    """Return the fenced blocks of `language` in `docs/PAGE.md`."""
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks
