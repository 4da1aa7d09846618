"""The code blocks of the docs."""

import re

from tests.helpers.paths import ROOT


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_page(page):
    defined = {"__name__": "__main__"}  # so that its functions travel by value, as a script's do
    for code in python_blocks(page):
        exec(code, defined)
    return defined
