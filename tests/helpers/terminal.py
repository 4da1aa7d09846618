"""The live view as text."""

import io

from rich.console import Console


def screen(view, width=80, now=0, **options):
    console = Console(file=io.StringIO(), width=width)
    console.print(view.draw(width, now, **options))
    return console.file.getvalue()
