import subprocess
import sys

import pyarrow
import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from asyncrl import ConfigError, Trajectory, load_rows
from asyncrl.envs import gsm8k
from asyncrl.envs.arithmetic import word_problems
from tests.helpers.gsm8k_files import gsm8k_folder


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


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        # Headings
        ("#### 1. Count the pears\nThere are nine.\n#### 2. Double them\nSo \\boxed{18}.", 18, [1, 2]),
        ("#### **1) Count**\nThere are 9.\n#### 18", 18, [1, 9]),
        ("#### 1.1 Count\nThere are 9.", 9, [1, 1.1]),
        ("#### 3 Ways to count\nSo \\boxed{18}", 18, [3]),
        ("#### 1. Count the pears", None, [1]),
        ("#### 1. Count\nNine.\n#### 2. Double them", None, [1, 2]),
        ("#### 1st step\nSo \\boxed{18}", 18, [1]),
        ("#### (1) Count\nThere are 9.", 9, [1]),
        ("#### 1 - Count\nThere are 9.", 9, [1]),
        ("##### 2\nSo \\boxed{18}", 18, [2]),
        ("There are 9.\n### Step 2: double", 9, [2]),
        ("It is 9 twice.\n#### 18. That is all.", 18, [9]),
        ("#### 18 eggs\nQuestion: and now?\n#### 9", 18, [9]),
        # Parts of a larger value
        (r"\boxed{2\sqrt{3}}", None, [2, 3]),
        (r"\boxed{2\pi}", None, [2]),
        (r"\boxed{3\frac{1}{2}}", 3.5, [3, 1, 2, 0.5]),
        (r"\boxed{9 \times 2 = 18}", 18, [9, 2]),
        (r"\boxed{9 \text{ eggs} \times 2 = 18}", 18, [9, 2]),
        (r"\boxed{20 - 2 = 18}", 18, [20, 2]),
        (r"\boxed{x - 2}", None, [2, -2]),
        (r"\boxed{\frac{x}{2}}", None, [2]),
        (r"\boxed{\frac{2}{x}}", None, [2]),
        (r"\boxed{x > 2}", None, [2]),
        (r"\boxed{5!}", None, [5]),
        (r"\boxed{0.\overline{3}}", None, [0, 3]),
        (r"\boxed{3 \text{ hours } 30 \text{ minutes}}", None, [3, 30]),
        (r"With 2 of them, \boxed{\pi}", None, [2]),
        (r"So \boxed{12", None, [12]),
        (r"\boxed{18 - x}", None, [18]),
        ("#### 3 and a half", None, [3]),
        ("That leaves 20 - 2", None, [20, 2]),
        # Hedging
        (r"\boxed{12 \text{ red pears}, 15 \text{ green}}", None, [12, 15]),
        (r"\boxed{12 or 15}", None, [12, 15]),
        (r"\boxed{12 \text{ pears, or perhaps } 15}", None, [12, 15]),
        (r"\boxed{x = 12, x = 15}", None, [12, 15]),
        (r"\boxed{12, 15}", None, [12, 15]),
        (r"$\boxed{12}$ or $\boxed{15}$", None, [12, 15]),
        ("#### 12-15", None, [12, 15]),
        ("#### 12 to 15", None, [12, 15]),
        ("It is 12 or 15.", None, [12, 15]),
        ("It is 12, not 15.", None, [15]),
        # Plain values
        (r"\boxed{- 18}", -18, [18]),
        (r"\boxed{18 = 9 \times 2}", 18, [9, 2]),
        (r"So $\sqrt{9}=3$", 3, [9]),
        ("She is back at 3:00 pm.", 3, [0]),
        ("It is _18_", 18, []),
        (r"\boxed{\frac{36}{2}}", 18, [36, 2]),
        (r"\boxed{9\times2=18}", 18, [9]),
        (r"\boxed{-3\frac12}", -3.5, [3.5, -2.5]),
        (r"\boxed{1.2 \times 10^{3}}", 1200, [1.2, 10, 3]),
        (r"\boxed{1\,200}", 1200, [1, 200]),
        (r"\boxed{18} and so \boxed{18.0}", 18, []),
        (r"Put it in \boxed{}. So \boxed{18}", 18, []),
        ("#### $1.5 million", 1_500_000, [1]),
        ("#### 18 (9 * 2)", 18, [9, 2]),
        ("#### 18 pears in 3 days", 18, [3]),
        ("#### 1/0", None, [1, 0]),
        ("So 9 * 2 = <<9*2=18>>18 pears", 18, [2]),
        ("She has 18!", 18, []),
        ("Pears:\n* 18", 18, []),
    ],
    ids=lambda value: str(value)[:32],
)
def test_only_the_whole_answer_pays(completion, right, wrong):
    assert right is None or gsm8k.score(completion, right) == 1
    assert [gold for gold in wrong if gsm8k.score(completion, gold)] == []


