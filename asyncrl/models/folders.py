"""Finds what a model's name stands for: a whole model, a PEFT adapter, or a run's final model. No torch."""

import json
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError, require

ADAPTER_CONFIG = "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def final_model(model: str) -> str:
    """Returns a run's model/, and any other name as it is."""
    folder = Path(model)
    if (folder / "manifest.json").is_file() and (folder / "ledger.msgpack").is_file():
        raise ConfigError(f"{model} is a checkpoint, not a model; to start from it, give it to --branch-from")
    if not (folder / "run.json").is_file() or (folder / "config.json").is_file():
        return model
    if (folder / "model").is_dir():
        return str(folder / "model")
    others = [*folder.glob("best"), *sorted(folder.glob("exports/step-*"))[-1:]]
    advice = "run it to its end" + "".join(f", or give {each}" for each in others)
    for checkpoint in sorted(folder.glob("checkpoints/step-*"))[-1:]:
        advice += f", or use --branch-from {checkpoint}"
    raise ConfigError(f"the run in {model} has no final model; {advice}")


def is_adapter(model: str) -> bool:
    return Path(final_model(model), ADAPTER_CONFIG).is_file()


def locate(model: str) -> tuple[str, str | None]:
    """Returns the base model, and the folder of the adapter if `model` stands for one."""
    if not is_adapter(folder := final_model(model)):
        return folder, None
    base, config = read_adapter_config(folder).get("base_model_name_or_path"), Path(folder, ADAPTER_CONFIG)
    require(base and isinstance(base, str), f"{config} does not name the adapter's base model")
    is_path = base.startswith(("/", ".")) or base.count("/") > 1
    is_lost = is_path and not Path(base).is_dir()
    require(not is_lost, f"the adapter's base model {base} is gone; set base_model_name_or_path in {config}")
    require(not is_adapter(base), f"the base model in {config} is itself an adapter; merge that one first")
    return base, str(Path(folder).resolve())


def tokenizer_source(model: str) -> str:
    """An adapter's own tokenizer counts, since it may have been trained with another chat template."""
    return _source(model, _TOKENIZER_FILES)


def processor_source(model: str) -> str:
    """An adapter's own image processor counts, since it may have been trained on other sizes."""
    return _source(model, _TOKENIZER_FILES, PROCESSOR_FILES)


def _source(model: str, *kinds: tuple[str, ...]) -> str:
    """Returns the adapter's folder if it has a file of each kind, or else the base model."""
    base, adapter = locate(model)
    return adapter if adapter and all(any(Path(adapter, n).is_file() for n in k) for k in kinds) else base


def read_adapter_config(folder: str) -> Any:
    """Reads it as plain JSON, so that neither the driver nor an engine need import peft."""
    path = Path(folder, ADAPTER_CONFIG)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read ({type(error).__name__})") from None
    require(isinstance(config, dict), f"{path} is not a JSON object")
    return config
