"""The examples in the manual."""

import pathlib
import re

from support import ROOT


def blocks(page, language="python"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    return [text for kind, text in found if kind == language]


def write_example(page):
    """Saves the page's first example under the name in its first line."""
    text = blocks(page)[0]
    path = pathlib.Path(text.partition("\n")[0].removeprefix("# "))
    path.write_text(text)
    return path.resolve()
