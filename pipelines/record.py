"""What run.json records of a graph: its settings, and the identity that a resume must match."""

from typing import Any

from asyncrl.actors import Buffer, Generator, Learner, Model
from asyncrl.config.changes import changes
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.config.lora import StoredLora
from asyncrl.config.serialize import describe
from asyncrl.data.sources import fingerprint
from asyncrl.errors import ConfigError
from asyncrl.models.adapters import fingerprint_adapter
from asyncrl.models.folders import locate
from asyncrl.models.hub import fingerprint_model
from asyncrl.pipelines.cluster.split import TENSOR_PARALLEL
from asyncrl.pipelines.runtime.plan import LeftOut, resolve_rules
from asyncrl.storage.run_folder import RunFolder


def require_same_settings(folder: RunFolder, stored: dict[str, Any], record: dict[str, Any]) -> None:
    if changed := changes(stored.get("settings", {}), record["settings"], results_only=True):
        more = "raise --early-stopping" if "stopped_early" in stored else "ask for more steps or epochs"
        advice = f"choose another --out, or {more}"
        raise ConfigError(f"{folder.path} holds a finished run whose {'; '.join(changed)}; {advice}")


def make_record(graph: Graph, job: Job, left_out: LeftOut) -> dict[str, Any]:
    return {"identity": run_identity(graph, job, left_out), "settings": _settings(graph, job)}


def _settings(graph: Graph, job: Job) -> dict[str, Any]:
    nodes = {name: describe(node) for node, name in graph.names.items()}
    buffer = graph.the(Buffer)
    nodes[graph.names[buffer]]["run_ahead"] = resolve_rules(buffer, job.steps).run_ahead
    options = nodes[graph.names[graph.the(Generator)]]["options"]
    if options.get(TENSOR_PARALLEL) == 1:  # older runs did not record it, and it is not a change from them
        del options[TENSOR_PARALLEL]
    # A Model has no edge that would show that it came or went.
    frozen = sorted(f"{each.label}: {_fingerprint(each)}" for each in graph.all(Model))
    return {**describe(job), "nodes": nodes, "edges": graph.arrows(), "frozen_models": frozen}


def _fingerprint(model: Model) -> str:
    base, adapter = locate(model.model)
    adapted = f" with {fingerprint_adapter(adapter)}" if adapter else ""
    return fingerprint_model(base, model.options) + adapted


def run_identity(
    graph: Graph, job: Job, left_out: LeftOut, *, as_first_release: bool = False
) -> dict[str, Any]:
    """What a resume may not change: the model, what the rows are for, and what fixes their order."""
    buffer, learner = graph.the(Buffer), graph.the(Learner)
    sources = (
        f"{source.name}: {fingerprint(source.rows, as_first_release=as_first_release)}"
        + (f" at weight {source.weight:g}" if source.weight and len(buffer.sources) > 1 else "")
        + (f", less {len(left_out[source.name])} that are too long" if source.name in left_out else "")
        for source in buffer.sources
    )
    return {
        "model": fingerprint_model(learner.model, learner.options) + _what_is_trained(learner),
        "data": "; ".join(sources) + ", for supervised training" * graph.is_supervised,
        "order": f"shuffled by seed {job.seed}" if buffer.shuffle else "not shuffled",
    }


def _what_is_trained(learner: Learner) -> str:
    """A checkpoint holds only the weights that are trained, so a resume must train the same ones."""
    if not (lora := learner.lora):
        return " with --train-vision" if learner.train_vision else ""
    targets = ", ".join(sorted(lora.targets or ["all layers"]))
    start = f", from {fingerprint_adapter(lora.folder)}" if isinstance(lora, StoredLora) else ""
    return f" with LoRA of rank {lora.rank} and alpha {lora.alpha:g} on {targets}{start}"
