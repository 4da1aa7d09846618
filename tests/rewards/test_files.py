"""Rewards that are named by a file or a module."""

import pickle
import shutil
import subprocess
import sys

import pytest

from asyncrl import ConfigError, Reward, SingleTurn
from asyncrl.testing import run_scripted
from tests.helpers.runs import pipeline

SCORE = "\ndef score(completion, row):\n    return SEVEN\n"
PROJECT = {
    "grading/__init__.py": "",
    "grading/values.py": "SEVEN = 7",
    "grading/tasks/__init__.py": "from ..values import SEVEN" + SCORE,
    "grading/tasks/relative.py": "from ..values import SEVEN" + SCORE,
    "grading/tasks/absolute.py": "from grading.values import SEVEN" + SCORE,
    "grading/tasks/late.py": "def score(completion, row):\n    from . import SEVEN\n    return SEVEN",
    "no_init/values.py": "SEVEN = 7",
    "no_init/relative.py": "from .values import SEVEN" + SCORE,
    "heavy/__init__.py": "import not_installed",
    "heavy/light.py": "SEVEN = 7" + SCORE,
    "alone.py": "SEVEN = 7" + SCORE,
    "v1.0/sibling.py": "SEVEN = 7",
    "v1.0/either.py": "try: from .sibling import SEVEN\nexcept ImportError: pass\nimport sibling" + SCORE,
    "json/__init__.py": "SEVEN = 7\nfrom .relative import score",
    "json/relative.py": "from . import SEVEN" + SCORE,
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    yield tmp_path / "project"
    for name in [
        name for name in sys.modules if name.partition(".")[0] in ("grading", "no_init", "alone", "sibling")
    ]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "place",
    [
        *("grading.tasks.relative", "grading.tasks", "no_init.relative", "alone"),
        *(f"grading/tasks/{name}.py" for name in ("relative", "absolute", "late", "__init__")),
        *("no_init/relative.py", "heavy/light.py", "v1.0/either.py", "json/relative.py"),
    ],
)
def test_a_reward_in_a_package_scores_here_and_on_a_node_that_lacks_it(project, tmp_path, place):
    reward = Reward(f"{place}:score", trial=False)
    assert run_scripted(pipeline(1, env=SingleTurn(reward))).metrics[0]["reward_mean"] == 7

    sent = pickle.dumps(reward._function)
    shutil.rmtree(project)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)('', {}))"
    assert subprocess.check_output([sys.executable, "-c", code], input=sent, cwd=tmp_path) == b"7\n"


def test_an_installed_module_may_be_named():
    env = SingleTurn("asyncrl.envs.gsm8k:reward")
    assert (
        run_scripted(pipeline([{"prompt": "?", "answer": 7}], env=env), ["7"]).metrics[0]["reward_mean"] == 1
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("grading.nothing:score", "No module named 'grading.nothing'"),
        ("grading.values:score", "values.py has no function named score"),
        ("heavy.light:score", "No module named 'not_installed'"),
        ("sys:score", "sys has no function named score"),
    ],
)
def test_a_reward_that_cannot_be_loaded_says_why(source, cause):
    with pytest.raises(ConfigError, match=cause):
        Reward(source)
