"""Writes the trained model or adapter. The default, fp32, keeps updates that bf16 would round away."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from transformers.utils import cached_file

from asyncrl.config.learner import Learner, given_model
from asyncrl.config.lora import Lora
from asyncrl.errors import RunError, first_few
from asyncrl.models import loading
from asyncrl.models.chat import hub_options, load_tokenizer
from asyncrl.models.folders import PROCESSOR_FILES, processor_source
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.models.lora import adapter_config, weight_changes, write_adapter
from asyncrl.models.stored_weights import StoredWeights, layer_of
from asyncrl.training import weight_files

MIN_FILE_BYTES, MAX_FILE_BYTES = 4 << 30, 40 << 30  # between these, each rank writes one file
_COPIED_FILES = (*PROCESSOR_FILES, "video_preprocessor_config.json")

Readers = Mapping[str, Callable[[], Tensor]]  # of whole tensors, by their names in the model


class _Layer(Struct):
    """What is converted and written at once: a trained layer, or one tensor of the source."""

    trained: list[str]
    stored: dict[str, Tensor]  # on the meta device


class Exporter:
    """Made at the start, so that a model that cannot be exported is refused before it is trained."""

    def __init__(
        self, model: Any, spec: Learner, rank: int = 0, images: ImageProcessor | None = None
    ) -> None:
        self._model, self._spec, self._rank, self._images = model, spec, rank, images
        self._dtype: torch.dtype = getattr(torch, spec.export_dtype)
        self._skeleton = loading.skeleton(model.config, self._dtype, spec.options)
        self._source = StoredWeights.of(self._skeleton, spec.model, spec.options)

    @torch.no_grad()
    def export(self, trained: Readers, folder: Path) -> None:
        """Every rank calls it. None holds more than a layer of the model at a time."""
        spec = self._spec
        folder.mkdir(parents=True, exist_ok=True)
        if not spec.lora:
            self._write_model(trained, folder, add=False)
        elif spec.lora.merge:
            adapter = {name: read().cpu() for name, read in trained.items()}
            changes = weight_changes(self._model.config, spec.options, spec.lora, adapter)
            self._write_model(changes, folder, add=True)
        else:
            self.write_adapter(spec.lora, trained, folder)
        if self._rank == 0:
            load_tokenizer(given_model(spec), spec.options).save_pretrained(folder)
            self._write_processor(folder)

    def write_adapter(self, lora: Lora, trained: Readers, folder: Path) -> None:
        if self._rank == 0:
            config, base = adapter_config(self._skeleton, lora), Path(self._spec.model)
            config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else self._spec.model
            write_adapter(folder, config, {name: read().to(self._dtype) for name, read in trained.items()})

    def _write_model(self, trained: Readers, folder: Path, *, add: bool) -> None:
        """What was not trained comes from the source's files: transformers does not even load all of it."""
        source, rank, ranks = self._source.read(), self._rank, self._spec.ranks
        files = _into_files(self._layers(list(trained), source), ranks)
        contents = [{name: each for layer in file for name, each in layer.stored.items()} for file in files]
        for first in range(0, len(files), ranks):
            with ExitStack() as stack:
                if (own := first + rank) < len(files):
                    path = folder / weight_files.file_names(len(files))[own]
                    write = stack.enter_context(weight_files.writing(path, contents[own]))
                for layers in itertools.zip_longest(*files[first : first + ranks]):
                    # Reading a sharded tensor gathers it, so every rank reads each. Then all write at once.
                    kept = {}
                    for writer, layer in enumerate(layers):
                        for name in layer.trained if layer and (writer == rank or not add) else ():
                            tensor = trained[name]()
                            if writer == rank:
                                kept[name] = tensor.cpu()
                    if own < len(files) and layers[rank]:
                        base = source if add or not kept else None
                        for name, each in self._as_stored(layers[rank], kept, base):
                            write(name, each.to(contents[own][name].dtype))
        if rank == 0:
            weight_files.write_index(folder, contents)
            self._write_configs(folder)

    def _layers(self, trained: list[str], source: Mapping[str, Tensor]) -> list[_Layer]:
        model, shapes, layers = self._spec.model, self._skeleton.state_dict(), []
        if lost := [name for name in self._source.shapes if name not in source]:
            raise RunError(f"the export would not be whole: {model} no longer has {first_few(lost)}")
        for names in (list(names) for _, names in itertools.groupby(trained, layer_of)):
            stored = dict(self._source.convert((name, shapes[name].float()) for name in names))
            for name, tensor in stored.items():
                if name not in source or source[name].shape != tensor.shape:
                    raise RunError(f"the export would not load: {model} has no {name} of this shape")
            layers.append(_Layer(names, stored | self._tied_to(stored)))
        taken = {name for layer in layers for name in layer.stored}
        layers += [_Layer([], {name: each.to("meta")}) for name, each in source.items() if name not in taken]
        if self._dtype != torch.float32:
            exact = _kept_exact(source)
            for layer in layers:
                layer.stored |= {
                    name: each.to(self._dtype) for name, each in layer.stored.items() if name not in exact
                }
        return layers

    def _as_stored(
        self, layer: _Layer, trained: dict[str, Tensor], source: Mapping[str, Tensor] | None
    ) -> Iterator[tuple[str, Tensor]]:
        """With `source`, what is trained is a change to add to it."""
        if source and not trained:
            yield from ((name, source[name]) for name in layer.stored)
        for name, tensor in self._source.convert(trained.items()):
            stored = {name: source[name].float() + tensor if source else tensor}
            yield from (stored | self._tied_to(stored)).items()

    def _tied_to(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: stored[first] for name, first in self._source.tied.items() if first in stored}

    def _write_configs(self, folder: Path) -> None:
        vars(self._skeleton.config).pop("transformers_weights", None)  # the export has the usual file names
        self._skeleton._keys_to_ignore_on_save = None
        with TemporaryDirectory() as apart:  # it would delete the other ranks' files
            self._skeleton.save_pretrained(apart, state_dict={"": torch.zeros(1)}, save_original_format=False)
            for path in Path(apart).iterdir():
                if path.suffix != ".safetensors":
                    shutil.copyfile(path, folder / path.name)
        if self._model.can_generate():
            # `save_pretrained` refuses many published generation configs, so that file is written apart.
            self._model.generation_config.to_json_file(folder / "generation_config.json")

    def _write_processor(self, folder: Path) -> None:
        where = hub_options(self._spec.options) | {"_raise_exceptions_for_missing_entries": False}
        for name in _COPIED_FILES if loading.takes_images(self._model.config) else ():
            if found := cached_file(processor_source(given_model(self._spec)), name, **where):
                shutil.copyfile(found, folder / name)
        if self._images:
            self._images.save_settings(folder)


def _kept_exact(source: Mapping[str, Tensor]) -> set[str]:
    """What a 16-bit export does not round: integers, and the few that a 16-bit source itself has in fp32."""
    is_16_bit = max(source.values(), key=Tensor.numel).itemsize == 2
    widths = (2,) if is_16_bit else (2, 4, 8)
    return {
        name for name, each in source.items() if not (each.is_floating_point() and each.itemsize in widths)
    }


def _into_files(layers: list[_Layer], ranks: int) -> list[list[_Layer]]:
    sizes = [sum(tensor.nbytes for tensor in layer.stored.values()) for layer in layers]
    limit = min(max(-(-sum(sizes) // ranks), MIN_FILE_BYTES), MAX_FILE_BYTES)
    starts = zip(itertools.accumulate(sizes, initial=0), layers, strict=False)
    files = itertools.groupby(starts, lambda pair: pair[0] // limit)
    return [[layer for _, layer in file] for _, file in files]
