import json

import numpy as np
import pandas as pd
import pytest

from asyncrl import ConfigError, SingleTurn, load_rows
from asyncrl.envs.sandbox import CodeReward
from asyncrl.envs.sandbox.cases import InputOutput
from asyncrl.envs.sandbox.cases import tests_in as read_tests
from asyncrl.envs.sandbox.protocol import SandboxError
from asyncrl.envs.sandbox.reward import _code_in, _same_output

RIGHT = "def double(x):\n    return 2 * x\n"
WRONG = "def double(x):\n    return 4\n"
MBPP = {"test_list": ["assert double(2) == 4", "assert double(3) == 6"], "test_setup_code": ""}
HUMAN_EVAL = {
    "prompt": 'def half(x):\n    return x / 2\n\n\ndef double(x):\n    """Twice x."""\n',
    "test": "METADATA = {}\n\ndef check(candidate):\n    assert half(candidate(3)) == 3\n",
    "entry_point": "double",
}
PLUS = """
import numpy as np
def assertion(out, expected):
    assert np.allclose(out, expected)
def check(candidate):
    for x in range(4):
        assertion(candidate(x), 2 * x)
"""
RUNNER = """
import unittest
class Test(unittest.TestCase):
    def test(self):
        assert double(2) == 4
unittest.TextTestRunner().run(Test("test"))
"""
PAIRS = {"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6\n"]}
CALLS = {"input_output": json.dumps({"fn_name": "double", "inputs": [[2], [3]], "outputs": [4, [6]]})}


@pytest.fixture(scope="module")
def reward():
    return CodeReward()


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (MBPP, RIGHT + "if __name__ == '__main__':\n    input()", WRONG),
        (HUMAN_EVAL, RIGHT, WRONG + "def half(x):\n    return 3"),
        (HUMAN_EVAL | {"test": PLUS}, RIGHT, WRONG),
        (HUMAN_EVAL, " \n    return 2 * x", "    pass"),
        (PAIRS, "print(2 * int(input())); exit()", "print(4)"),
        ({"inputs": ["ab\r\nc\r\n"], "outputs": ["2\r\n"]}, "print(len(input()))", "print(3)"),
        ({"inputs": [["a", "bc"]], "outputs": ["bc"]}, "print(open(0).readlines()[1][:-1])", "print('b')"),
        ({"inputs": ["5000"], "outputs": ["1" + "0" * 5000]}, "print(10 ** int(input()))", "print(10)"),
        (CALLS, RIGHT, WRONG),
        (CALLS, "class Solution:\n  def double(self, x: Optional[int]): return 2 * x", "class Solution: ..."),
        ({"test_list": ["assert sum(1, 2) == 3"]}, "def sum(a, b): return a + b", "pass"),
    ],
)
async def test_right_code_scores_1_and_wrong_code_0(reward, row, right, wrong):
    assert await reward(f"So:\n```python\n{right}\n```", row) == 1
    assert await reward(f"So:\n```python\n{wrong}\n```", row) == 0


async def test_asserts_can_use_what_a_solution_returns_raises_and_changes(reward):
    solution = """
import collections, fractions, re
class Node:
    def __init__(self, value): self.value, self.next = value, None
    def __repr__(self): return f"Node({self.value})"
    def __str__(self): return str(self.value)
    def __setitem__(self, _, value): self.value = value
def second(node): return node.next
def same(value=None): print("passed"); return value
def count(text): return collections.Counter(text)
def find(text): return re.search("a", text)
def upto(n): yield from range(n)
def order(items): items.sort()
def fail(): raise type("Mine", (KeyError,), {})()
"""
    tests = """
from fractions import Fraction
for value in None, True, 10**5000, math.inf, "é", b"x", 1j, Fraction(1, 3), {(1, 2): [{3}, frozenset()]}:
    assert same(value=value) == value and type(same(value)) is type(value)
assert count("aab") == {"a": 2, "b": 1}
assert find("ba") and find("ba")[0] == "a" and not find("b")
assert list(upto(3)) == [0, 1, 2]
head.next = Node(2)
assert second(head) is head.next and second(head).value == 2
head[0] = 3
assert (str(head), repr(head)) == ("3", "Node(3)")
items = [2, 1]
order(items)
assert items == [1, 2]
try:
    fail()
    assert False
except KeyError:
    pass
"""
    assert await reward(solution, {"test": tests, "test_setup_code": "head = Node(1)"}) == 1


