"""Writes a model's safetensors files a tensor at a time. safetensors itself needs all of a file's at once."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def write_index(folder: Path, files: Sequence[Mapping[str, Tensor]]) -> None:
    if len(files) > 1:
        named = zip(file_names(len(files)), files, strict=True)
        places = {name: file for file, held in named for name in held}
        size = sum(tensor.nbytes for held in files for tensor in held.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


@contextmanager
def writing(path: Path, planned: Mapping[str, Tensor]) -> Iterator[Callable[[str, Tensor], None]]:
    """Yields a function to call with each tensor, in any order. `planned` has them on the meta device."""
    entries, starts, end = {}, {}, 0
    for name, tensor in sorted(planned.items(), key=lambda pair: -pair[1].itemsize):  # which aligns them all
        starts[name], end = end, end + tensor.nbytes
        kind = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape}
        entries[name] = kind | {"data_offsets": [starts[name], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)

    def write(name: str, tensor: Tensor) -> None:
        if (tensor.shape, tensor.dtype) != (planned[name].shape, planned[name].dtype):
            raise ValueError(f"{name} is not of the shape and dtype that {path.name} has room for")
        file.seek(8 + len(header) + starts.pop(name))
        file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)

    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        yield write
        if starts:
            raise ValueError(f"{path.name} was not given {next(iter(starts))}")
        file.flush()
        os.fsync(file.fileno())
