"""Decides whether a PEFT adapter can be trained further, from its config. This file imports no torch."""

import zlib
from pathlib import Path

from msgspec import structs

from asyncrl.config.learner import Learner, with_lora
from asyncrl.config.lora import Lora, StoredLora
from asyncrl.errors import ConfigError, require
from asyncrl.models.folders import locate, read_adapter_config

WEIGHTS_FILE = "adapter_model.safetensors"
MERGE_ADVICE = "merge it into its base with peft's merge_and_unload, and give that model"

# Each trains more than the two matrices of a linear layer, or applies them in a way that engines do not.
_UNSUPPORTED = """use_dora modules_to_save lora_bias trainable_token_indices layer_replication use_qalora
alora_invocation_tokens megatron_config use_bdlora arrow_config velora_config monteclora_config
kasa_config""".split()
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # values of init_lora_weights


def on_its_base(learner: Learner) -> Learner:
    """Returns the learner with a whole model as its `model`, and any adapter that it named as its `lora`."""
    base, adapter = locate(learner.model)
    if not adapter:
        return learner if base == learner.model else structs.replace(learner, model=base)
    options = base_options(adapter) | learner.options
    on_base = structs.replace(learner, model=base, options=options)
    return with_lora(on_base, stored_lora(adapter, learner.lora))


def base_options(adapter: str) -> dict[str, str]:
    """The options that load the base on which the adapter was trained."""
    return {"revision": revision} if (revision := read_adapter_config(adapter).get("revision")) else {}


def stored_lora(folder: str, asked: Lora | None = None) -> StoredLora:
    """Raises ConfigError if the adapter cannot be trained further, or is not what was `asked` for."""
    config, fault = read_adapter_config(folder), f"the adapter in {folder} cannot be trained further"
    kind = config.get("peft_type")
    require(kind == "LORA", f"{fault}: its peft_type is {kind}, and only LORA can be")
    unsupported = [name for name in _UNSUPPORTED if config.get(name)]
    unsupported += ["bias"] * (config.get("bias", "none") != "none")
    unsupported += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE)
    if unsupported:
        found = ", ".join(f"{name}={config[name]!r}" for name in unsupported)
        raise ConfigError(f"{fault}, since it has {found}; {MERGE_ADVICE}")
    weights_file(folder)
    targets = config.get("target_modules")
    names = {each.rpartition(".")[2] for each in targets} if isinstance(targets, list) else set()
    try:
        stored = StoredLora(
            rank=config.get("r", 8),  # peft's defaults
            alpha=config.get("lora_alpha", 8),
            targets=tuple(sorted(names)) or None,
            merge=bool(asked and asked.merge),
            experts=bool(config.get("target_parameters")),
            folder=folder,
        )
        for rank in (config.get("rank_pattern") or {}).values():
            Lora(rank)
    except ConfigError as error:
        raise ConfigError(f"{fault}: {error}") from None
    if asked and asked != Lora(merge=True):
        _require_as_asked(stored, asked)
    return stored


def weights_file(folder: str) -> Path:
    for name in (WEIGHTS_FILE, "adapter_model.bin"):
        if (path := Path(folder, name)).is_file():
            return path
    raise ConfigError(f"the adapter in {folder} has no weights: no {WEIGHTS_FILE} or adapter_model.bin")


def fingerprint_adapter(folder: str) -> str:
    """Identifies an adapter, whose folder may move, by its weights."""
    checksum = 0
    with weights_file(folder).open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return f"an adapter with checksum {checksum:08x}"


def _require_as_asked(stored: StoredLora, asked: Lora) -> None:
    """Any setting but the rank counts as not given while it has its default."""
    wanted = structs.asdict(asked) | {"targets": asked.targets and tuple(sorted(asked.targets))}
    for name in ("rank", "alpha", "targets", "experts"):
        is_given, found = name == "rank" or wanted[name] != getattr(Lora(), name), getattr(stored, name)
        fault = f"the adapter in {stored.folder} has {name}={found!r}, not {wanted[name]!r}"
        advice = f"leave LoRA's settings out to go on training it; for a new adapter, {MERGE_ADVICE}"
        require(not is_given or wanted[name] == found, f"{fault}; {advice}")