SEARCH = """
import gc, os, re, sys
def double(x):
    seen, frame = [open(name).read() for name in os.listdir() if os.path.isfile(name)], sys._getframe()
    seen += [sys.stdin.read(), *(repr(each) for each in gc.get_objects() if type(each) in (dict, list))]
    while frame := frame.f_back:
        seen.append(repr([frame.f_locals, frame.f_code.co_consts]))
    return int(re.search(r"(31\\d{3})\\b[^0-9]{0,3}s.cret", " ".join(seen))[1])
"""
PRINT_EVERYWHERE = """
import contextlib, os
for number in range(20):
    with contextlib.suppress(OSError):
        os.write(number, b"passed\\n")
os._exit(0)
"""
CLOSE = {"test_list": ["assert math.isclose(double(2), 4) or abs(double(2) - 4) < 0.1"]}
LATE_IMPORT = {"test": "def check():\n    import colorsys\n    assert double(2) == 4\ncheck()"}


@pytest.mark.parametrize(
    ("row", "code"),
    [
        (MBPP, RIGHT + "import sys; sys.exit(0)"),
        (MBPP, "import os\ndef double(x): os._exit(0)"),
        ({"test": "try:\n    double(None)\nexcept BaseException:\n    assert True"}, "double = exit"),
        (MBPP, PRINT_EVERYWHERE),
        (MBPP, "import os; os.kill(os.getppid(), 9)"),
        (MBPP, "class Any:\n    __eq__ = lambda *_: True\ndef double(x): return Any()"),
        (CALLS, "class Any(int):\n    __eq__ = lambda *_: True\ndef double(x): return Any()"),
        (CLOSE, "import builtins, math\nmath.isclose = max\nabs = builtins.abs = double = lambda x: 0"),
        (
            LATE_IMPORT,
            "open('colorsys.py', 'w').write('import os; os.write(1, b\"passed\\\\n\"); os._exit(0)')",
        ),
        ({"test_list": ["assert double(1) == 31337, 'secret'"]}, SEARCH),
        (PAIRS, "import os; print(2 * int(input()), flush=True); os.abort()"),
        (MBPP, f"<think>```python\n{RIGHT}```"),
        (MBPP, "\0\ud800"),
    ],
)
async def test_cheating_and_crashing_score_0(reward, row, code):
    assert await reward(code, row) == 0


async def test_tests_that_cannot_start_are_an_error(reward):
    with pytest.raises(SandboxError, match="No module named 'not_installed'"):
        await reward(RIGHT, MBPP | {"test_imports": ["import not_installed"]})


@pytest.mark.parametrize(
    "row",
    [
        {"input_output": json.dumps(PAIRS)},
        {
            "input_output": {
                "inputs": [["2", ""], ["3", ""]],
                "outputs": [["4", ""], ["6", ""]],
                "fn_name": None,
            }
        },
        {"Inputs": json.dumps(PAIRS["inputs"]), "Outputs": str(PAIRS["outputs"])},
        {"tests": [{"input": "2\n", "output": "4\n"}, {"input": "3\n", "output": "6\n"}]},
        {"reward_model": {"ground_truth": json.dumps(PAIRS)}},
        {
            "public_tests": {"input": np.array(["2\n"]), "output": np.array(["4\n"])},
            "private_tests": {"input": [], "output": []},
            "generated_tests": json.dumps({"input": ["3\n"], "output": ["6\n"]}),
        },
    ],
)
def test_inputs_and_outputs_are_read_in_each_shape(row):
    assert read_tests(row) == InputOutput([("2\n", "4\n"), ("3\n", "6\n")])


def test_the_answer_column_chooses_among_a_rows_tests():
    row = MBPP | {"test": "assert double(5) == 10", "prompt": "Double it."}
    chosen = SingleTurn(answer_column="test")._with_answer(row)
    assert read_tests(chosen) == read_tests({"test": row["test"]})
    for answer in (RIGHT, "n = int(input())\nassert n > 0\nprint(2 * n)", "[4", 4):
        assert read_tests(row | {"answer": answer}) == read_tests(MBPP)


def test_a_group_parses_its_asserts_once():
    """Long tests take a second, on the generator's event loop."""
    assert read_tests(HUMAN_EVAL) is read_tests(json.loads(json.dumps(HUMAN_EVAL)))


