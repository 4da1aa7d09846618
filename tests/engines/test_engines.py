"""One contract for both engines. On a GPU, vLLM runs in bf16 and the tolerance is that of bf16."""

import asyncio
import copy
import itertools
from contextlib import asynccontextmanager

import numpy as np
import pytest
import pytest_asyncio
import torch
from msgspec.structs import replace

from asyncrl import Lora, Policy, Sampling
from asyncrl.actors import Generator
from asyncrl.engines import EngineSettings, Request, build_engine
from asyncrl.models import loading
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.weights import Layout, Spool, Weights
from asyncrl.weights.snapshot import Snapshot, plan_layout
from tests.helpers.tiny_models import ANSWER_TAGS, EOS, GPU, OTHER_EOS, load, make_tokenizer, plain_logprobs

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = tuple(range(10, 20))
VLLM, SLOW = pytest.mark.vllm, pytest.mark.slow


class EngineHarness:
    """An engine, and the plain model whose weights it holds."""

    def __init__(self, kind, folder, spools, variant="", **options):
        self.kind, gpu = kind, GPU and kind == "vllm"
        self.dtype, self.tolerance = (torch.bfloat16, 0.15) if gpu else (torch.float32, 1e-4)
        options |= {"enforce_eager": True} if gpu else {}
        options |= {"tensor_parallel_size": 2} if variant == "parallel" else {}
        self.lora = Lora(4, alpha=2) if variant == "lora" else None
        dtype = str(self.dtype).removeprefix("torch.")
        settings = EngineSettings(
            spec=Generator(folder, engine=kind, options=options),
            dtype=dtype,
            gpu=gpu,
            cache_bytes=1 << 28,
            lora=self.lora,
            sleeps=True,
        )
        self.engine = build_engine(settings)
        self.start = load(folder).requires_grad_(False)
        if self.lora:
            attach_lora(self.start, self.lora, torch.float32)
        self.model = copy.deepcopy(self.start.requires_grad_(False))
        self.spools = spools
        self.versions = itertools.count(1)

    def changing(self, model=None):
        return lora_tensors(model or self.model) or dict((model or self.model).named_parameters())

    def shake(self, only=""):
        """A large update: new noise on the starting weights."""
        for (name, weight), start in zip(
            self.changing().items(), self.changing(self.start).values(), strict=True
        ):
            if only in ("", name):
                weight.copy_(start + torch.randn_like(start) * (0.5 if weight.ndim == 1 else 0.1))
                weight.copy_(weight.to(self.dtype))  # as the engine will hold it

    def weights(self):
        """In buckets so small that q, k and v travel apart."""
        layout = plan_layout(loading.shapes(self.changing()), self.dtype, bucket_bytes=10_000)
        snapshot = Snapshot(layout, self.changing().get, torch.device("cpu"))
        path = self.spools / str(version := next(self.versions))
        path.write_bytes(b"".join(snapshot.bucket(n).tobytes() for n in range(len(layout.buckets))))
        return Weights(version, layout, Spool(str(path)))

    async def update(self, only=""):
        self.shake(only)
        await self.engine.load_weights(self.weights())

    def sample(self, prompt=PROMPT, seed=0, **sampling):
        return self.engine.sample(Request(prompt, Sampling(**{"max_new_tokens": 12} | sampling), seed))

    def gaps(self, sample, prompt=PROMPT, temperature=1.0, model=None):
        expected = plain_logprobs(model or self.model, [*prompt, *sample.tokens], temperature)
        return np.abs(expected[len(prompt) - 1 :].detach().numpy() - sample.logprobs)

    async def under_way(self, prompt=PROMPT):
        """Long requests, of which at least one has begun and has far to go."""
        requests = [Request(prompt, Sampling(max_new_tokens=300), seed) for seed in range(16)]
        tasks = [asyncio.create_task(self.engine.sample(request)) for request in requests]
        while not all(request.progress for request in requests):  # noqa: ASYNC110
            await asyncio.sleep(0)
        return requests, tasks


