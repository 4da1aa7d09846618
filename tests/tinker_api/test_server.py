"""Servers from their start to their end: restarts, keys, turns, and the command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ConfigError, Lora
from asyncrl.actors.tinker import TinkerEngineActor, TinkerTrainerActor
from asyncrl.pipelines.cli.serve import listen
from asyncrl.tinker_api.call_order import CallOrder
from asyncrl.tinker_api.store import CheckpointManifest, Store
from tests.helpers.paths import STORED, STORED_SERVER
from tests.helpers.tinker_server import (
    PROMPT,
    TEXT,
    datum,
    logprobs,
    sample,
    scores,
    serving,
    snapshot,
    step,
    tinker,
)
from tests.helpers.tiny_models import GPU

# As `python -m` runs it, but that it fetches no price list.
RECIPE = """
import runpy
from tinker_cookbook.utils import cost_estimation
cost_estimation._pricing_fetched = True
runpy.run_module("tinker_cookbook.recipes.math_rl.train", run_name="__main__", alter_sys=True)
"""
PATH = f"tinker://{'0' * 32}:train:0/weights/name"


def test_state_outlives_the_server_and_training_goes_on_exactly(tiny, tmp_path):
    with serving(tiny(), tmp_path) as server:
        trainer = server.trainer(train_attn=False)
        step(trainer, [datum(TEXT)])
        path, saved = trainer.save_state("one").result().path, logprobs(trainer, TEXT)
        step(trainer, [datum(TEXT[::-1])])
        expected = logprobs(trainer, TEXT)
    with serving(tiny(), tmp_path) as server:
        client = server.client()
        whole = client.create_training_client_from_state_with_optimizer(path).result()
        weights_only = client.create_training_client_from_state(path).result()
        for trainer in whole, weights_only:
            assert np.array_equal(logprobs(trainer, TEXT), saved)
            step(trainer, [datum(TEXT[::-1])])
        assert np.array_equal(logprobs(whole, TEXT), expected)
        assert np.abs(logprobs(weights_only, TEXT) - expected).max() > 0.01
    with serving(tiny("qwen3"), tmp_path) as server, pytest.raises(tinker.TinkerError, match="other weights"):
        server.client().create_training_client_from_state(path).result()


def test_a_state_of_format_1_still_loads(tmp_path):
    shutil.copytree(STORED_SERVER / "out", tmp_path / "out")
    with serving(str(STORED / "model"), tmp_path / "out") as server:
        [saved] = server.service.store.list()
        trainer = server.client().create_training_client_from_state_with_optimizer(saved.path).result()
        step(trainer, [datum(TEXT)])
        np.testing.assert_allclose(
            logprobs(trainer, TEXT), json.loads((STORED_SERVER / "next.json").read_text()), atol=1e-3
        )


def test_a_kill_in_the_middle_of_an_overwrite_leaves_the_old_checkpoint(tmp_path):
    store = Store(tmp_path)
    store.commit(
        store.draft(), CheckpointManifest(path=PATH, base_model="old", fingerprint="", lora=Lora(), time=0)
    )
    store.folder(PATH).rename(store.folder(PATH).with_name("~name"))
    assert Store(tmp_path).read(PATH).base_model == "old"


def test_only_loopback_goes_without_a_key(tiny, tmp_path):
    with pytest.raises(ConfigError, match="needs a key: set ASYNCRL_API_KEY"):
        listen("0.0.0.0", 0, None)
    with pytest.raises(ConfigError, match="must start with tml-"):
        listen("127.0.0.1", 0, "secret")
    with serving(tiny(), tmp_path, key="tml-secret") as server:
        with pytest.raises(ConfigError, match=r"cannot listen.*in use"):
            listen("127.0.0.1", server.listener.getsockname()[1], None)
        with pytest.raises(tinker.AuthenticationError):
            tinker.ServiceClient(base_url=server.url, api_key="tml-other").create_sampling_client(
                base_model=tiny()
            )
        assert sample(snapshot(server.trainer()))


def test_taking_turns_keeps_a_gradient_that_waits_and_never_has_both_awake(tiny, tmp_path):
    results = []
    for take_turns in "never", "always":
        with serving(tiny(), tmp_path, take_turns=take_turns) as server:
            engine, learner = (
                server.actor(TinkerEngineActor)._engine,
                server.actor(TinkerTrainerActor)._trainer,
            )
            trainer = server.trainer()
            for _ in range(3):
                sampler = snapshot(trainer)
                asked = sampler.sample(
                    tinker.ModelInput.from_ints(PROMPT), 4, tinker.SamplingParams(max_tokens=30)
                )
                trainer.forward_backward([datum(TEXT)], "cross_entropy").result()
                assert len(asked.result().sequences) == 4
                before = scores(sampler, TEXT)
                assert bool(learner._cpu_offload._storages) == (take_turns == "always")
                assert not engine._drain.closed
                np.testing.assert_allclose(logprobs(trainer, TEXT), before, atol=1e-4)
                assert engine._drain.closed == (take_turns == "always")
                assert not learner._cpu_offload._storages
                trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
            results.append(logprobs(trainer, TEXT))
    np.testing.assert_allclose(*results, atol=1e-4)


@given(st.permutations(range(1, 9)), st.lists(st.integers(0, 7), min_size=8, max_size=8), st.integers(1, 9))
def test_calls_come_out_in_order_and_once_and_a_lost_one_is_passed_over_in_time(arrivals, retries, lost):
    order, taken = CallOrder(patience=10), []
    for place, number in enumerate(arrivals):
        for each in {number, arrivals[min(retries[place], place)]} - {lost}:
            if order.is_new(each):
                order.add(each, each)
        taken += order.take(now=0)
    assert taken + order.take(now=0) == list(range(1, lost))
    assert order.take(now=10) == list(range(lost + 1, 9))


@contextmanager
def command(model, out, *flags):
    """Gives the variables that it prints for a client."""
    arguments = [
        sys.executable,
        "-m",
        "asyncrl",
        "serve",
        "--model",
        model,
        "--port",
        "0",
        "--out",
        out,
        *flags,
    ]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if "export" in line)
            yield dict(pair.split("=") for pair in line.split()[1:])
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--engine transformers",
        pytest.param("--engine transformers --learners 2 --generators 2", marks=pytest.mark.slow),
        pytest.param("--engine vllm --generators 1", marks=[pytest.mark.vllm, pytest.mark.slow]),
        pytest.param("--engine vllm --take-turns always", marks=[pytest.mark.vllm, pytest.mark.slow]),
    ],
)
def test_the_command_serves_on_ray(tiny, tmp_path, flags):
    tolerance = 0.3 if GPU else 1e-3
    with (
        command(tiny(), tmp_path, *flags.split(), "--dtype", "auto" if GPU else "float32") as given,
        tinker.ServiceClient(base_url=given["TINKER_BASE_URL"], api_key=given["TINKER_API_KEY"]) as client,
    ):
        trainer, kept = client.create_lora_training_client(tiny(), rank=4, seed=0).result(), []
        for _ in range(6):  # more than an engine has slots for
            step(trainer, [datum(TEXT)])
            kept.append((snapshot(trainer), logprobs(trainer, TEXT)))
            [each] = sample(snapshot(trainer, kind="inflight"), TEXT * 2, stop=[5])
            np.testing.assert_allclose(
                logprobs(trainer, TEXT * 2 + each.tokens)[39:], each.logprobs, atol=tolerance
            )
        futures = [sampler.compute_logprobs(tinker.ModelInput.from_ints(TEXT)) for sampler, _ in kept]
        for future, (_, expected) in zip(futures, kept, strict=True):
            np.testing.assert_allclose(future.result()[1:], expected, atol=tolerance)
        assert kept[-1][1].sum() > kept[0][1].sum() + 10
        again = client.create_training_client_from_state(trainer.save_state("end").result().path).result()
        np.testing.assert_allclose(logprobs(again, TEXT), kept[-1][1], atol=tolerance)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_cookbooks_math_recipe_runs_as_it_is(tmp_path):
    cookbook = pytest.importorskip("tinker_cookbook")
    newer = tuple(map(int, cookbook.__version__.split(".")[:2])) >= (0, 8)
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    recipe = (
        f"model_name={model} renderer_name=qwen3_instruct loss_fn=importance_sampling lora_rank=8 "
        "env=arithmetic group_size=4 groups_per_batch=2 max_steps=3 save_every=2"
    )
    ahead = f"{'sampling_steps_ahead' if newer else 'max_steps_off_policy'}=1"
    with command(model, tmp_path / "server") as given:
        for name, more in {"sync": [], "async": [ahead]}.items():
            arguments = ["-c", RECIPE, f"log_path={tmp_path / name}", *more]
            subprocess.run([sys.executable, *arguments, *recipe.split()], env=os.environ | given, check=True)
            lines = [
                json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()
            ]
            gaps = [line["optim/kl_sample_train_v2"] for line in lines if "optim/kl_sample_train_v2" in line]
            assert len(gaps) == 3
            assert max(gaps) < (0.01 if name == "sync" else 0.5)
            assert '"final"' in (tmp_path / name / "checkpoints.jsonl").read_text()