PLACES = st.sampled_from(
    [
        "#### @",
        r"So $\boxed{@}$ in 2 days.",
        "After 4 days, she has @.",
        "<answer>@</answer> 2",
        "It is **@**",
    ]
)
UNITS = [
    "@",
    "$@",
    r"\$@",
    "@ pears",
    r"@\text{ cm}^2",
    "@ m²",
    r"@\%",
    "@°",
    "@kg",
    "@/hour",
    "@ a day",
    "x = @",
]
COMPOUNDS = (
    r"A\sqrt{B}|A^B|A^{B}|A + B|A*B|A \times B|A x B|A:B|A\pi|\sqrt{A}|Ax|A or B|A \pm B|\frac{A}{\pi}"
)


@given(st.integers(0, 10**7), st.integers(1, 1000), PLACES, st.sampled_from(UNITS), st.data())
def test_the_form_of_a_number_does_not_matter_and_its_value_does(number, change, place, unit, data):
    commas = f"{number:,}"
    forms = [number, commas, commas.replace(",", "{,}"), f"{number}.00", rf"\frac{{{3 * number}}}{{3}}"]
    completion = place.replace("@", unit).replace("@", str(data.draw(st.sampled_from(forms))))
    assert gsm8k.score(completion, number) == 1
    assert gsm8k.score(completion, number + change) == gsm8k.score(completion, -number - 1) == 0


@pytest.mark.parametrize("compound", COMPOUNDS.split("|"))
@settings(max_examples=20)
@given(st.integers(2, 999), st.integers(2, 999), PLACES)
def test_no_part_of_an_expression_pays(compound, a, b, place):
    completion = place.replace("@", compound.replace("A", str(a)).replace("B", str(b)))
    assert gsm8k.score(completion, a) == gsm8k.score(completion, b) == 0


@pytest.mark.timeout(60)  # quadratic time would take hours
@pytest.mark.parametrize(
    "piece", ["9", "1,", "1 ", " ", "#### ", "#### 1. a\n", r"\boxed{", r"\text{1", "<answer>"]
)
def test_long_repetitions_are_scored(piece):
    assert gsm8k.score(piece * 50_000, 7) == gsm8k.score(rf"\boxed{{{piece * 50_000}}}", 7) == 0


def test_it_imports_no_sympy():
    code = (
        "import sys; from asyncrl.envs import gsm8k; gsm8k.score('1/2', 1); assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_format_is_reported_apart_from_accuracy():
    assert gsm8k.score("72 clips", 72, strict=True) == 0
    for text, reward, formatted in [("72 clips", 1, False), ("#### 71", 0, True)]:
        trajectory = Trajectory((), text)
        assert gsm8k.reward(text, {"answer": "72"}, trajectory) == reward
        assert trajectory.info == {"formatted": formatted}


def test_every_real_solution_scores_one():
    folder = gsm8k_folder()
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
