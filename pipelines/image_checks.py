"""Decides whether a run shows images, and checks those of its rows before it starts."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import structs

from asyncrl.config.generator import Generator
from asyncrl.config.graph import Task
from asyncrl.data.image_columns import folder_of, has_images, images_in
from asyncrl.data.image_parts import images_of, is_remote
from asyncrl.data.rows import place_of
from asyncrl.errors import ConfigError, require
from asyncrl.models.hub import ModelShape
from asyncrl.models.torch_process import call_in_subprocess
from asyncrl.types import Row

Size = tuple[int, int]
_ROWS_AT_ONCE = 64


def with_images_decided(generator: Generator, tasks: list[Task], shape: ModelShape | None) -> Generator:
    """A vision-language model runs without its tower, and so faster, unless there are images to show."""
    if shape and not shape.takes_images:
        require(not generator.images, f"{generator.model} is a text-only model, and cannot be shown images")
    elif shape and generator.images is None and any(map(_has_images, tasks)):
        return structs.replace(generator, images=True)
    return generator


def refuse_unexpected_images(prompt: Any, generator: Generator, shape: ModelShape | None) -> None:
    """For a run that shows no images, and was not told to leave them out."""
    if shape and generator.images is None and images_of(prompt):
        require(not shape.takes_images, "its prompt has an image, unlike the first row's; pass --images")
        advice = "choose a vision-language model, or leave the images out with --no-images"
        raise ConfigError(f"it has an image, and {generator.model} is a text-only model; {advice}")


def count_image_tokens(task: Task, generator: Generator) -> dict[int, int]:
    """Returns the tokens that each row's images take. Raises ConfigError for one that cannot be shown."""
    sizes = dict(_checked_sizes(task, generator))
    distinct = {size for each in sizes.values() for size in each}
    spec = structs.replace(generator, env=None)

    def count() -> dict[Size, int | str]:
        """Returns the tokens for each size, or why the processor refuses it."""
        from asyncrl.models.image_processor import processor_for

        processor: Any = processor_for(spec)
        counts: dict[Size, int | str] = {}
        for size in distinct:
            try:
                counts[size] = processor.count_tokens(size)
            except ConfigError as error:
                counts[size] = str(error)
        return counts

    counts = call_in_subprocess(count, f"the images cannot be measured for {spec.model}")
    tokens = {}
    for number, each in sizes.items():
        if fault := next((counts[size] for size in each if isinstance(counts[size], str)), None):
            raise ConfigError(f"{place_of(task.name, task.rows, number)}: {fault}")
        tokens[number] = sum(int(counts[size]) for size in each)
    return tokens


def _has_images(task: Task) -> bool:
    if getattr(task.env, "_shows_images", False) or any(map(has_images, task.rows)):
        return True
    try:
        return bool(_images_of_row(task.env, task.rows[0]))
    except ValueError:  # `inspect_rows` will report it, with the row
        return False


def _images_of_row(env: Any, row: Row) -> list[Any]:
    prompt = getattr(env, "prompt", None)
    return images_of(prompt(row)) if callable(prompt) else images_in(row)


def _checked_sizes(task: Task, generator: Generator) -> Iterator[tuple[int, list[Size]]]:
    """Yields each row's number and the sizes of its images, apart from those that would be downloaded."""
    from asyncrl.data.image_files import read_image

    def check(number: int, row: Row, images: list[Any]) -> tuple[int, list[Size]]:
        try:
            local = (each for each in images if not (generator.fetch_images and is_remote(each)))
            files = [read_image(each, folder_of(row)) for each in local]
            for file in files:
                file.check()
            return number, [file.size() for file in files]
        except ValueError as error:
            raise ConfigError(f"{place_of(task.name, task.rows, number)}: {error}") from None

    shown = ((number, row, _images_of_row(task.env, row)) for number, row in enumerate(task.rows))
    with ThreadPoolExecutor() as threads:
        while some := list(itertools.islice(shown, _ROWS_AT_ONCE)):
            yield from threads.map(check, *zip(*some, strict=True))
