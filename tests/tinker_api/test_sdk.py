"""The server, as the real SDK sees it."""

import asyncio
import pickle
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM

from asyncrl.actors.tinker import TinkerEngineActor, TinkerTrainerActor
from asyncrl.tinker_api import routes, samplers, training_client
from tests.helpers.tinker_server import (
    PROMPT,
    TEXT,
    close,
    datum,
    logprobs,
    post,
    sample,
    scores,
    snapshot,
    step,
    tinker,
)
from tests.helpers.tiny_models import VOCABULARY, load, plain_logprobs

OTHER_TEXT = list(range(90, 60, -1))


def pass_body(trainer, number, data):
    from tinker.proto.request_conv import forward_backward_request_to_proto

    work = tinker.types.ForwardBackwardInput(data=data, loss_fn="cross_entropy", loss_fn_config=None)
    request = tinker.types.ForwardBackwardRequest(
        forward_backward_input=work, model_id=trainer.model_id, seq_id=number
    )
    return forward_backward_request_to_proto(request).SerializeToString()


def test_supervised_loss_falls_and_the_saved_adapter_is_peft(server):
    trainer = server.trainer()
    close(logprobs(trainer, TEXT), plain_logprobs(load(server.model), TEXT).detach())
    losses = [step(trainer, [datum(TEXT)]).metrics["loss:sum"] for _ in range(12)]
    assert losses[-1] < losses[0] / 4
    path = trainer.save_weights_for_sampler("final").result().path
    adapted = AutoPeftModelForCausalLM.from_pretrained(server.service.store.folder(path)).eval()
    close(logprobs(trainer, TEXT), plain_logprobs(adapted, TEXT).detach())
    close(scores(trainer.create_sampling_client(path).result(), TEXT), logprobs(trainer, TEXT))


@pytest.mark.parametrize("kind", ["snapshot", "inflight"])
def test_an_rl_loop_learns_and_its_sampler_agrees_with_the_learner(server, kind):
    trainer, means = server.trainer(), []
    for number in range(10):
        group = sample(snapshot(trainer, kind=kind), count=64, max_tokens=2, seed=number)
        rewards = np.array([np.mean(np.array(each.tokens) < 100) for each in group])
        before = [0] * (len(PROMPT) - 1)
        data = [
            datum(
                PROMPT + each.tokens,
                logprobs=before + each.logprobs,
                advantages=before + [value] * len(each.tokens),
            )
            for each, value in zip(group, rewards - rewards.mean(), strict=True)
        ]
        for each, output in zip(
            group, step(trainer, data, "importance_sampling").loss_fn_outputs, strict=True
        ):
            close(output["logprobs"].to_numpy()[len(before) :], each.logprobs)
        means.append(rewards.mean())
    assert np.mean(means[-3:]) > means[0] + 0.2


def test_old_snapshots_do_not_drift_and_an_inflight_sampler_follows(server):
    trainer, kept = server.trainer(), []
    base = server.clients[-1].create_sampling_client(base_model=server.model).result()
    live = snapshot(trainer, kind="inflight")
    named = trainer.create_sampling_client(trainer.save_weights_for_sampler("same").result().path).result()
    kept += [(base, logprobs(trainer, TEXT)), (named, logprobs(trainer, TEXT))]
    for _ in range(6):  # more than an engine has slots for
        step(trainer, [datum(TEXT)])
        kept.append((pickle.loads(pickle.dumps(snapshot(trainer))), logprobs(trainer, TEXT)))
        trainer.save_weights_for_sampler("same").result()
        snapshot(trainer, kind="inflight")
        close(scores(live, TEXT), kept[-1][1])
    assert np.abs(kept[-1][1] - kept[-2][1]).max() > 0.1
    greedy = [sample(sampler, temperature=0)[0] for sampler, _ in kept]
    parameters = tinker.SamplingParams(max_tokens=8, temperature=0)
    at_once = [sampler.sample(tinker.ModelInput.from_ints(PROMPT), 1, parameters) for sampler, _ in kept]
    for (sampler, expected), alone, future in zip(kept, greedy, at_once, strict=True):
        close(future.result().sequences[0].logprobs, alone.logprobs)
        close(scores(sampler, TEXT), expected)


