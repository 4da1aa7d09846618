"""Supervised training: a Buffer and a Learner, on the loop that RL runs on."""

import json
import re
import shutil
import sys
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncrl import ConfigError, Evaluation, Lora, Source, losses
from asyncrl.actors import Buffer, Generator, Learner, Map
from asyncrl.envs import Conversations
from asyncrl.models.hub import ModelShape
from asyncrl.monitoring.dashboard import View
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines import Pipeline, launch, supervised
from asyncrl.pipelines.cli import sft
from asyncrl.pipelines.cluster.hardware import Hardware
from asyncrl.pipelines.cluster.memory_estimate import GIB
from asyncrl.pipelines.cluster.shares import place_graph
from asyncrl.report import write_report
from asyncrl.storage.run_folder import RunFolder
from asyncrl.testing.fakes import ScriptedTrainer
from asyncrl.training.fsdp import FsdpTrainer
from tests.helpers.commands import call
from tests.helpers.runs import Run, audit, pipeline, read, record_of
from tests.helpers.tiny_models import TEMPLATE, make_tokenizer


def conversation(number):
    turns = [(f"what is {number}?", "it is " + "x" * number), ("sure?", f"yes, {number}")][: 1 + number % 2]
    roles = ("user", "assistant")
    return {
        "messages": [{"role": r, "content": t} for turn in turns for r, t in zip(roles, turn, strict=True)]
    }


ROWS = [*map(conversation, range(12))]
HIDDEN = {"prompt": "?", "completion": [{"role": "assistant", "content": "7", "reasoning_content": "so"}]}


def graph_of(model, rows=ROWS, size=4, buffer=None, **learner):
    graph = Pipeline()
    graph.connect(graph.add(Buffer(rows, size, **buffer or {})), graph.add(Learner(model, **learner)))
    return graph


