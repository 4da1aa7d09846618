"""Whole runs with images: what is refused at the start, and what a run trains and leaves."""

import base64
import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from asyncrl import ConfigError, Evaluation, Lora, Prompt, Sampling, Source, load_rows
from asyncrl.actors import Buffer, Learner, Map, Model
from asyncrl.config.generator import IMAGE_SETTINGS
from asyncrl.envs import Conversations
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.pipelines import Pipeline, cli
from asyncrl.report import write_report
from tests.helpers import parity
from tests.helpers.agents import show
from tests.helpers.commands import TRAIN, call, make_project
from tests.helpers.counting import without_ray
from tests.helpers.paths import EXAMPLES, STORED
from tests.helpers.runs import Run, audit, pipeline, read, varied
from tests.helpers.vision import data_url, picture, user

SHOWN = {"images": True}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Six rows, in a folder other than the working one."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for number in range(6):
        picture(number, 64, 32 + 32 * (number % 2)).save(f"set/{number}.png")
    lines = (f"How many?,{number}.png,{number}\n" for number in range(6))
    Path("set/rows.csv").write_text("question,image,answer\n" + "".join(lines))
    return "set/rows.csv"


def check(model, data, flags="", command="train"):
    short = ["--max-new-tokens=8"] * (command == "train")
    cli.main([command, "--model", model, "--data", data, "--dry-run", *short, *flags.split()])


def thumbnails(out):
    page = Path(write_report([out])).read_text()
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in re.findall('jpeg;base64,(.*?)"', page)]


@pytest.mark.parametrize("command", ["train", "sft"])
@pytest.mark.parametrize(("content", "cause"), [(None, "does not exist"), (b"?", "is in no format")])
def test_a_bad_image_names_its_row(tiny_vlm, data, command, content, cause):
    Path("set/4.png").write_bytes(content) if content else Path("set/4.png").unlink()
    with pytest.raises(ConfigError, match=rf"rows\.csv, line 6, row 4: the image .*4\.png {cause}"):
        check(tiny_vlm(), data, command=command)


