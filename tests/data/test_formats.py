"""The same rows give the same prompt, token for token, however they were saved."""

import json

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from asyncrl import ConfigError, Prompt, SingleTurn, Source, load_rows
from asyncrl.data.sources import fingerprint
from tests.helpers.canned import CannedEngine, conversation
from tests.helpers.runs import Run, pipeline, record_of
from tests.helpers.tiny_models import EOS

EVERYTHING = "{{ tools | tojson }}{{ messages | tojson }}"


def tool(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def used(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "it's 7"}]


ROWS = [
    {
        "messages": [*conversation("Café?\n"), *used("weather", city="Oslo")],
        "tools": [tool("weather", city="string")],
    },
    {
        "messages": [*conversation(' "a}\n {b"'), *used("add", terms=[1, 2])],
        "tools": [tool("add", terms="array"), tool("nap", s="number")],
    },
    {"messages": conversation("a", "b", "c"), "tools": None},
    {"messages": conversation("3 + 4?", "<think>"), "tools": None},
]


def save_forms(folder):
    """Yields a name and the rows, for each way in which these rows come to be stored."""
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "arrow.parquet")
    frame = pandas.read_parquet(folder / "arrow.parquet")
    yield "a DataFrame from Parquet", Source(frame).rows
    frame.to_csv(folder / "arrays.csv", index=False)
    frame.to_json(folder / "nulls.jsonl", orient="records", lines=True)
    pandas.DataFrame(ROWS).to_csv(folder / "lists.csv", index=False)
    dumped = pandas.DataFrame(ROWS).map(json.dumps, na_action="ignore")
    dumped.to_csv(folder / "json.tsv", sep="\t", index=False)
    dumped.to_parquet(folder / "json.parquet")
    (folder / "plain.json").write_text(json.dumps(ROWS))
    datasets.Dataset.from_list(ROWS).save_to_disk(folder / "saved")
    (folder / "folder").mkdir()
    (folder / "folder/train.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    for path in folder.iterdir():
        yield path.name, load_rows(path)


async def prompts(rows, prompt=None):
    engine = CannedEngine(*[[EOS]] * len(rows), template=EVERYTHING)
    engine.context_length = 4096
    for row in rows:
        await SingleTurn(prompt=prompt).rollout(row, engine.policy)
    return [engine.chat.decode(request.prompt, special=True) for request in engine.requests]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


async def test_conversations_with_tools_give_one_prompt_from_every_format(tmp_path):
    expected = await prompts(ROWS)
    assert json.dumps(ROWS[1]["tools"]) + json.dumps(ROWS[1]["messages"]) == expected[1]
    found = {name: await prompts(rows) for name, rows in save_forms(tmp_path)}
    assert len(found) == 10
    assert found == dict.fromkeys(found, expected)


async def test_empty_cells_and_lists_fill_a_template_alike(tmp_path):
    rows = [
        {"instruction": "Sort.", "input": "b a", "hint": "Easy.", "choices": ["a", "b"]},
        {"instruction": "Rest.", "input": None, "hint": None, "choices": ["c", "d"]},
    ]
    (frame := pandas.DataFrame(rows)).to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frames = frame, pandas.read_csv(tmp_path / "a.csv"), pandas.read_parquet(tmp_path / "a.parquet")
    prompt = Prompt(template="{prompt}|{hint}|{choices}")
    for form in (rows, *map(load_rows, tmp_path.iterdir()), *(Source(each).rows for each in frames)):
        assert list(map(prompt, form)) == ["Sort.\n\nb a|Easy.|['a', 'b']", "Rest.||['c', 'd']"]


def test_messages_in_a_cell_are_known_whatever_key_comes_first():
    messages = [{"name": "Ann", "role": "user", "content": "hi"}]
    assert Prompt()({"prompt": f" {json.dumps(messages)}"}) == messages
    for text in ('[{"name": "Ann", "role": "admin"}]', '[{"name": "Ann"}] Who is this?'):
        assert Prompt()({"prompt": text}) == text
    with pytest.raises(ConfigError, match="must be text or a list of messages"):
        Prompt()({"prompt": '[{"from": "human", "value": "hi"}]'})


@pytest.mark.parametrize(
    "content",
    [
        'question, answer\nAustralia, Canberra\n"Chad, north", "Faya, town"\n',
        'country,capital\nAustralia, Canberra\n"Chad, north", "Faya, town"\n',
        'question,answer\nAustralia, Canberra \n"Chad, north","Faya, town"\n',
        'question;answer\nAustralia; "Canberra"\nChad, north;Faya, town\n',
        "question    | answer\nAustralia   | Canberra\nChad, north | Faya, town\n",
        'id, question, answer\r\n1, Australia, Canberra\r\n2, "Chad, north", "Faya, town"\r\n',
    ],
)
def test_spaces_typed_after_a_separator_are_not_data(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    values = [list(row.values())[-2:] for row in load_rows(tmp_path / "a.csv")]
    assert values == [["Australia", "Canberra"], ["Chad, north", "Faya, town"]]


@pytest.mark.parametrize(
    "content", ['id,prompt,answer\n1,  x = 1," a "\n2,y,b\n', 'id, prompt, answer\n1, "  x = 1", " a "\n']
)
def test_spaces_that_are_data_stay(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert load_rows(tmp_path / "a.csv")[0] == {"id": "1", "prompt": "  x = 1", "answer": " a "}


@pytest.mark.parametrize("separator", ",\t")
def test_indented_code_and_leading_spaces_come_back_from_pandas(tmp_path, separator):
    rows = [
        {"id": str(n), "prompt": f"    x = {n}", "completion": " Paris", "solution": "    return 1"}
        for n in range(3)
    ]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv", sep=separator, index=False)
    assert load_rows(tmp_path / "a.csv") == rows


def test_verbatim_keeps_typed_spaces(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, answer\nQuote Bob, "Hi" said Bob\n')
    assert load_rows(tmp_path / "a.csv", verbatim=True)[0]["answer"] == ' "Hi" said Bob'


def test_a_folder_keeps_mixed_types_and_warns_of_dates(tmp_path):
    rows = [{"answer": 7, "day": "2024-01-01"}, {"answer": "seven", "day": "2024-01-02"}]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(UserWarning, match=r"turned \['day'\] .* into dates"):
        assert [row["answer"] for row in load_rows(tmp_path)] == [7, "seven"]


def test_rows_that_differ_only_in_an_array_are_other_data():
    first, second = ([{"prompt": pandas.Series(conversation(text)).to_numpy()}] for text in "ab")
    assert fingerprint(first) != fingerprint(second)


async def test_a_run_of_the_first_release_opens_though_its_file_is_read_differently_now(tmp_path):
    (tmp_path / "a.csv").write_text("prompt, answer\nAustralia, Canberra\n")
    as_read_then = pipeline([{"prompt": "Australia", "answer": " Canberra"}])
    await Run(as_read_then, tmp_path / "run", record=record_of(as_read_then))
    assert len(pipeline(load_rows(tmp_path / "a.csv")).run(out=tmp_path / "run", quiet=True).metrics) == 1


async def test_a_run_of_the_first_release_keeps_the_rows_that_only_their_tools_make_too_long(tiny, tmp_path):
    rows = [{"prompt": "hi"}, {"prompt": "hi", "tools": [{"name": "f", "description": "x" * 600}]}]
    record = record_of(graph := pipeline(rows, model=tiny()))  # with no row left out
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, **record}))
    assert graph.run(out=tmp_path, dry_run=True, quiet=True).out == tmp_path