def test_two_models_do_not_disturb_each_other(server):
    def plans():
        return [(server.trainer(rank=8), TEXT), (server.trainer(rank=2, train_mlp=False, seed=1), OTHER_TEXT)]

    alone, mixed = plans(), plans()
    for trainer, text in alone:
        for _ in range(3):
            step(trainer, [datum(text)])
    for _ in range(3):
        for trainer, text in mixed:  # each one's gradient waits while the other computes
            trainer.forward_backward([datum(text)], "cross_entropy").result()
        for trainer, _ in mixed:
            trainer.optim_step(tinker.AdamParams(learning_rate=1e-2)).result()
    for (first, text), (second, _) in zip(alone, mixed, strict=True):
        close(logprobs(first, text), logprobs(second, text), 1e-6)
        close(scores(snapshot(second), text), logprobs(second, text))
    with pytest.raises(tinker.RequestFailedError, match=r"4 models already.*--max-models"):
        server.trainer()


def reference_loss(name, p, q, a, mask):
    r = (p - q).exp()
    if name == "gspo":
        r = (((p - q) * mask).sum() / mask.sum()).exp().detach() * (p - p.detach()).exp()
    return {
        "importance_sampling": -r * a,
        "ppo": -torch.minimum(r * a, r.clamp(0.8, 1.2) * a),
        "cispo": -r.clamp(max=1.1).detach() * p * a,
        "dro": -p * a + 0.25 * mask * (p - q) ** 2,
        "gspo": -torch.minimum(r * a, r.clamp(0.95, 1.05) * a),
    }[name].sum()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("importance_sampling", None),
        ("ppo", None),
        ("cispo", {"clip_high_threshold": 1.1}),
        ("dro", {"beta": 0.5}),
        ("gspo", {"clip_low_threshold": 0.95, "clip_high_threshold": 1.05}),
    ],
)
def test_a_loss_has_the_value_and_gradient_of_its_formula(server, name, config):
    """The formula runs in the client, as a custom loss."""
    built_in, custom, rng = server.trainer(), server.trainer(), np.random.default_rng(0)
    data, columns = [], []
    for text, shift in (TEXT, 0.3), (OTHER_TEXT, 0.3), (TEXT[:9], 0):
        mask = np.arange(len(text) - 1) > 3
        q = (logprobs(custom, text) + rng.normal(shift, 0.3, len(mask))) * mask
        a = rng.normal(size=len(mask)) * mask
        data.append(
            datum(text, logprobs=q, advantages=a, **{"sequence_ratio_mask": mask} if name == "gspo" else {})
        )
        columns.append([torch.tensor(each, dtype=torch.float32) for each in (q, a, mask)])

    def formula(_, each):
        return sum(reference_loss(name, p, *rest) for p, rest in zip(each, columns, strict=True)), {}

    expected = custom.forward_backward_custom(data, formula).result().metrics["loss:sum"]
    for call in built_in.forward, built_in.forward_backward:
        assert call(data, name, config).result().metrics["loss:sum"] == pytest.approx(expected, rel=1e-4)
    adam = tinker.AdamParams(
        learning_rate=1e-1, eps=10
    )  # so that the update is in proportion to the gradient
    norms = [each.optim_step(adam).result().metrics["grad_norm"] for each in (built_in, custom)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert norms[0] > 0
    close(logprobs(built_in, TEXT), logprobs(custom, TEXT))


def test_targets_need_not_be_the_next_tokens_and_a_large_batch_keeps_its_order(server):
    data = [
        datum([5, 6, 7][: 1 + n % 3], [n % VOCABULARY] * (1 + n % 3)) for n in range(1100)
    ]  # in two pieces
    outputs = server.trainer().forward_backward(data, "cross_entropy").result().loss_fn_outputs
    expected = load(server.model)(torch.tensor([[5, 6, 7]])).logits[0].log_softmax(-1).detach()
    for n, output in enumerate(outputs):
        close(output["logprobs"].to_numpy(), expected[: 1 + n % 3, n % VOCABULARY])


def test_calls_run_in_order_and_once_however_they_arrive(server):
    shuffled, plain = server.trainer(), server.trainer()
    update = {"model_id": shuffled.model_id, "seq_id": 3, "adam_params": {"learning_rate": 0.01}}
    first, second = (pass_body(shuffled, n, [datum(text)]) for n, text in [(1, TEXT), (2, OTHER_TEXT)])
    sent = [
        ("forward_backward", second),
        ("optim_step", update),
        ("forward_backward", second),
        ("forward_backward", first),
    ]
    ids = [post(server, *call)[1]["request_id"] for call in [*sent, *sent]]
    norm = post(server, "retrieve_future", {"request_id": ids[1]})[1]["metrics"]["grad_norm"]
    plain.forward_backward([datum(TEXT), datum(OTHER_TEXT)], "cross_entropy")
    assert norm == pytest.approx(
        plain.optim_step(tinker.AdamParams()).result().metrics["grad_norm"], rel=1e-5
    )
    assert ids[:4] == ids[4:]
    assert len(set(ids)) == 3
    again = post(server, "optim_step", update | {"seq_id": 4})[1]
    assert post(server, "retrieve_future", again)[1]["metrics"]["grad_norm"] == 0


def test_sampling_goes_on_during_a_slow_step_and_full_queues_push_back(server, monkeypatch):
    trainer, gate = server.trainer(), threading.Event()
    sampler = snapshot(trainer)
    monkeypatch.setattr(training_client, "MAX_CALLS", 2)
    monkeypatch.setattr(samplers, "MAX_WAITING", 4)
    monkeypatch.setattr(routes, "POLL_SECONDS", 0.05)
    server.actor(TinkerTrainerActor)._thread.submit(gate.wait)
    try:
        passes = [trainer.forward_backward([datum(TEXT)], "cross_entropy") for _ in range(3)]
        parameters = tinker.SamplingParams(max_tokens=20)
        samples = [sampler.sample(tinker.ModelInput.from_ints(PROMPT), 3, parameters) for _ in range(2)]
        assert [len(each.result().sequences) for each in samples] == [3, 3]
        assert post(server, "forward_backward", pass_body(trainer, 4, [datum(TEXT)]))[0] == 429
        assert post(server, "retrieve_future", {"request_id": f"{trainer.model_id}:2"})[0] == 408
    finally:
        gate.set()
    assert len({each.result().metrics["loss:sum"] for each in passes}) == 1


def test_sampling_obeys_its_parameters(server):
    sampler = snapshot(server.trainer())
    [free] = sample(sampler, seed=3, max_tokens=12, temperature=0.7)
    close(
        free.logprobs,
        plain_logprobs(load(server.model), PROMPT + free.tokens, 0.7)[-len(free.tokens) :].detach(),
    )
    [stopped] = sample(sampler, seed=3, max_tokens=12, temperature=0.7, stop=[free.tokens[3]])
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[3]) + 1]
    assert stopped.stop_reason == "stop"
    first, second = ({tuple(each.tokens) for each in sample(sampler, count=16)} for _ in range(2))
    assert len(first) > 1
    assert first != second  # with no seed
    assert sample(sampler, top_k=1)[0].tokens == sample(sampler, temperature=0)[0].tokens
    assert len(sample(sampler, [7] * 398, max_tokens=None)[0].tokens) <= 2
    last = sampler.compute_logprobs(tinker.ModelInput.from_ints(TEXT), prompt_logprobs_last_n=2).result()
    assert last[:-2] == [None] * 18
    assert last[-2:] == list(scores(sampler, TEXT)[-2:])
    assert len(scores(sampler, [5])) == 0