def test_a_text_only_model_is_refused_unless_the_images_are_left_out(tiny, data):
    with pytest.raises(ConfigError, match=r"row 0: it has an image, .* text-only model; .* --no-images"):
        check(tiny(), data)
    with pytest.raises(ConfigError, match="is a text-only model"):
        check(tiny(), data, "--images")
    check(tiny(), data, "--no-images")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--train-vision --lora-rank 4", "needs full fine-tuning"),
        ("--train-vision --no-images", "--train-vision needs images"),
        ('--image-options {"sise":1}', "has no option 'sise'"),
    ],
)
def test_a_bad_setting_is_refused(tiny_vlm, data, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        check(tiny_vlm(), data, flags)


def test_images_count_toward_a_prompts_length(tiny_vlm, data):
    picture(0, 128, 128).save("set/3.png")
    flags = "--max-prompt-tokens 100 --on-too-long error"
    flags += ' --image-options {"size":{"shortest_edge":1,"longest_edge":99999}}'
    check(tiny_vlm("qwen3_vl"), data, flags)
    picture(0, 300, 300).save("set/3.png")
    with pytest.raises(ConfigError, match=r"1 of 6 prompts .* \(rows 3\).* --image-options"):
        check(tiny_vlm("qwen3_vl"), data, flags)


def test_train_shows_the_images_and_leaves_a_model_that_can_be_evaluated(tiny_vlm, data, tmp_path):
    flags = [*make_project(tmp_path)[1:], "--data", data, "--eval-data", data, "--train-vision"]
    flags += ["--image-options", '{"do_image_splitting": false}', "--max-staleness=0", "--lr=1e-3"]
    done = call([*TRAIN, "--model", tiny_vlm(), *flags], tmp_path)
    assert done.returncode == 0, done.stderr
    audit(out := tmp_path / "run")
    assert [line["logprob_gap_mean"] < 0.02 for line in read(out, "metrics")] == [True] * 3
    assert {each.size for each in thumbnails(out)} == {(64, 32), (64, 64)}
    assert "[image]How many?" in show(out)[0]
    assert not ImageProcessor(str(out / "model"), {}, {}).processor.image_processor.do_image_splitting

    flags = ["--model=run", "--eval-data", data, "--reward=reward.py:score", "--max-new-tokens=8"]
    done = call([*TRAIN[:-1], "eval", *flags], tmp_path)
    assert done.returncode == 0, done.stderr
    [scored] = json.loads(done.stdout.splitlines()[-1])
    assert scored["reward_mean"] == pytest.approx(read(out, "evals")[-1]["reward_mean"])


@pytest.mark.parametrize("settings", [{"lora": Lora(4)}, {"train_vision": True}], ids=["lora", "tower"])
async def test_a_run_resumes_and_its_logs_hold_no_image(tiny_vlm, tmp_path, settings):
    async def noting(row, policy):
        policy.info["image"] = row["image"]
        return await varied((await policy.chat(Prompt()(row))).text, row)

    def graph():
        rows = [{"prompt": "?", "image": data_url(picture(number))} for number in range(8)]
        learner = {"lr": 1e-2, "dtype": "float32", "checkpoint_every": 1} | settings
        whole = SHOWN | {"image_options": {"do_image_splitting": False}}
        buffer = {"max_staleness": 0, "transcripts": "all", "evaluations": [Evaluation(rows[:1])]}
        return pipeline(rows, env=noting, model=tiny_vlm(), generator=whole, learner=learner, **buffer)

    await Run(graph(), tmp_path, steps=2, epochs=1)
    run = await Run(graph(), tmp_path, steps=4, epochs=1)
    assert run.outcomes == {"trained": 8}
    assert all(line["logprob_gap_mean"] < 1e-4 < line["grad_norm"] for line in run.metrics)
    assert not ImageProcessor(str(tmp_path / "model"), {}, {}).processor.image_processor.do_image_splitting
    assert len(list(tmp_path.glob("transcripts/images/*.jpg"))) == 8
    assert not any(
        "iVBOR" in path.read_text() for path in tmp_path.rglob("*.json*") if "model" not in path.parts
    )


def test_a_run_resumes_branches_and_repeats_from_its_config_file(tiny_vlm, data, tmp_path, monkeypatch):
    Path("score.py").write_text("async def score(completion, row): return sum(completion.encode()) % 7")
    first = "--reward=score.py:score --groups-per-step=1 --group-size=3 --max-new-tokens=4 --max-staleness=0"
    first += ' --image-options={"do_image_splitting":false} --train-vision --checkpoint-every=1 --lr=1e-2'

    def train(flags):
        cli.main(["train", "--config", str(tmp_path / "run/config.toml"), *flags.split()])

    with without_ray():
        cli.main(["train", "--model", tiny_vlm(), "--data", data, *first.split(), "--steps=1", "--out=run"])
        monkeypatch.chdir("set")
        train("--steps=2 --out=../run")
        train("--branch-from=../run/checkpoints/step-000001 --out=../branch")
        train("--out=../again")
    run, *others = (tmp_path / name for name in ("run", "branch", "again"))
    for other in others:
        weights = (load_file(each / "model/model.safetensors") for each in (run, other))
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        assert len(list(other.glob("transcripts/images/*.jpg"))) == 2


@pytest.mark.parametrize("trained", [True, False])
def test_a_resume_or_a_branch_cannot_change_whether_the_tower_is_trained(tmp_path, trained):
    """A checkpoint holds only the trained weights, so a trained tower would be lost."""

    def run(train_vision, **job):
        return pipeline(8, generator=SHOWN, learner={"train_vision": train_vision}).run(quiet=True, **job)

    with without_ray():
        out = run(trained, out=tmp_path / "run", steps=1).out
        for start in ({"out": out}, {"out": tmp_path / "b", "branch_from": out / "checkpoints/step-000001"}):
            with pytest.raises(ConfigError, match="with --train-vision"):
                run(not trained, steps=2, **start)


def test_a_run_from_before_images_resumes_and_is_told_if_it_now_shows_them(tmp_path):
    def resume(steps, **generator):
        record = json.loads((path := tmp_path / "run.json").read_text())
        for name in IMAGE_SETTINGS:
            del record["settings"]["nodes"]["generator"][name]
        path.write_text(json.dumps(record))
        pipeline(8, generator=generator).run(out=tmp_path, steps=steps, quiet=True)
        return "".join(runs[-1].warnings)

    with without_ray() as runs:
        pipeline(8).run(out=tmp_path, steps=1, quiet=True)
        assert "images" not in resume(2)
        assert "images" not in resume(3, images=False)
        assert "generator.images was None, and is now True" in resume(4, images=True)


async def test_the_supervised_loss_is_that_of_plain_transformers(tiny_vlm, data, tmp_path):
    model, rows, seen = tiny_vlm("qwen3_vl"), load_rows(data), []
    graph = Pipeline()
    buffer = graph.add(Buffer([Source(rows, env=Conversations(images=True))], 6))
    graph.connect(buffer, graph.add(Learner(model, dtype="float32")))
    [line] = (await Run(graph, tmp_path / "run")).metrics

    own, processor = parity.load_own(model), ImageProcessor(model, {}, {})
    for row in rows:
        image = Image.open(f"set/{row['image']}")
        prompt = processor.processor.apply_chat_template(
            [user(image, row["question"])], add_generation_prompt=True
        )
        inputs = processor.inputs(f"{prompt}{row['answer']}<|im_end|>", [image])
        with torch.no_grad():
            logprobs = own(**inputs).logits[0, :-1].log_softmax(-1)
        seen += logprobs.gather(1, inputs["input_ids"][0, 1:, None])[-2:, 0].tolist()
    assert line["loss"] == pytest.approx(-np.mean(seen), abs=1e-4)


async def test_a_frozen_model_sees_and_scores_images(tiny_vlm, data, tmp_path):
    teacher = Model(tiny_vlm(), images=True, dtype="float32", sampling=Sampling(max_new_tokens=2))
    gaps, verdicts = [], []

    async def teach(group):
        sequence = group.trajectories[0].sequences[0]
        scored = await teacher.score(sequence.tokens, sequence.images)
        gaps.append(np.abs(scored - sequence.logprobs)[sequence.mask].max())
        with pytest.raises(ValueError, match="pass the sequence's `images` too"):
            await teacher.score(sequence.tokens)
        verdicts.append((await teacher.chat([user(picture(group.lease.index), "?")], seed=0)).logprobs)
        return group

    settings = {"model": tiny_vlm(), "generator": SHOWN, "learner": {"dtype": "float32"}, "retries": 0}
    graph = pipeline(load_rows(data)[:2], Map(teach), **settings)
    graph.add(teacher)
    assert (await Run(graph, tmp_path / "run")).outcomes == {"trained": 2}
    assert max(gaps) < 1e-4
    assert list(verdicts[0]) != list(verdicts[1])


def test_the_stored_thumbnails_are_in_the_report(tmp_path):
    """Users have such folders. If this fails, migrate them; never write the sample anew."""
    out = shutil.copytree(STORED.with_name("images-1"), tmp_path / "run")
    assert {each.size for each in thumbnails(out)} == {(64, 32), (64, 64)}
    assert "[image]How many?" in show(out)[0]


@pytest.mark.slow
def test_the_example_runs(tiny_vlm, tmp_path):
    flags = ["--model", tiny_vlm(), "--steps=2", "--groups-per-step=2", "--image-options={}", "--out=run"]
    done = call([sys.executable, EXAMPLES / "count_shapes.py", *flags], tmp_path)
    assert done.returncode == 0, done.stderr
    audit(tmp_path / "run")
    assert [line["rows"] for line in read(tmp_path / "run", "evals")] == [32, 32]
