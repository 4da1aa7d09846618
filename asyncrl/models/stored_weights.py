"""The weights of a model as its files hold them. transformers renames and stacks tensors as it loads them."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import _add_variant, load_state_dict
from transformers.utils import cached_file

from asyncrl.errors import ConfigError, first_few, one_line, require
from asyncrl.models.loading import shapes, text_parameters

Named = Iterable[tuple[str, Tensor]]
_FILE_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only")


def weight_files(config: Any, model: str, options: Mapping[str, Any]) -> list[str]:
    """Returns the files that `from_pretrained` reads, if there are any."""
    where = {name: options[name] for name in _FILE_OPTIONS if name in options}
    wholes = ("model.safetensors", "pytorch_model.bin")[options.get("use_safetensors") is False :]
    names = [
        _add_variant(name, options.get("variant")) for each in wholes for name in (each, f"{each}.index.json")
    ]
    for name in [named] if (named := getattr(config, "transformers_weights", None)) else names:
        if path := cached_file(model, name, _raise_exceptions_for_missing_entries=False, **where):
            if not name.endswith(".json"):
                return [path]
            shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
            return [cached_file(model, shard, **where) for shard in sorted(shards)]
    return []


def layer_of(name: str) -> str:
    """A tensor that is in no numbered layer counts as a layer of its own."""
    return re.split(r"(?<=\d)\.", name)[0]


class StoredWeights:
    def __init__(self, skeleton: Any, files: list[str]) -> None:
        """Raises ConfigError unless the files hold every tensor of the language model."""
        self._model, self._files = skeleton, files
        try:
            self.shapes = shapes(self.read("meta"))
        except Exception as error:  # safetensors, pickle and zip each have their own
            raise ConfigError(f"the weights of {self._name} cannot be read: {one_line(error)}") from error
        state = skeleton.state_dict(keep_vars=True)
        self._renamed = self._find_renamed(state)
        first: dict[Tensor, str] = {}
        self.tied: dict[str, str] = {}  # a second stored copy of a tensor -> the first
        for name in (name for name in state if name in self._renamed):
            if first.setdefault(state[name], self._renamed[name]) != self._renamed[name]:
                self.tied[self._renamed[name]] = first[state[name]]
        self._renamed = {name: first[each] for name, each in state.items() if each in first} | self._renamed

        needed = shapes(dict(self.convert(text_parameters(skeleton).items())))
        if lacking := [name for name, shape in needed.items() if self.shapes.get(name) != shape]:
            fault = f"the files of {self._name} lack {first_few(lacking)}, or hold another shape"
            raise ConfigError(f"{fault}; check that config.json belongs to these weights")

    @classmethod
    def of(cls, skeleton: Any, model: str, options: Mapping[str, Any]) -> Self:
        return cls(skeleton, weight_files(skeleton.config, model, options))

    def read(self, device: str = "cpu") -> dict[str, Tensor]:
        return {name: each for file in self._files for name, each in load_state_dict(file, device).items()}

    def convert(self, tensors: Named) -> Iterator[tuple[str, Tensor]]:
        """Gives the model's tensors their stored names and shapes. Those of one layer must come together."""
        for _, layer in itertools.groupby(tensors, lambda pair: layer_of(pair[0])):
            reshaped = {}
            for name, tensor in layer:
                if name in self._renamed:
                    yield self._renamed[name], tensor
                else:
                    reshaped[name] = tensor
            for name, tensor in revert_weight_conversion(self._model, reshaped).items() if reshaped else ():
                yield name if name in self.shapes else self._without_prefix(name), tensor

    @property
    def _name(self) -> str:
        return str(self._model.config.name_or_path)

    def _without_prefix(self, name: str) -> str:
        short = name.removeprefix(f"{self._model.base_model_prefix}.")
        return short if short in self.shapes else name

    def _find_renamed(self, state: dict[str, Tensor]) -> dict[str, str]:
        """Follows `from_pretrained`. Returns the stored name of each tensor that is loaded as it is."""
        require(self.shapes, f"{self._name} has no weights: no model.safetensors or pytorch_model.bin")
        rules = get_model_conversion_mapping(self._model)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        prefix, renamed = self._model.base_model_prefix, {}
        for stored in self.shapes:
            name, converted = rename_source_key(stored, renamings, converters, prefix, state)
            if name not in state and stored in state:
                name, converted = stored, None
            if name in state and not converted:
                renamed[name] = stored
        self._model._weight_conversions = [rule for rule in rules if rule.was_used()]
        return renamed
