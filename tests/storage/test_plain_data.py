import json

import msgspec
import numpy as np
import pytest

from asyncrl.storage.plain_data import plain


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def test_plain_data_is_unchanged_and_the_rest_becomes_it():
    usual = {"a": [1, 2.5, True, None, {"b": "é"}], "": []}
    assert repr(plain(usual, 1000)) == repr(usual)
    odd = {1: np.float32(0.5), None: np.eye(2, dtype=bool), "x": (float("nan"), b"\xff", {3}, np.array(4))}
    made = {"1": 0.5, "None": [[True, False], [False, True]], "x": ["nan", "b'\\xff'", "{3}", "array(4)"]}
    assert msgspec.json.decode(msgspec.json.encode(plain(odd, 1000))) == made
    assert "Unprintable" in plain(Unprintable(), 1000)


def cycle():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    "make",
    [
        cycle,
        lambda: "x" * 10**6,
        lambda: 10**9999,
        lambda: np.zeros((1000, 1000)),
        lambda: ["y" * 300] * 10**5,
        lambda: dict.fromkeys(range(10**5), ""),
    ],
)
def test_what_is_large_is_cut_and_says_so(make):
    text = json.dumps(plain({"large": make()}, 5000))
    assert len(text) < 6000
    assert "..." in text


def test_a_long_text_leaves_room_for_what_follows():
    kept = plain({"log": "begin" + "x" * 10**6 + "end", "answer": 7}, 5000)
    assert (kept["log"][:5], kept["log"][-3:], kept["answer"]) == ("begin", "end", 7)