@asynccontextmanager
async def running(kind, folder, spools, variant="", **options):
    harness = EngineHarness(kind, folder, spools, variant, **options)
    harness.loop = asyncio.create_task(harness.engine.run())
    try:
        yield harness
    finally:
        harness.loop.cancel()
        harness.engine.close()


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[
        *(("transformers", name) for name in ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text")),
        ("transformers", "llama", "lora"),
        pytest.param(("vllm", "llama"), marks=VLLM),
        pytest.param(("vllm", "qwen2", "lora"), marks=VLLM),
        *(
            pytest.param(("vllm", name), marks=[VLLM, SLOW])
            for name in ("qwen2", "qwen3", "qwen3_moe", "gemma3_text")
        ),
        pytest.param(
            ("vllm", "llama", "parallel"), marks=[VLLM, SLOW, pytest.mark.skipif(GPU, reason="one GPU")]
        ),
    ],
    ids="-".join,
)
async def harness(request, tiny, tmp_path_factory):
    kind, architecture, *variant = request.param
    torch.manual_seed(0)
    async with running(kind, tiny(architecture), tmp_path_factory.mktemp("spools"), *variant) as harness:
        yield harness


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
async def test_logprobs_are_those_of_the_tempered_model_after_large_updates(harness, temperature):
    """The model's generation config asks for a penalty and top_k, which would break this."""
    await harness.update()
    prompts = [PROMPT, PROMPT, (7,), tuple(range(30, 90))]
    samples = await asyncio.gather(
        *(harness.sample(p, n, temperature=temperature) for n, p in enumerate(prompts))
    )
    for prompt, sample in zip(prompts, samples, strict=True):
        assert harness.gaps(sample, prompt, temperature).max() < harness.tolerance / min(temperature, 1)
        assert sample.versions == ((harness.engine.version, len(sample.tokens)),)


async def test_it_drains_before_it_sleeps_and_wakes_with_its_weights(harness):
    await harness.update()
    early = asyncio.create_task(harness.sample())
    await asyncio.sleep(0)
    await harness.engine.sleep()
    assert early.done()
    late = asyncio.create_task(harness.sample())
    assert not (await asyncio.wait([late], timeout=0.1))[0]
    await harness.engine.wake()
    assert max(harness.gaps(sample).max() for sample in (await early, await late)) < harness.tolerance


@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=[VLLM, SLOW])])
async def test_an_adapter_starts_as_the_base_and_old_ones_are_freed(tiny, tmp_path, kind):
    async with running(kind, tiny(), tmp_path, "lora") as harness:
        assert harness.gaps(await harness.sample(), model=load(tiny())).max() < harness.tolerance
        for _ in range(5):
            await harness.update()
        assert harness.gaps(await harness.sample(), model=load(tiny())).max() > 2 * harness.tolerance
        if kind == "vllm":
            assert list(await harness.engine._llm.list_loras()) == [1]


async def test_tokens_are_drawn_from_the_distribution_that_is_reported(harness):
    samples = await asyncio.gather(
        *(harness.sample(seed=n, max_new_tokens=1, temperature=0.5) for n in range(400))
    )
    logits = harness.model(torch.tensor([PROMPT])).logits[0, -1] / 0.5
    entropy = torch.distributions.Categorical(logits=logits).entropy().item()
    assert -np.mean([sample.logprobs[0] for sample in samples]) == pytest.approx(entropy, abs=0.35)


async def test_a_seed_repeats_and_narrow_sampling_is_greedy(harness):
    first, again, other = [(await harness.sample(seed=seed)).tokens for seed in (5, 5, 6)]
    assert first == again != other
    greedy = await harness.sample(temperature=0)
    assert (
        greedy.tokens == (await harness.sample(top_k=1)).tokens == (await harness.sample(top_p=1e-6)).tokens
    )
    assert greedy.tokens == (await harness.sample(top_p=1e-300)).tokens  # 0 in float32


async def test_every_end_token_ends_a_sample_and_keeps_its_logprob(harness):
    ended = await asyncio.gather(
        *(harness.sample(seed=n, max_new_tokens=100, temperature=2) for n in range(48))
    )
    assert {sample.tokens[-1] for sample in ended if sample.finish == "stop"} == {EOS, OTHER_EOS}
    for sample in ended:
        assert not {EOS, OTHER_EOS} & set(sample.tokens[:-1])
        assert sample.finish == "stop" or len(sample.tokens) == 100
        assert harness.gaps(sample, temperature=2).max() < harness.tolerance

    length, seed = min((len(s.tokens), n) for n, s in enumerate(ended) if s.finish == "stop")
    assert (await harness.sample(seed=seed, max_new_tokens=length, temperature=2)).finish == "stop"


