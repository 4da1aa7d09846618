"""A JSON document is read in pieces. Wherever they are cut, it gives what `json` gives for the whole."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import ConfigError, load_rows
from asyncrl.data import json_document, text

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
ROWS = st.lists(st.dictionaries(st.text(max_size=5), VALUES, max_size=3), min_size=1, max_size=4)


@st.composite
def documents(draw):
    rows = draw(ROWS)
    wrapped = {"before": draw(VALUES), "train": draw(ROWS), "data": rows, "after": draw(VALUES)}
    style = {"indent": draw(st.sampled_from([None, 1])), "ensure_ascii": draw(st.booleans())}
    return json.dumps(draw(st.sampled_from([rows, wrapped])), **style), rows


def load(folder, content, size):
    (folder / "a.json").write_bytes(content.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_PIECE", size)
        patch.setattr(json_document, "_READ", size)
        return list(load_rows(folder / "a.json"))


@given(documents(), st.integers(1, 50))
def test_the_rows_are_those_of_the_whole_document(tmp_path, document, size):
    content, rows = document
    assert repr(load(tmp_path, content, size)) == repr(rows)


@settings(max_examples=200)
@given(documents(), st.integers(1, 50), st.data())
def test_a_fault_is_found_at_its_line_and_column(tmp_path, document, size, data):
    content, _ = document
    place = data.draw(st.integers(1, len(content)))
    content = content[:place] + data.draw(st.sampled_from(["\n", *(c + content[place:] for c in 'x":')]))
    try:
        json.loads(content.rstrip())
    except json.JSONDecodeError as error:
        with pytest.raises(ConfigError) as raised:
            load(tmp_path, content, size)
        expected = f"line {error.lineno} is not JSON ({error.msg}, at column {error.colno})"
        assert expected in str(raised.value) or "each row must be an object" in str(raised.value)


ROW = {"prompt": [{"role": "user"}], "data": {"a": [1]}, "n": 1.5e300, "tags": []}


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("content", "count"),
    [(json.dumps(ROW), 1), (json.dumps(ROW, indent=2), 1), (f"\n{json.dumps(ROW)}\r\n\r\n" * 3, 3)],
    ids=["one line", "indented", "jsonl"],
)
def test_an_object_that_wraps_no_rows_is_a_row(tmp_path, content, count, size):
    assert repr(load(tmp_path, content, size)) == repr([ROW] * count)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[]", "has no rows"),
        (" \n", "has no rows"),
        ('"rows"', "holds a str, not an array of rows"),
        ('[{"a": 1}]\n[{"a": 1}]', r"line 2 is not JSON \(Extra data, at column 1\)"),
        ('[{"a": 1},\n\n{"a": "long enough to be cut \0"}]', "line 3 has a NUL character"),
        ('[{"a": 1},\n' + "[" * 100_000, "line 2 cannot be read"),
    ],
    ids=lambda value: value[:12],
)
def test_other_faults_are_named(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, content, 5)