def plain_loss(folder, rows):
    """What a user of transformers would write: labels on the assistant's text and its end token."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder).eval(),
        AutoTokenizer.from_pretrained(folder),
    )
    total = count = 0
    for row in rows:
        messages = row["messages"]
        encode = partial(tokenizer.apply_chat_template, return_dict=False)
        tokens = torch.tensor([encode(messages)])
        labels = torch.full_like(tokens, -100)
        for place in range(1, len(messages), 2):
            start, end = (
                len(encode(messages[:place], add_generation_prompt=True)),
                len(encode(messages[: place + 1])),
            )
            labels[0, start:end] = tokens[0, start:end]
        count += (targets := int((labels != -100).sum()))
        total += model(tokens, labels=labels).loss * targets
    return model, total / count


@pytest.mark.parametrize(
    ("ranks", "budget"), [(1, 1024), (1, 48), pytest.param(2, 64, marks=pytest.mark.slow)]
)
async def test_loss_gradient_and_held_out_loss_are_those_of_transformers(tiny, tmp_path, ranks, budget):
    class Recording(FsdpTrainer):
        def optim_step(self, *arguments):
            named = self._logprob_model.model.named_parameters()
            gradients = {name: each.grad.full_tensor() for name, each in named}
            torch.save(gradients, tmp_path / f"gradients-{self._settings.rank}")
            return super().optim_step(*arguments)

    settings = {"ranks": ranks, "token_budget": budget, "dtype": "float32", "lr": 0.01, "trainer": Recording}
    graph = graph_of(tiny(), ROWS[:7], 7, {"evaluations": [Evaluation(ROWS[7:])]}, **settings)
    out = tmp_path / "run"
    if ranks == 1:
        await Run(graph, out)
    else:
        graph.run(out=out)

    model, loss = plain_loss(tiny(), ROWS[:7])
    loss.backward()
    [line] = read(out, "metrics")
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(torch.load(tmp_path / "gradients-0"), expected, atol=1e-5, rtol=1e-4)
    held_out = [plain_loss(each, ROWS[7:])[1].item() for each in (tiny(), out / "model")]
    assert [line["loss"] for line in read(out, "evals")] == pytest.approx(held_out, abs=1e-4)
    assert held_out[1] < held_out[0]


def fake(tiny, **learner):
    evaluations = {"evaluations": [Evaluation(ROWS[:5], every=2)]}
    return graph_of(tiny(), ROWS, 2, evaluations, trainer=partial(ScriptedTrainer, seconds=0.002), **learner)


def batches(out):
    return [(line["step"], line["epoch"], line["row"]) for line in read(out, "groups") if line["step"]]


@pytest.mark.parametrize("name", ["tokenizer", "learner", "buffer"])
async def test_a_death_changes_no_batch_and_loses_no_evaluation(tiny, tmp_path, name):
    await Run(fake(tiny), tmp_path / "whole", epochs=2)
    run = Run(fake(tiny, checkpoint_every=2), tmp_path / "killed", epochs=2, max_restarts=1)
    task = await run.reach(5)
    run.actor_set.actors[name].die()
    await task
    assert len(run.warnings) == 1
    assert sorted(batches(tmp_path / "killed")) == sorted(batches(tmp_path / "whole"))
    results = [(line["version"], line["loss"], line["rows"]) for line in read(tmp_path / "killed", "evals")]
    assert results == [(version, 1, 5) for version in range(0, 13, 2)]


async def test_nothing_warns_of_rewards_or_gaps_and_the_view_shows_the_loss(tiny, tmp_path):
    run = await Run(graph_of(tiny(), ROWS * 8, 2, lr=1e-3, checkpoint_every=0), tmp_path)
    assert run.warnings == []
    assert run.said[-2].startswith("step 48 | loss ")
    view = View()
    view.begin(run.metrics, 48, now=0)
    shown = "".join(str(each) for each in view.draw(100, now=0).renderables)
    assert "loss" in shown
    assert not any(word in shown for word in ("reward", "lag", "engine"))


async def test_the_report_shows_a_rollbacks_loss_and_no_rewards(tiny, tmp_path):
    run = await Run(fake(tiny, checkpoint_every=2), tmp_path)
    run.folder.roll_back(run.folder.checkpoints.latest(print, 4), "it diverged", 1)
    page = write_report([tmp_path])
    assert "Loss, as kept and as discarded" in page.read_text()
    assert not re.search("rewards? none", page.read_text())


def test_its_help_and_advice_name_nothing_that_only_rl_has(monkeypatch, capsys):
    monkeypatch.setattr(launch.ray_cluster, "survey", lambda: Hardware(8, 8, 80 * GIB))
    graph, shape = supervised.complete(graph_of("m")._graph), ModelShape(2, 64, 128, 32, 320, 10**5)
    launch._wait_for_placement(graph, shape, 0, Progress(None, quiet=True))
    with pytest.raises(SystemExit):
        sft.main(["--help"])
    shown, warned = capsys.readouterr()
    assert "will be idle; see --batch-size" in warned
    assert not re.search("reward|sampling|samples|generator|gym", shown)


async def test_a_row_that_the_template_cannot_show_is_reported_and_the_rest_are_trained(tiny, tmp_path):
    run = await Run(graph_of(tiny(), [HIDDEN, *ROWS], trainer=ScriptedTrainer), tmp_path)
    assert run.outcomes == {"trained": 12, "failed": 1}
    assert "the chat template leaves out the reasoning of message 1" in run.warnings[0]


async def test_an_iterator_that_loses_many_rows_says_so(tiny, tmp_path):
    run = await Run(graph_of(tiny(), iter([ROWS[0], HIDDEN] * 20), trainer=ScriptedTrainer), tmp_path)
    assert "rows failed, and are not trained on. The last: " in run.warnings[-1]


@pytest.mark.parametrize("trainer", [None, FsdpTrainer])
def test_many_rows_that_the_template_cannot_show_are_refused_before_the_run(tiny, trainer):
    cause = r"2 of the 14 rows .* The first is train, row 12: the chat template leaves out the reasoning"
    with pytest.raises(ConfigError, match=cause):
        graph_of(tiny(), [*ROWS, HIDDEN, HIDDEN], trainer=trainer).run(dry_run=True)


def test_a_row_is_measured_as_it_is_trained_with_its_reasoning_and_template_options(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(), tmp_path / "model")
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    refusal = "{% if messages[0].content == '!' %}{{ raise_exception('no shouting') }}{% endif %}"
    make_tokenizer(refusal + "{{ preamble }}" + template).save_pretrained(model)
    thought = {"role": "assistant", "content": "7", "reasoning_content": "x" * 200}
    odd = [{"prompt": "?", "completion": each} for each in ([thought], "x" * 200, "x" * 150)]
    env = Conversations(template_options={"preamble": "x" * 300})
    rows = Source([*odd, {"prompt": "!", "completion": "7"}, *ROWS], env=env)
    graph_of(str(model), rows).run(dry_run=True, quiet=True)
    warned = capsys.readouterr().err
    assert "2 of 16 rows in train have more than 504 tokens (rows 0, 1)" in warned
    assert "row 3: no shouting. Such rows are not trained on" in warned


def test_rl_does_not_resume_a_supervised_run_on_the_same_rows_nor_the_reverse(tmp_path):
    rows = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(4)]
    graphs = [graph_of("scripted", rows), pipeline(rows, shuffle=True)]
    for first, second in (graphs, graphs[::-1]):
        (folder := RunFolder(tmp_path)).write_record({"format": 1, **record_of(first)})
        with pytest.raises(ConfigError, match=r"already holds a run: .*, for supervised training"):
            folder.stored(record_of(second)["identity"])


@pytest.mark.parametrize(
    ("given", "lr"), [({}, 2e-5), ({"lora": Lora()}, 2e-4), ({"lr": 3e-6}, 3e-6), ({"lr": 0}, 0)]
)
def test_its_default_learning_rate(given, lr):
    assert supervised.complete(graph_of("m", **given)._graph).the(Learner).lr == pytest.approx(lr)


def test_graphs_and_settings_that_need_a_generator_are_refused():
    staged = graph_of("m")
    staged.add(Map(print))
    cases = {
        "this has Buffer, Learner, Map": staged,
        "give the Loss needs=": graph_of("m", loss=losses.cispo()),
        "filter_flat needs rewards": graph_of("m", buffer={"filter_flat": True}),
        "a curriculum needs rewards": graph_of("m", buffer={"curriculum": "signal"}),
        "of eval must be Conversations": graph_of("m", buffer={"evaluations": [Evaluation(ROWS, env=max)]}),
        "for a pipeline with no Generator": pipeline(2, env=Conversations()),
    }
    for cause, graph in cases.items():
        with pytest.raises(ConfigError, match=cause):
            graph.run()


@pytest.mark.parametrize(("gpus", "size", "ranks"), [(1, 32, 1), (8, 32, 8), (8, 2, 2)])
def test_the_learner_gets_every_gpu(gpus, size, ranks):
    shape = ModelShape(28, 1536, 8960, 256, 151936, 1_540_000_000, 32768)
    graph = supervised.complete(graph_of("m", size=size)._graph)
    placement, _ = place_graph(graph, shape, {}, Hardware(16, gpus, 79 * GIB))
    assert (placement.learners, placement.learner_gpus, placement.generator_gpus) == (ranks, 1, 0)
    assert "engine" not in placement.summary(ranks)
    assert graph.the(Generator).replicas == 1
    with pytest.raises(ConfigError, match=r"with 1 rank, the learner needs about \d+\.\d GiB"):
        place_graph(graph, shape, {}, Hardware(16, 1, 8 * GIB))


@pytest.mark.slow
def test_the_command_keeps_the_best_adapter_and_rl_goes_on_from_it(tiny, tmp_path):
    long = {"prompt": "?", "completion": "x" * 600}
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*ROWS, long]))
    asyncrl = [sys.executable, "-m", "asyncrl"]
    flags = "--data rows.jsonl --eval-data rows.jsonl --eval-every 2 --keep-best --lora-rank 4 --lr 0.01"
    done = call(
        [*asyncrl, "sft", "--model", tiny(), *flags.split(), "--batch-size", "3", "--out", "sft"], tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "1 of 13 rows in train have more than 504 tokens" in done.stderr
    assert "eval at version 4: loss " in done.stdout
    assert "engine" not in done.stdout
    audit(tmp_path / "sft")
    assert (tmp_path / "sft/best/adapter_model.safetensors").is_file()

    again = call([*asyncrl, "sft", "--config", "sft/config.toml", "--out", "sft"], tmp_path)
    assert "finished already" in again.stdout, again.stderr
    assert "it is xxx" in call([*asyncrl, "show", "sft"], tmp_path).stdout
    assert call([*asyncrl, "report", "sft"], tmp_path).returncode == 0
    assert "Held-out loss: eval" in (tmp_path / "sft/report.html").read_text()

    flags = "--model sft/best --data word-problems --steps 1 --groups-per-step 2 --max-new-tokens 4 --out rl"
    flags += " --dtype float32"
    done = call([*asyncrl, "train", *flags.split()], tmp_path)
    assert done.returncode == 0, done.stderr
    assert read(tmp_path / "rl", "metrics")[0]["logprob_gap_mean"] < 1e-3