async def test_a_stop_string_ends_a_sample_with_its_token(harness):
    free = await harness.sample(max_new_tokens=60, temperature=2)
    texts = [harness.engine.chat.decode([token]) for token in free.tokens]
    letter = next(text for text in texts if text.isascii() and text.isalnum())
    place = next(n for n, text in enumerate(texts) if letter[0] in text)
    stopped = await harness.sample(max_new_tokens=60, temperature=2, stop=(letter[0],))
    assert stopped.tokens == free.tokens[: place + 1]
    assert stopped.finish == "stop"


async def test_a_reply_keeps_special_tokens_but_for_end_tokens_and_may_stop_at_one(harness):
    """Each seed's turn is sampled twice: freely, and with a special token as its stop string."""

    def turn(seed, **options):
        return Policy(harness.engine, Sampling(max_new_tokens=48, temperature=2), seed).chat("hi", **options)

    replies = await asyncio.gather(*map(turn, range(64)))
    assert {EOS, OTHER_EOS} <= {reply.tokens[-1] for reply in replies}
    assert not [reply.text for reply in replies if "</s>" in reply.text or "<end>" in reply.text]
    tags = dict(
        zip(
            make_tokenizer(more_special=ANSWER_TAGS).encode("".join(ANSWER_TAGS))[1:],
            ANSWER_TAGS,
            strict=True,
        )
    )
    for token, tag in tags.items():
        assert [reply.text.count(tag) for reply in replies] == [
            reply.tokens.count(token) for reply in replies
        ]
        place, seed = min(
            (reply.tokens.index(token), n) for n, reply in enumerate(replies) if token in reply.tokens
        )
        stopped = await turn(seed, stop=[tag])
        assert stopped.tokens == replies[seed].tokens[: place + 1]
        assert stopped.stop == tag
        assert stopped.text.endswith(tag)


async def test_the_model_goes_on_from_a_prefill_and_only_its_own_tokens_carry_loss(harness):
    policy = Policy(harness.engine, Sampling(max_new_tokens=8), seed=0)
    await policy.chat([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "So.\n<think>"}])
    [sequence] = policy.trajectory().sequences
    prompt = sequence.tokens[~sequence.mask].tolist()
    assert harness.engine.chat.decode(prompt, special=True) == "<s>[user]hi</s>[assistant]So.\n<think>"
    expected = plain_logprobs(harness.model, sequence.tokens)[len(prompt) - 1 :]
    np.testing.assert_allclose(sequence.logprobs[sequence.mask], expected, atol=harness.tolerance)


async def test_every_tensor_reaches_the_engine(harness):
    tokens = list(range(10, 40))
    await harness.update()
    for name in harness.changing():
        before = await harness.engine.score(tokens)
        await harness.update(only=name)
        after = await harness.engine.score(tokens)
        assert np.abs(after - before).max() > 1e-3, name
        np.testing.assert_allclose(
            after, plain_logprobs(harness.model, tokens), atol=harness.tolerance, err_msg=name
        )


async def test_weights_that_do_not_fit_change_nothing(harness):
    version, weights = harness.engine.version, harness.weights()
    name = next(name for name in harness.changing() if "k_proj" in name)
    omitted = [
        {key: shape for key, shape in bucket.items() if key != name} for bucket in weights.layout.buckets
    ]
    for buckets, fault in [(omitted, f"missing: {name}"), ([*omitted, {"k_porj": (1,)}], "unknown: k_porj")]:
        with pytest.raises(ValueError, match=fault):
            await harness.engine.load_weights(replace(weights, layout=Layout("float32", tuple(buckets))))
    with pytest.raises(ValueError, match="not newer"):
        await harness.engine.load_weights(replace(weights, version=version))
    assert harness.engine.version == version
    assert harness.gaps(await harness.sample()).max() < harness.tolerance