def test_a_wrong_call_fails_alone_and_names_the_cause(server):
    trainer, client = server.trainer(), server.clients[-1]
    sampler, before = snapshot(trainer), logprobs(trainer, TEXT)
    rest = tinker.RestClient(base_url=server.url, api_key="tml-test")
    rl = datum(TEXT, logprobs=[0] * 19, advantages=[1] * 19)
    trainer.save_state("taken").result()
    for_sampling = trainer.save_weights_for_sampler("taken").result().path

    def backward(*data, loss="cross_entropy", config=None):
        return trainer.forward_backward([*data], loss, config)

    def sampling(prompt=PROMPT, **options):
        return sampler.sample(
            tinker.ModelInput.from_ints(prompt), 1, tinker.SamplingParams(max_tokens=1), **options
        )

    for call, cause in [
        (lambda: backward(rl, loss="stable_reinforce"), "stable_reinforce.*loss_fn=ppo"),
        (lambda: backward(rl, loss="ppo", config={"clip": 1}), "no setting 'clip'; it has clip_low"),
        (lambda: backward(rl, loss="dro"), "needs beta"),
        (lambda: backward(rl, loss="ppo", config={"clip_high_threshold": 1e300}), "at most 3.4e"),
        (lambda: backward(rl), "takes the inputs target_tokens, weights, but datum 0 has advantages"),
        (lambda: backward(datum(TEXT), datum([5, VOCABULARY, 5])), "datum 1 holds the token 320.*0 to 319"),
        (lambda: backward(datum([5], [-1])), "target_tokens holds the token -1"),
        (lambda: backward(datum(TEXT, weights=[1])), "1 values for 19 tokens"),
        (lambda: backward(datum([5, 6], weights=[np.nan])), "not finite"),
        (lambda: backward(datum([5], [[6, 7]], weights=[[1, 1]])), "several values"),
        (lambda: backward(datum([5] * 402)), "401 tokens.*--max-length"),
        (lambda: trainer.optim_step(tinker.AdamParams(beta1=1)), "beta1"),
        (lambda: trainer.optim_step(tinker.types.DimuonParams(learning_rate=1)), "only Adam"),
        (lambda: trainer.save_state("../../outside"), "cannot name a checkpoint"),
        (lambda: trainer.save_state("taken"), "overwrite=True"),
        (lambda: trainer.save_weights_external("x"), "save_weights_for_sampler writes"),
        (lambda: client.create_lora_training_client("Qwen/Qwen3-8B"), "holds .*, not Qwen/Qwen3-8B"),
        (lambda: client.create_lora_training_client(server.model, rank=9), "1 to 8, not 9.*--max-lora-rank"),
        (lambda: client.create_training_client_from_state(for_sampling), "path of save_state"),
        (lambda: client.create_training_client_from_state(for_sampling + "x"), "has expired, or was saved"),
        (lambda: client.create_sampling_client("tinker://../weights/.."), "not the path of a checkpoint"),
        (lambda: client.create_sampling_client(base_model="other"), "not other"),
        (lambda: sampling([VOCABULARY]), "the prompt holds the token 320"),
        (lambda: sampling([]), "the prompt is empty"),
        (lambda: sampling([5] * 400), "at most 399 fit"),
        (lambda: sampling(topk_prompt_logprobs=2), "topk_prompt_logprobs is not supported"),
        (lambda: rest.list_sessions(), "does not serve GET /api/v1/sessions"),
    ]:
        with pytest.raises(tinker.TinkerError, match=cause):
            call().result(timeout=60)
    assert trainer.optim_step(tinker.AdamParams(learning_rate=1)).result().metrics["grad_norm"] == 0
    close(scores(sampler, TEXT), before)
    assert step(trainer, [datum(TEXT)]).metrics["loss:sum"] == pytest.approx(-before.sum())


