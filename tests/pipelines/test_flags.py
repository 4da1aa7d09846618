"""From a setting's declaration to its flag, its key in a file, and the node."""

import copy
import json
import pickle
import sys
import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from asyncrl import ConfigError, Limits, Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.config.automatic import given as given_count
from asyncrl.config.job import Job
from asyncrl.pipelines import Flags, parse_flags
from asyncrl.pipelines.flag_parser import Parser, flags_of
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.schema import POSITIVE, Setting, declared

EVERYTHING = """--steps 3 --epochs 2 --seed 4 --max-restarts 1 --stall-timeout 9 --node-timeout 0
--generators 2 --max-generators 3 --engine transformers --episode-timeout 5 --max-turns 2
--max-episode-tokens 50
--max-episode-seconds 3 --limit-reward -1 --engine-options {"max_num_seqs":8,"a":null}
--template-options {"enable_thinking":false} --groups-per-step 3 --group-size 2 --max-new-tokens 9
--temperature 0.5 --stop . --stop ! --max-staleness 2 --on-stale drop --run-ahead 2 --retries 0 --patience 7
--no-shuffle --filter-flat --max-error-rate 0.1 --max-prompt-tokens 99 --on-too-long error --learners 2
--lora-rank 4 --lr 0.1 --lr-schedule cosine --updates-per-batch 2 --warmup-steps 0 --max-grad-norm none
--betas 0.8 0.95 --weight-decay 0.1 --loss cispo --advantage dr_grpo --mask-truncated --truncation-penalty 1
--token-budget 64 --dtype float32 --no-compile --no-activation-checkpointing --offload-optimizer
--take-turns never --export-every 2 --checkpoint-every 0 --keep-checkpoints 1 --transport object_store
--model-options {"revision":"v1"} --no-router-replay --no-fast-path --restart-window 7 --freeze-timeout 8
--stop-timeout 6 --time-limit 99 --on-collapse stop --shards 1 --transcripts all --keep-best --keep-exports 3
--export-dtype bfloat16 --early-stopping 2 --best-metric accuracy --best-mode min
--curriculum signal --images --image-options {"size":{"longest_edge":512}} --fetch-images""".split()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(tmp_path)