async def test_an_update_in_flight_keeps_requests_and_never_overstates_a_version(harness):
    """The KV cache stays right, as only the model's end changes, so a logprob shows its true version."""
    old_model, old = copy.deepcopy(harness.model), harness.engine.version
    harness.shake(list(harness.changing())[-1] if harness.lora else "model.norm.weight")
    weights = harness.weights()
    _, tasks = await harness.under_way()
    await harness.engine.load_weights(weights)
    samples = await asyncio.gather(*tasks)

    assert any(len(sample.versions) == 2 for sample in samples)
    for sample in samples:
        labels = np.repeat(*zip(*sample.versions, strict=True))
        is_new, is_old = (
            harness.gaps(sample, model=m) < harness.tolerance for m in (harness.model, old_model)
        )
        assert len(labels) == len(sample.tokens) <= 300
        assert (is_new | is_old).all()
        assert is_new[labels == weights.version].all()
        assert labels[0] == old
        if harness.kind == "transformers":
            assert is_old[labels == old].all()


@VLLM
@SLOW
async def test_the_tuned_scheduler_samples_what_vllms_own_does_while_requests_are_preempted(tiny, tmp_path):
    small = {"block_size": 32, "num_gpu_blocks_override": 24, "max_model_len": 256}
    prompts, results = [tuple(range(10, 40 + n)) for n in range(24)], []
    for options in (small, small | {"scheduler_cls": None}):
        async with running("vllm", tiny(), tmp_path, **options) as harness:
            calls = (harness.sample(prompt, n, max_new_tokens=100 + n) for n, prompt in enumerate(prompts))
            results.append(samples := await asyncio.gather(*calls))
            assert max(gaps.max() for gaps in map(harness.gaps, samples, prompts)) < harness.tolerance
            assert sum(len(sample.tokens) for sample in samples) > 24 * 32  # more than the cache holds
    length = 3 if GPU else None  # in bf16, a token depends on the batch that computed it
    tuned, plain = ([sample.tokens[:length] for sample in samples] for samples in results)
    assert np.mean([one == other for one, other in zip(tuned, plain, strict=True)]) >= (0.7 if GPU else 1)


async def test_a_new_request_never_uses_a_prefix_of_older_weights(harness):
    prompt = tuple(range(20, 200))  # longer than a cache block
    _, tasks = await harness.under_way(prompt)
    await harness.update()
    assert harness.gaps(await harness.sample(prompt), prompt).max() < harness.tolerance
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_cancelling_aborts_a_request_and_leaves_the_others_whole(harness):
    requests, tasks = await harness.under_way()
    for task in tasks[::2]:
        task.cancel()
    for sample in await asyncio.gather(*tasks[1::2]):
        assert harness.gaps(sample).max() < harness.tolerance
    assert all(request.progress < 300 for request in requests[::2])


async def test_requests_race_with_updates_and_each_sees_whole_versions(harness):
    history, tasks = {harness.engine.version: copy.deepcopy(harness.model)}, []

    async def submit():
        for seed in range(400):
            tasks.append(asyncio.create_task(harness.sample(seed=seed, max_new_tokens=1)))
            await asyncio.sleep(0.001)

    submitting = asyncio.create_task(submit())
    for _ in range(15):
        pair = []
        for _ in range(2):
            harness.shake()
            pair.append(weights := harness.weights())
            history[weights.version] = copy.deepcopy(harness.model)
        await asyncio.gather(*map(harness.engine.load_weights, pair))
    await submitting

    assert harness.engine.version == max(history)
    logprobs = {v: model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0) for v, model in history.items()}
    for sample in await asyncio.gather(*tasks):
        [(named, _)], [token], [logprob] = sample.versions, sample.tokens, sample.logprobs
        assert any(abs(logprobs[v][token] - logprob) < harness.tolerance for v in history if v >= named)


@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=[VLLM, SLOW])])
async def test_an_update_that_fails_half_way_breaks_the_engine(tiny, tmp_path, kind):
    async with running(kind, tiny(), tmp_path) as harness:
        weights = harness.weights()
        (tmp_path / "1").write_bytes((tmp_path / "1").read_bytes()[:-4])
        with pytest.raises(Exception, match="incomplete"):
            await harness.engine.load_weights(weights)
        assert harness.engine.version == 0
        with pytest.raises(RuntimeError, match="half way"):
            await harness.loop