def test_snapshots_results_and_silent_sessions_expire(server, monkeypatch):
    monkeypatch.setattr(samplers, "KEPT", 2)
    trainer, scratch = server.trainer(), Path(server.flags.out, ".asyncrl-scratch")
    in_use, unused = snapshot(trainer), snapshot(trainer)
    sample(in_use)
    snapshot(trainer)
    with pytest.raises(tinker.NotFoundError, match=r"has expired.*save_weights_for_sampler"):
        sample(unused)
    assert sample(in_use)
    assert len(list(scratch.iterdir())) == 2

    brief, lasting = (trainer.save_state(name, ttl).result().path for name, ttl in [("a", 3600), ("b", None)])
    rest = tinker.RestClient(base_url=server.url, api_key="tml-test")
    listed = rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert [each.tinker_path for each in listed] == [lasting, brief]
    assert rest.get_weights_info_by_tinker_path(brief).result().lora_rank == 4
    assert rest.get_training_run(trainer.model_id).result().last_checkpoint.tinker_path == lasting

    server.do(server.service.expire, time.monotonic() + 4000)
    server.do(server.service.store.expire, time.time() + 4000)
    with pytest.raises(tinker.NotFoundError, match="the session has ended"):
        logprobs(trainer, TEXT)
    assert list(scratch.iterdir()) == []
    assert not server.service.futures._futures
    assert [each.path for each in server.service.store.list(trainer.model_id)] == [lasting]
    rest.delete_checkpoint_from_tinker_path(lasting).result()
    assert server.service.store.list(trainer.model_id) == []


def test_the_end_of_a_session_aborts_its_samples(server, monkeypatch):
    sampler, engine, aborted = (
        snapshot(server.trainer()),
        server.actor(TinkerEngineActor)._engine,
        threading.Event(),
    )
    begun = threading.Event()

    async def for_ever(_):
        begun.set()
        try:
            await asyncio.Future()
        finally:
            aborted.set()

    monkeypatch.setattr(engine, "sample", for_ever)
    sampler.sample(tinker.ModelInput.from_ints(PROMPT), 1, tinker.SamplingParams())
    assert begun.wait(30)
    server.close_clients()
    assert aborted.wait(30)
