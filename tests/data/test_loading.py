"""Data as people have it."""

import csv
import datetime
import gzip
import io
import json
import pickle
import shutil
import subprocess
import sys

import datasets
import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from asyncrl import ConfigError, Prompt, Sampling, SingleTurn, load_rows
from asyncrl.data import files, text
from asyncrl.envs import gsm8k
from asyncrl.pipelines.row_checks import inspect_rows
from tests.helpers.runs import pipeline

ROWS = [
    {"question": question, "answer": answer}
    for question, answer in [
        ("What is 6 x 7?", "42"),
        ("Bond's number, in full", "007"),
        ("The day; as ISO", "2024-01-01"),
        ('Say "no"', "no"),
        ("Two\nlines", "1e5"),
        ("Café, in €?", "1,50"),
        ("A\ttab", "NA"),
        ("Nothing", ""),
    ]
]


def table(separator=",", **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **dialect).writerows([ROWS[0], *(row.values() for row in ROWS)])
    return out.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "plain.jsonl": JSONL.encode(),
    "windows.jsonl": (JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL.encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "pretty.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1).encode(),
    "plain.csv": table().encode(),
    "excel.csv": table().encode("utf-8-sig"),
    "european.csv": table(";").encode(),
    "hinted.csv": f"sep=;\r\n{table(';')}".encode(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "mac.csv": table(lineterminator="\r")
    .replace("Two\nlines", '"Two\nlines"')
    .replace('""Two', '"Two')
    .replace('lines""', 'lines"')
    .encode(),
    "titled.csv": f'My "best" sums,\n,\nExported today\n\n{table()},\n\n'.encode(),
    "comma in title.csv": f"Sums, week 3\n{table()}".encode(),
    "padded.csv": table(lineterminator=",,\r\n").encode(),
    "plain.tsv": table("\t").encode(),
    "unicode.txt": table("\t").encode("utf-16"),
    "pandas.csv": pandas.DataFrame(ROWS).to_csv().encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert load_rows(tmp_path / name) == ROWS


def test_another_encoding_is_named_or_refused(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(table().encode("cp1252"))
    with pytest.raises(ConfigError, match=r"rows.csv, line 8 is not UTF-8 text after '\"Caf'.*--encoding"):
        load_rows(path)
    assert load_rows(path, encoding="cp1252") == ROWS


def test_parquet_folders_and_hub_names_give_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    data = datasets.Dataset.from_list(ROWS)
    data.save_to_disk("saved")
    datasets.DatasetDict(train=data.select([0]), test=data).save_to_disk("splits")
    # A folder of a hub data set's name and layout takes its place.
    (repository := tmp_path / "someone/sums").mkdir(parents=True)
    data.to_parquet(repository / "hard.parquet")
    card = "---\nconfigs:\n- config_name: hard\n  data_files:\n  - split: dev\n    path: hard.parquet\n---"
    (repository / "README.md").write_text(card)

    assert load_rows("someone/sums/hard.parquet") == load_rows("saved") == ROWS
    assert load_rows("splits", split="test") == load_rows("someone/sums", config="hard", split="dev") == ROWS
    assert load_rows("splits") == ROWS[:1]
    with pytest.raises(ConfigError, match="no split 'dev'; it has train, test"):
        load_rows("splits", split="dev")
    with pytest.raises(ConfigError, match="single data set, and no split 'test'"):
        load_rows("saved", split="test")
    with pytest.raises(ConfigError, match="hub data set, named nobody/nothing"):
        load_rows("nobody/nothing")


@pytest.mark.parametrize("title", ["", "Exported,2024-01-01\n"])
def test_a_header_need_not_have_the_usual_names(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"{title}text,category,kind\nhi,greeting,word\nwhat?,question,query\n")
    assert [row["text"] for row in load_rows(tmp_path / "a.csv")] == ["hi", "what?"]
    with pytest.raises(ConfigError, match=r"holds tables.*a.csv"):
        load_rows(tmp_path)


def test_messages_survive_pandas(tmp_path):
    messages = [{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "3 + 4?"}]
    parquet.write_table(pyarrow.Table.from_pylist([{"prompt": messages}]), tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv", index=False)
    assert Prompt()(load_rows(tmp_path / "a.csv")[0]) == messages


def test_values_keep_their_types(tmp_path):
    values = [42, "42", "007", 2**80, 1.0, None, [1, "a"], {"b": True}, float("inf")]
    rows = [{"answer": value} for value in values]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert (
        repr(list(load_rows(tmp_path / "a.json")))
        == repr(list(load_rows(tmp_path / "a.jsonl")))
        == repr(rows)
    )
    dated = [{"day": datetime.date(2024, 1, 1), "raw": b"\0"}]
    parquet.write_table(pyarrow.Table.from_pylist(dated), tmp_path / "a.parquet")
    assert load_rows(tmp_path / "a.parquet") == dated


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12)


@given(st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_cells_come_back_from_a_table(tmp_path, cells, separator):
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("Prompt", "Notes"), *cells])
    assert [tuple(row.values()) for row in load_rows(path)] == cells


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"a": 1}\n' * 4 + '{"a": \n{"a": 1}', "a.jsonl, line 5 is not JSON"),
        ("a.json", '[\n{"a": 1},\n{"a" 2}]', "a.json, line 3 is not JSON"),
        ("a.json", '[{"a": 1}, 2]', "a.json, item 2 holds a int"),
        ("a.json", '{"question": {"0": "a"}}', "keys question, not an array of rows"),
        ("a.csv", "prompt,answer\na,1\nb\n", "a.csv, line 3 ends before its field 'answer'"),
        ("a.csv", "prompt,answer\na,1\nb, c,2\n", "line 3 has more fields than the header, after 'answer'"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "a.csv, line 3 has a field whose quotes"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1 names the column 'prompt' twice"),
        ("a.csv", "prompt,answer\n", "a.csv has no rows"),
        ("a.csv", "Sums\nprompt,answer\na,1\n,2\n", "a.csv, line 4, row 1: 'prompt' must be text"),
        ("a.csv", "Prompt,Answer\na,one\n", "a.csv, line 2, row 0: .*not 'one', in 'Answer'"),
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t2\nc 5"\t3\n', "line 2 opens a quote"),
        ("a.jsonl", '{"prompt": "a", "answer": null, "label": 0}', "'answer' has no value"),
        ("a.csv", "prompt,answer\n[{'role': ,1\n", "looks like a list of messages"),
        ("a.xlsx", "PK\3\4", "save it as CSV"),
        ("a.parquet", "prompt", "cannot read .*a.parquet as Parquet"),
    ],
)
def test_a_fault_is_named_by_file_line_and_field(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=cause):
        inspect_rows("train", load_rows(tmp_path / name), SingleTurn("gsm8k"))


def test_what_is_over_a_limit_is_refused(tmp_path, monkeypatch):
    for name, size, cause in [("a.jsonl", files.MAX_FILE, "16 GiB"), ("a.json", text.MAX_DOCUMENT, "1 GiB")]:
        with (tmp_path / name).open("wb") as file:
            file.write(b"[{")
            file.truncate(size + 1)
        with pytest.raises(ConfigError, match=f"limit of {cause}"):
            load_rows(tmp_path / name)
    (tmp_path / "a.csv").write_text("prompt\n" + "a" * (text.MAX_LINE + 1))
    with pytest.raises(ConfigError, match="line 2 is longer than the limit of 16 MiB"):
        load_rows(tmp_path / "a.csv")
    monkeypatch.setattr(files, "MAX_ROWS", 7)
    (tmp_path / "a.jsonl").write_text(JSONL)
    with pytest.raises(ConfigError, match="limit of 7 rows"):
        load_rows(tmp_path / "a.jsonl")


def test_rows_are_a_list_that_travels_without_its_contents_if_large(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text(JSONL * 100)
    rows = load_rows(tmp_path / "a.jsonl")
    assert len(rows) == 800
    assert rows[-1] == ROWS[-1]
    assert rows[2:4] == ROWS[2:4]
    assert pickle.loads(pickle.dumps(rows)) == ROWS * 100
    monkeypatch.setattr("asyncrl.data.rows.SMALL", 1000)
    assert len(sent := pickle.dumps(rows)) < 500
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[793]['answer'])"
    assert subprocess.check_output([sys.executable, "-c", code], input=sent) == b"007\n"


ASKED = [{"role": "user", "content": "3 + 4?"}]


@pytest.mark.parametrize(
    "row",
    [
        {"data_source": "x", "prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "7"}},
        {"env_class": "gsm8k", "prompt": ASKED, "reward_spec": {"method": "rule", "ground_truth": "7"}},
        {"prompt": ASKED, "solution": "7"},
        {"Messages": json.dumps(ASKED), "ANSWER": 7},
        {"Problem": str(ASKED), "Ground_Truth": 7},
    ],
    ids=["verl", "skyrl", "trl", "json in a cell", "pandas in a cell"],
)
def test_other_trainers_files_load_as_they_are(tmp_path, row):
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    [loaded] = load_rows(tmp_path / "a.parquet")
    assert loaded == row
    assert Prompt()(loaded) == ASKED
    assert gsm8k.reward("7", loaded) == 1


def test_a_prompt_takes_a_column_a_template_and_a_system_prompt():
    row = {"Task": "3 + 4?", "unit": "kg", "chat": [{"role": "system", "content": "own"}, *ASKED]}
    template = r"{prompt} In {Unit}, as \boxed{answer}, not {}."
    filled = {"role": "user", "content": r"3 + 4? In kg, as \boxed{answer}, not {}."}
    prompt = Prompt(column="task", system="Be brief.", template=template)
    assert prompt(row) == [{"role": "system", "content": "Be brief."}, filled]
    assert Prompt(column="chat", system="Be brief.", template=template)(row) == [row["chat"][0], filled]
    with pytest.raises(ConfigError, match="ends with the assistant's own turn"):
        Prompt()({"messages": [*ASKED, {"role": "assistant", "content": "7"}]})


def test_long_prompts_are_decided_at_load(tiny, tmp_path, capsys):
    def graph(lengths, **settings):
        """The template adds 19 tokens."""
        rows = [{"prompt": "x" * (length - 19)} for length in lengths]
        model = tiny(max_position_embeddings=64)
        return pipeline(rows, model=model, sampling=Sampling(max_new_tokens=16), **settings)

    graph([48, 49, 20, 64, 500]).run(out=tmp_path, dry_run=True, quiet=True)
    assert "3 of 5 prompts in train have more than 48 tokens (rows 1, 3, 4)" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="2 of 2 prompts"):
        graph([49, 500]).run(out=tmp_path)
    with pytest.raises(ConfigError, match=r"1 of 2 prompts in train have more than 30 tokens \(rows 0\)"):
        graph([31, 30], max_prompt_tokens=30, on_too_long="error").run(out=tmp_path)


def test_prompts_that_cannot_be_too_long_are_not_tokenised(tiny, tmp_path):
    shutil.copy(f"{tiny(max_position_embeddings=2048)}/config.json", tmp_path)  # and no tokenizer
    assert pipeline([{"prompt": "x" * 900}], model=str(tmp_path)).run(out=tmp_path / "run", dry_run=True)
    with pytest.raises(ConfigError, match="cannot be tokenised"):
        pipeline([{"prompt": "x" * 1900}], model=str(tmp_path)).run(out=tmp_path / "run", dry_run=True)
