import os
from pathlib import Path

import pyarrow
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from asyncrl import ConfigError, Trajectory, load_rows
from asyncrl.envs import gsm8k
from asyncrl.envs.arithmetic import word_problems


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("#### 42 " + "And 7 more words. " * 30, "42", 1),
        ("#### $70,000.", "70000", 1),
        ("#### 1000", "1,000", 1),
        ("#### 18.00", 18, 1),
        ("#### 2.5", 2.5, 1),
        ("#### 1200", "1.2E+03", 1),
        ("#### -3", "-3", 1),
        ("#### 3", "-3", 0),
        ("It fell to -$3", -3, 1),
        ("So it is 10-3", 3, 1),
        ("#### 420", "42", 0),
        ("#### ,", "42", 0),
        ("", "42", 0),
        (r"\boxed{72} after 3 days", "72", 1),
        (r"\boxed{\$1{,}200} in 2 weeks", "1200", 1),
        (r"\boxed{\text{-8 degrees}} at 6", "-8", 1),
        ("72 clips, altogether.", "She sold 48/2 = <<48/2=24>>24 in May.\n#### 72", 1),
        (r"\boxed{\frac{1}{2}}", 1, 0),
        (r"\boxed{2^{10}}", 2, 0),
        ("They are 1,2,3", "3", 1),
        ("#### Step 1\nThe total is 9.", "9", 1),
        ("#### 5\nQuestion: and now?\n#### 9", "5", 1),
        ("#### 5\nQuestion: and now?\n#### 9", "9", 0),
        ("It is 4, or 5, or 6", "5", 0),
        ("9" * 5000, "9", 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_scores(completion, answer, expected):
    assert gsm8k.score(completion, answer) == expected


def test_the_format_is_reported_apart_from_accuracy():
    assert gsm8k.score("72 clips", 72, strict=True) == 0
    for text, reward, formatted in [("72 clips", 1, False), ("#### 71", 0, True)]:
        trajectory = Trajectory((), text)
        assert gsm8k.reward(text, {"answer": "72"}, trajectory) == reward
        assert trajectory.info == {"formatted": formatted}


def test_every_real_solution_scores_one():
    folder = Path(os.environ.get("GSM8K_DIR", "data/gsm8k"))
    if not folder.is_dir():
        pytest.skip("set GSM8K_DIR to a folder with GSM8K's train.jsonl and test.jsonl")
    rows = load_rows(folder / "train.jsonl") + load_rows(folder / "test.jsonl")
    assert sum(gsm8k.score(row["answer"], row["answer"]) for row in rows) == len(rows) == 7473 + 1319


def test_the_rows_come_from_the_hub_cache_or_the_error_names_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"pass --data FILE\.jsonl"):
        gsm8k.load()

    repository, rows = tmp_path / "datasets--openai--gsm8k", [{"question": "1 + 1?", "answer": "#### 2"}]
    for folder in ("refs", f"snapshots/{'0' * 40}/main"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    parquet.write_table(pyarrow.Table.from_pylist(rows), repository / folder / "train-00000-of-00001.parquet")
    assert gsm8k.load() == rows


def test_word_problems_have_the_right_answers():
    for row in word_problems(200):
        start, change = (int(word) for word in row["question"].replace(".", " ").split() if word.isdigit())
        assert row["answer"] == (start - change if "gives away" in row["question"] else start + change)
