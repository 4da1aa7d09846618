"""Folders named for a version, as in checkpoints/ and exports/."""

from pathlib import Path


def step_name(version: int) -> str:
    return f"step-{version:06}"


def step_folders(parent: Path) -> list[tuple[int, Path]]:
    """Returns each folder with its version, oldest first. Names like step-000010.bak are left out."""
    numbered = ((path.name.removeprefix("step-"), path) for path in parent.glob("step-*"))
    return sorted((int(number), path) for number, path in numbered if number.isdecimal())