def from_file(content, *flags):
    Path("my.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_flags(["--config", "my.toml", *flags])


@pytest.mark.parametrize("kind", [Generator, Buffer, Learner, Broadcaster, Job, Limits])
def test_every_setting_that_is_plain_data_is_changed_by_a_flag(kind):
    changed, usual = parse_flags(EVERYTHING).settings(kind), Flags().settings(kind)
    if kind is Learner:  # EVERYTHING has LoRA, which rules this out
        changed["train_vision"] = parse_flags(["--train-vision"]).settings(kind)["train_vision"]
    assert set(changed) == set(kind.__struct_fields__) - {"model", "env", "rows", "evaluations", "trainer"}
    assert [name for name in changed if changed[name] == usual[name]] == []


def test_the_values_reach_the_nodes():
    flags = parse_flags(EVERYTHING)
    learner = Learner("m", **flags.settings(Learner))
    assert learner.betas == (0.8, 0.95)
    assert learner.max_grad_norm is None
    assert learner.compile is False
    assert learner.activation_checkpointing is False
    assert learner.options == {"revision": "v1"}
    assert flags.settings(Generator)["limits"] == Limits(turns=2, tokens=50, seconds=3, reward=-1)
    assert flags.settings(Buffer)["sampling"] == Sampling(max_new_tokens=9, temperature=0.5, stop=(".", "!"))


def test_one_declaration_gives_a_check_a_flag_and_a_key():
    class Tuned(Learner, frozen=True):
        adam_eps: Annotated[float, Setting("training", "AdamW's", POSITIVE)] = 1e-8

    def parse(*argv):
        return Parser("train", "", "").parse(argv, declared(flags_of(Tuned)))

    Path("my.toml").write_text("adam_eps = 1e-5")
    assert parse("--adam-eps", "1e-6") == {"adam_eps": 1e-6}
    assert parse("--config", "my.toml") == {"adam_eps": 1e-5}
    with pytest.raises(ConfigError, match="adam_eps must be a positive number"):
        Tuned("m", adam_eps=0)


def test_more_for_leaves_a_script_the_settings_that_it_passes_itself():
    assert set(Flags().more_for(Generator)) == {"options"}
    assert set(Flags().more_for(Buffer)) == {"filter_flat", "max_prompt_tokens"}
    assert Learner("m", weight_decay=0.5, options={}, **Flags().more_for(Learner)).weight_decay == 0.5
    more = parse_flags(EVERYTHING).more_for(Learner)
    assert Learner("m", ranks=1, lr=1.0, checkpoint_every=5, **more).weight_decay == 0.1


def test_more_for_warns_of_a_flag_that_it_cannot_pass_on():
    with pytest.warns(UserWarning, match="max_restarts"):
        parse_flags(["--max-restarts", "1"]).more_for(Buffer)


def test_flags_and_nodes_are_still_plain_structs():
    class MyLearner(Learner, frozen=True):
        extra: "NotImported | None" = None  # noqa: F821

    class MyFlags(Flags, frozen=True, kw_only=True):
        mine: str | None = None

    assert MyLearner("m", weight_decay=0.1).weight_decay == 0.1
    assert len({msgspec.convert({"lr": 1e-5}, Flags), Flags(lr=1e-5)}) == 1
    assert Flags(reduction=100).more_for(Learner)["loss"].reduction == 100
    assert from_file(MyFlags(mine="a", lr_schedule=abs, eval_every=0)._config()) == Flags()


def test_a_count_that_was_not_given_reads_as_1_and_stays_automatic():
    flags = parse_flags([])
    learner = Learner("m", ranks=flags.learners)
    assert (flags.learners, flags.tensor_parallel, learner.ranks * 2, f"{learner.ranks}") == (1, 1, 2, "1")
    assert json.dumps(learner.ranks) == "1"
    assert msgspec.json.decode(msgspec.json.encode(flags))["learners"] == 1
    for ranks in (pickle.loads(pickle.dumps(flags)).learners, copy.deepcopy(learner).ranks):
        assert given_count(ranks) is None
    repeated = from_file(flags._config())
    assert given_count(repeated.learners) is None
    assert repeated.settings(Generator)["options"] == {}


def test_an_explicit_1_stays_explicit_in_the_written_file():
    flags = from_file(parse_flags(["--learners", "1", "--tensor-parallel", "1"])._config())
    assert given_count(flags.settings(Learner)["ranks"]) == 1
    assert flags.settings(Generator)["options"] == {"tensor_parallel_size": 1}
    released = from_file("tensor_parallel = 1\nengine_options = { tensor_parallel_size = 2 }")
    assert released.settings(Generator)["options"] == {"tensor_parallel_size": 2}


def test_a_date_in_a_table_stays_text_and_empty_data_is_refused():
    assert from_file("template_options.day = 2020-01-01").template_options == {"day": "2020-01-01"}
    with pytest.raises(ConfigError, match="--data"):
        from_file("data = []").sources()


def test_a_flag_overrides_the_file_and_the_file_the_preset():
    content = 'preset = "laptop"\nlr = 1\nweight_decay = 0.1\nfilter-flat = true\ndata = ["a", "b"]'
    flags = from_file(content, "--weight-decay", "0", "--no-filter-flat", "--data", "c")
    assert flags == structs.replace(parse_flags(["--preset", "laptop"]), lr=1.0, data=("c",))


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_file_from_any_editor_gives_the_same_flags(start, newline):
    content = 'data = "a.csv"\nsystem_prompt = """é\nnone"""\nwandb = "none"\n'.encode()
    flags = from_file(start + content.replace(b"\n", newline))
    assert flags == Flags(data=("a.csv",), system_prompt="é\nnone", wandb="none")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("weight_decy = 0.1", "unknown key 'weight_decy'; the nearest is weight_decay"),
        ("[learner]\nlr = 0.1", "unknown key 'learner'; the nearest is learners"),
        ('lr = "1e-5"', "lr has a wrong value: Expected `float"),
        ("steps = 1.5", "steps has a wrong value"),
        ("steps = true", "steps has a wrong value"),
        ("filter_flat = 1", "filter_flat has a wrong value"),
        ('seed = "none"', "seed has a wrong value"),
        ("betas = [0.9]", "betas has a wrong value"),
        ('engine_options = "{"', "engine_options has a wrong value"),
        ('loss = "pop"', "loss has a wrong value: it takes ppo, decoupled_ppo"),
        ("weight_decay = -1", "weight_decay must be 0 or a positive number"),
        ("max_turns = 1\nmax-turns = 2", "max_turns is given twice"),
        ("lr: 0.1", "is not TOML"),
        ("lr = 0.1".encode("utf-16"), "is not TOML in UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_key(content, cause):
    with pytest.raises(ConfigError, match=r"^my\.toml") as caught:
        from_file(content)
    assert cause in str(caught.value)


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"cannot read nowhere\.toml"):
        parse_flags(["--config", "nowhere.toml"])


@pytest.mark.parametrize("argv", [[], ["--preset=laptop", "--lora-rank=2", "--epochs=2"], EVERYTHING])
def test_the_written_file_gives_the_same_flags_but_for_the_folder(argv):
    assert from_file(parse_flags([*argv, "--out", "first", "--dry-run"])._config()) == parse_flags(argv)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text())
