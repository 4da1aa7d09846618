"""What clients lose when an adapter diverges, or the engine or the learner fails."""

import asyncio

import numpy as np
import pytest
import torch

from asyncrl.actors.tinker import TinkerEngineActor, TinkerTrainerActor
from tests.helpers.tinker_server import (
    HEALTHY,
    TEXT,
    close,
    datum,
    health,
    logprobs,
    sample,
    scores,
    snapshot,
    step,
    tinker,
)


def test_a_diverged_adapter_fails_only_its_own_requests(server):
    healthy, diverged = server.trainer(), server.trainer()
    step(healthy, [datum(TEXT)])
    step(diverged, [datum(TEXT)], lr=1e30)
    good, bad, actors = snapshot(healthy), snapshot(diverged), list(server.actors)
    expected, [alone] = logprobs(healthy, TEXT), sample(good, seed=0, max_tokens=30)
    prompt = tinker.ModelInput.from_ints(TEXT)
    for temperature in [0, 1] * 3:  # more often than there are restarts
        parameters = tinker.SamplingParams(max_tokens=30, temperature=temperature)
        failing = bad.sample(prompt, 2, parameters), bad.compute_logprobs(prompt)
        close(sample(good, seed=0, max_tokens=30)[0].logprobs, alone.logprobs)
        for future in failing:
            with pytest.raises(tinker.RequestFailedError, match=r"has diverged.*logits are not finite"):
                future.result()
    assert np.isnan(logprobs(diverged, TEXT)).all()
    with pytest.raises(tinker.RequestFailedError, match="the gradient is not finite"):
        step(diverged, [datum(TEXT)])
    assert step(healthy, [datum(TEXT)]).metrics["loss:sum"] == pytest.approx(-expected.sum())
    assert logprobs(healthy, TEXT).sum() > expected.sum()
    assert server.actors == actors
    assert health(server.url) == HEALTHY


def test_an_engine_that_dies_without_answering_is_replaced(server, monkeypatch):
    sampler, engine = snapshot(server.trainer()), server.actor(TinkerEngineActor)._engine

    async def die(*_):
        engine._broken = RuntimeError("gone")
        engine._changed.fire()
        await asyncio.Future()

    monkeypatch.setattr(engine, "load_adapter", die)
    assert sample(sampler)
    assert server.actor(TinkerEngineActor)._engine is not engine
    assert "the engine failed" in server.warnings.pop()


def test_a_dead_engine_costs_nothing_and_a_failed_learner_only_what_was_not_saved(server, monkeypatch):
    trainer = server.trainer()
    step(trainer, [datum(TEXT)])
    sampler, path, expected = (
        snapshot(trainer),
        trainer.save_state("safe").result().path,
        logprobs(trainer, TEXT),
    )
    server.do(server.actor(TinkerEngineActor).die)
    close(scores(sampler, TEXT), expected)

    def fail(error):
        def call(*_):
            raise error

        return call

    with monkeypatch.context() as patch:
        patch.setattr(
            server.actor(TinkerTrainerActor)._trainer, "export", fail(OSError("No space left on device"))
        )
        with pytest.raises(tinker.RequestFailedError, match="No space left"):
            trainer.save_state("safe", overwrite=True).result()
    close(logprobs(trainer, TEXT), expected)

    server.actor(TinkerTrainerActor)._trainer.forward = fail(torch.OutOfMemoryError("out of memory"))
    for cause in "the learner failed: OutOfMemoryError", "the model is lost.*out of memory.*saved state":
        with pytest.raises(tinker.RequestFailedError, match=cause):
            logprobs(trainer, TEXT)
    close(logprobs(server.client().create_training_client_from_state(path).result(), TEXT), expected)
    assert len(server.warnings) == 2
