"""Writing the trained model or adapter. In fp32, which keeps the small updates that bf16 would round away."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import cached_file

from asyncrl.config.learner import Learner
from asyncrl.config.lora import Lora
from asyncrl.errors import RunError, first_few
from asyncrl.models import loading
from asyncrl.models.chat import hub_options, load_tokenizer
from asyncrl.models.lora import adapter_config, weight_changes, write_adapter
from asyncrl.models.stored_weights import StoredWeights

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class Exporter:
    """Made at the start, so that a model that cannot be exported is refused before it is trained."""

    def __init__(self, model: Any, spec: Learner) -> None:
        self._model, self._spec = model, spec
        self._skeleton = loading.skeleton(model.config, torch.float32, spec.options)
        self._source = StoredWeights.of(self._skeleton, spec.model, spec.options)

    @torch.no_grad()
    def export(self, trained: Mapping[str, Tensor], folder: Path) -> None:
        spec = self._spec
        if spec.lora and not spec.lora.merge:
            self.write_adapter(spec.lora, trained, folder)
        else:
            changes = (
                weight_changes(self._model.config, spec.options, spec.lora, trained) if spec.lora else None
            )
            self._write_model(changes or trained.items(), folder, add=bool(changes))
        load_tokenizer(spec.model, spec.options).save_pretrained(folder)

    def write_adapter(self, lora: Lora, trained: Mapping[str, Tensor], folder: Path) -> None:
        config, base = adapter_config(self._skeleton, lora), Path(self._spec.model)
        config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else self._spec.model
        write_adapter(folder, config, trained)

    def _write_model(self, tensors: Iterable[tuple[str, Tensor]], folder: Path, *, add: bool) -> None:
        """What was not trained comes from the source's files: transformers does not even load all of it."""
        source, state = self._source.read(), {}
        for name, tensor in self._source.convert(tensors):
            if name not in source or source[name].shape != tensor.shape:
                raise RunError(f"the export would not load: {self._spec.model} has no {name} of this shape")
            state[name] = source[name].float() + tensor if add else tensor.contiguous()
        if lost := [name for name in self._source.shapes if name not in source]:
            raise RunError(
                f"the export would not be whole: {self._spec.model} no longer has {first_few(lost)}"
            )
        copies = {name: state[first].clone() for name, first in self._source.tied.items() if first in state}
        vars(self._skeleton.config).pop("transformers_weights", None)  # the export has the usual file names
        self._skeleton._keys_to_ignore_on_save = None
        self._skeleton.save_pretrained(folder, state_dict=source | copies | state, save_original_format=False)
        if self._model.can_generate():
            # `save_pretrained` refuses many published generation configs, so that file is written apart.
            self._model.generation_config.to_json_file(folder / "generation_config.json")
        where = hub_options(self._spec.options) | {"_raise_exceptions_for_missing_entries": False}
        for name in _PROCESSOR_FILES if hasattr(self._model.config, "vision_config") else ():
            if path := cached_file(self._spec.model, name, **where):
                shutil.copyfile(path, folder / name)