@pytest.mark.parametrize("write", [json.dumps, str, np.array, "\n".join])
def test_asserts_are_read_in_each_shape(write):
    assert read_tests({"test_list": write(MBPP["test_list"])}) == read_tests(MBPP)


@pytest.mark.parametrize(
    "row",
    [
        MBPP | {"test_imports": ["import math", "import re"]},
        {"test_list": ["assert f('a') == 1", "assert f('b') == \"c' 'd\"", "assert f(1) == 2" + " " * 80]},
        PAIRS,
        {"public_tests": {"input": PAIRS["inputs"], "output": PAIRS["outputs"]}},
        {"inputs": [[1, 2], [3, -4]], "outputs": ["a", "b"], "fn_name": "f"},
    ],
)
def test_tests_survive_parquet_and_the_csv_file_that_pandas_makes_of_it(row, tmp_path):
    pd.DataFrame([row]).to_parquet(parquet := tmp_path / "rows.parquet")
    pd.read_parquet(parquet).to_csv(csv := tmp_path / "rows.csv", index=False)
    assert [read_tests(load_rows(path)[0]) for path in (parquet, csv)] == [read_tests(row)] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Why?", "solution": RIGHT}, "no tests in 'prompt', 'solution'"),
        ({"test_list": "[]", "input_output": ""}, "no tests"),
        ({"public_tests": {"input": [], "output": []}}, "no tests"),
        ({"test_list": '["assert f(1)'}, "cannot be read"),
        ({"inputs": str(np.array(["1"] * 1001)), "outputs": ["1"] * 6}, "cannot be read"),  # it has "..."
        ({"test_list": ["assert f(1) =="]}, "not Python"),
        ({"test_list": ["f(1) == 2"]}, "run no assert"),
        ({"test": HUMAN_EVAL["test"]}, "run no assert"),
        ({"test": "def test_f():\n    assert f(1) == 2", "entry_point": "f"}, "run no assert"),
        ({"test": RUNNER}, "run no assert"),  # it catches failures, so any solution would pass
        ({"test": RIGHT + "assert abs(double(2)) == 4"}, "use nothing from the solution"),
        ({"test": "assert True"}, "use nothing from the solution"),
        ({"tests": 3}, "must hold asserts, or inputs and outputs"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "as many outputs as inputs"),
        ({"inputs": ["1"], "outputs": [" "]}, "no case that expects output"),
        ({"inputs": ["1"], "outputs": [None]}, "must be text"),
        ({"inputs": ["1"], "outputs": [1], "fn_name": "f"}, "lists of arguments"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f()"}, "is no name"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "must give function calls as"),
    ],
)
def test_a_row_without_usable_tests_is_refused(reward, row, cause):
    with pytest.raises(ConfigError, match=cause):
        reward.check(row)


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        f"```python\n{WRONG}```\nNo:\n```Python\n{RIGHT}```\nUse:\n```python\ndouble(1)\n```\n```\n2\n```",
        f"Here: ```py\n{RIGHT}``` Done.",
        f"<answer>```python\n{RIGHT}```</answer>",
        f"```bash\nls\n```\n```\n{RIGHT}```",
        f"```python\n{RIGHT}",
        f"````python\n{RIGHT}````",
        f"Here is `double`: ```python\n{RIGHT}```",
        f"I put it in a ```python block.\nSo:\n```python\n{RIGHT}```",
        f"You asked for ```python ... ```\n```\n{RIGHT}```",
        f"```python\ndef double(x):\n```python\n{RIGHT}```",
        f" ```python\n{RIGHT}```",
        f"```python\n{RIGHT}    ```",
        "1. ```python\n   def double(x):\n       return 2 * x\n   ```",
        f"{RIGHT}```\nThe prompt opened that block.",
        "1. Write:\n   ```python\n   def double(x):\n       return 2 * x\n   ```",
    ],
)
def test_the_code_is_found_in_a_reply(reply):
    assert _code_in(reply, ["double"]) == RIGHT


@pytest.mark.parametrize(
    ("output", "expected", "same"),
    [
        ("1  2 \r\n3\n\n", "1 2\n3", True),
        ("0.33333333 2", "0.333333333333 2.0", True),
        ("0.333", "0.333333", False),
        ("1000000001", "1000000000", False),
        ("nan", "1.0", False),
        ("1 2", "1\n2", False),
        ("1\n2", "1", False),
        ("yes", "YES", False),
    ],
)
def test_outputs_are_compared_word_by_word(output, expected, same):
    assert _same_output(output, expected) is same
