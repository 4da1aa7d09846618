"""Describes models and checkpoints in the JSON that the SDK's REST client expects."""

from datetime import UTC, datetime
from typing import Any

from asyncrl.config.lora import Lora
from asyncrl.tinker_api.base_model import BaseModelInfo
from asyncrl.tinker_api.futures import Missing
from asyncrl.tinker_api.service import Service
from asyncrl.tinker_api.store import CheckpointManifest

Json = dict[str, Any]


def capabilities(base: BaseModelInfo) -> Json:
    model = {"model_name": base.name, "max_context_length": base.max_length}
    return {"supported_models": [model | {"trainable": True, "sampleable": True}]}


def model_info(base: BaseModelInfo, model_id: str, lora: Lora) -> Json:
    names = {"model_name": base.name, "tokenizer_id": base.name}
    return {"model_id": model_id, "model_data": names, "model_name": base.name, **_adapter(lora)}


def weights_info(base: BaseModelInfo, saved: CheckpointManifest) -> Json:
    targets = set(saved.lora.targets or ())
    attention, mlp = (not targets.isdisjoint(base.layers[part]) for part in ("attention", "mlp"))
    parts = {"train_attn": attention, "train_mlp": mlp, "train_unembed": False}
    return {"base_model": saved.base_model, **parts, **_adapter(saved.lora)}


def training_run(service: Service, model_id: str) -> Json:
    """Describes a training run as of its last checkpoint."""
    saved = service.store.list(model_id)
    if not saved:
        raise Missing(f"{model_id} has saved no checkpoint")
    newest = {each.path.split("/")[-2]: checkpoint(each) for each in reversed(saved)}  # by kind
    return {
        "training_run_id": model_id,
        "base_model": saved[0].base_model,
        "model_owner": "",
        "last_request_time": _date(saved[0].time),
        "last_checkpoint": newest.get("weights"),
        "last_sampler_checkpoint": newest.get("sampler_weights"),
        "user_metadata": {name: str(value) for name, value in (saved[0].model_metadata or {}).items()},
        **_adapter(saved[0].lora),
    }


def checkpoint(saved: CheckpointManifest) -> Json:
    *_, kind, name = saved.path.split("/")
    return {
        "checkpoint_id": f"{kind}/{name}",
        "checkpoint_type": "training" if kind == "weights" else "sampler",
        "tinker_path": saved.path,
        "base_model": saved.base_model,
        "time": _date(saved.time),
        "expires_at": saved.expires and _date(saved.expires),
        "user_metadata": saved.user_metadata,
    }


def _adapter(lora: Lora) -> Json:
    return {"is_lora": True, "lora_rank": lora.rank}


def _date(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat()
