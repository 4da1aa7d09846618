"""Completes a graph that has no Generator, so that supervised training runs on the same loop as RL."""

from typing import Any

from msgspec import structs

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.config.evaluation import HeldOut
from asyncrl.config.generator import Tokenizer
from asyncrl.config.graph import Graph
from asyncrl.config.learner import LORA_LR_FACTOR, has_default_lr, objective
from asyncrl.engines.tokenizer_only import TokenizerOnly
from asyncrl.envs import Conversations
from asyncrl.errors import require
from asyncrl.losses import cross_entropy
from asyncrl.models.adapters import on_its_base
from asyncrl.models.chat import hub_options
from asyncrl.types import Sampling

LR = 2e-5
_END_OF_TURN = Sampling(max_new_tokens=8)  # the room that the check of lengths leaves in the context


def complete(graph: Graph) -> Graph:
    """Returns any other graph as it is, for its own checks."""
    if graph.all(Generator):
        for task in graph.tasks() if graph.all(Buffer) else ():
            fault = f"{task.name} has Conversations, which are for a pipeline with no Generator"
            require(not isinstance(task.env, Conversations), fault)
        return graph
    if graph.all(Broadcaster):
        return graph
    kinds = sorted(type(node).__name__ for node in graph.names)
    shape = "without a Generator, a pipeline is a Buffer that is connected to a Learner"
    is_pair = len(kinds) == 2 and bool(graph.all(Buffer)) and bool(graph.all(Learner))
    require(is_pair, f"{shape}; this has {', '.join(kinds) or 'no nodes'}")
    require(graph.edges, f"{shape}; connect them")

    buffer, learner, whole = _buffer(graph.the(Buffer)), _learner(graph.the(Learner)), Graph()
    options = {"options": hub_options(learner.options), **_image_settings(buffer)}
    tokenizer = Tokenizer(learner.model, Conversations(), replicas=1, engine=TokenizerOnly, **options)
    broadcaster = Broadcaster("object_store")  # it passes on versions, without weights
    for node in (tokenizer, buffer, learner, broadcaster):
        whole.add(node)
    for source, target in ((buffer.leases, tokenizer), (tokenizer, buffer), (buffer, learner)):
        whole.connect(source, target, None)
    whole.connect(learner, broadcaster, None)
    whole.connect(broadcaster, tokenizer.weights, None)
    for task in whole.tasks():
        fault = f"without a Generator, the environment of {task.name} must be Conversations"
        require(isinstance(task.env, Conversations), fault)
    return whole


def _image_settings(buffer: Buffer) -> dict[str, Any]:
    envs = (getattr(each, "env", None) for each in (*buffer.sources, *buffer.evaluations))
    given = [env._image_settings for env in envs if isinstance(env, Conversations)]
    are_same = all(each == given[0] for each in given)
    require(are_same, "all Conversations must have the same settings for images")
    return given[0] if given else {}


def _buffer(buffer: Buffer) -> Buffer:
    """One batch is tokenized ahead. Settings for sampling have no use."""
    needs_rewards = "needs rewards, which supervised training does not have"
    require(not buffer.filter_flat, f"filter_flat {needs_rewards}")
    require(buffer.curriculum == "none", f"a curriculum {needs_rewards}")
    held_out = [
        HeldOut(each.rows, each.name, _END_OF_TURN, every=each.every, env=each.env)
        for each in buffer.evaluations
    ]
    ahead = {"max_staleness": 1, "run_ahead": 1, "on_stale": "wait"}
    # A row that cannot be tokenized would fail again.
    return structs.replace(
        buffer, group_size=1, sampling=_END_OF_TURN, evaluations=held_out, retries=0, **ahead
    )


def _learner(learner: Learner) -> Learner:
    loss = cross_entropy() if learner.loss is Learner(learner.model).loss else learner.loss
    lr = LR * (LORA_LR_FACTOR if on_its_base(learner).lora else 1) if has_default_lr(learner) else learner.lr
    learner = structs.replace(learner, loss=loss, lr=lr, take_turns=None)
    needs_rewards = "rewards" in objective(learner)[1].needs
    require(not needs_rewards, "without a Generator there are no rewards; give the Loss needs=()")
    return learner