def test_any_text_is_written_and_read_back(text):
    flags = Flags(system_prompt=text, stop=(text,), template_options={"text": text})
    assert from_file(flags._config()) == flags


def test_secrets_are_not_written():
    options = {"token": "s3cret", "more": [{"Authorization": "s3cret", "a": None}], "eos_token": "</s>"}
    others = {"hf_token": "s3cret", "accessToken": "s3cret", "proxies": {"https": "http://me:s3cret@proxy"}}
    text = Flags(model_options=options, engine_options=others, address="ray://me:s3cret@head")._config()
    assert "s3cret" not in text
    assert "left out of engine_options" in text
    with pytest.raises(ConfigError) as caught:
        from_file("""engine_options = '{"token": "s3cret",}'""")
    assert "s3cret" not in str(caught.value)
    assert from_file(text).model_options == {"more": [{"a": None}], "eos_token": "</s>"}


def test_paths_are_written_in_full_and_names_are_not(tmp_path):
    for name in ("a.csv", "gsm8k", "x/test.csv", "y/test.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    held_out = ("x/test.csv", "y/test.csv")  # named after their paths, which must therefore stay
    flags = Flags(model="x", data=("a.csv@2", "gsm8k"), reward=("r.py:f@0.5", "math"), eval_data=held_out)
    written = tomllib.loads(flags._config())
    assert written["model"] == f"{tmp_path}/x"
    assert written["data"] == [f"{tmp_path}/a.csv@2", "gsm8k"]
    assert written["reward"] == [f"{tmp_path}/r.py:f@0.5", "math"]
    assert written["eval_data"] == list(held_out)
    assert tomllib.loads(Flags(data=("x/test.csv@2", "y/test.csv"))._config())["data"][0] == "x/test.csv@2"
    for name in ("x/train", "y/train"):
        Path(name).mkdir()
    assert tomllib.loads(Flags(data=("x/train@2", "y/train@1"))._config())["data"][0] == "x/train@2"


def test_a_curriculum_is_loaded_from_its_file_whose_path_is_written_in_full(tmp_path):
    Path("my_rows.py").write_text("class Mine:\n    def rank(self, candidate): return 7")
    flags = parse_flags(["--curriculum", "my_rows.py:Mine"])
    assert Buffer([{}], **flags.settings(Buffer)).curriculum().rank(None) == 7
    assert tomllib.loads(flags._config())["curriculum"] == f"{tmp_path}/my_rows.py:Mine"


def test_a_users_own_config_toml_is_never_overwritten(tmp_path):
    for steps in (1, 2):
        RunFolder(tmp_path, f"steps = {steps}").begin({}, None)
    assert parse_flags(["--config", "config.toml"]).steps == 2
    Path("config.toml").write_text("steps = 5  # mine")
    RunFolder(tmp_path, "steps = 3").begin({}, None)
    assert Path("config.toml").read_text() == "steps = 5  # mine"
    assert parse_flags(["--config", "config.resolved.toml"]).steps == 3
