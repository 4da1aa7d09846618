import json
import shutil
import sys
from xml.etree import ElementTree

import pytest
from msgspec import structs

from asyncrl import ConfigError, Evaluation
from asyncrl.actors import Map
from asyncrl.report import timeline_svg, write_report
from asyncrl.report.conversations import conversations
from asyncrl.report.graph import graph
from tests.helpers.agents import HOSTILE, agent_pipeline, transcripts
from tests.helpers.commands import call
from tests.helpers.runs import Run, engine, pipeline, rows

MARKUP = "<script>document.title = 'run'</script><img src='http://127.0.0.1:9/x'>"


async def make_run(out, **settings):
    """Its last completion holds markup."""
    slow = engine(seconds=lambda prompt: 0.01 * (1 + int(prompt[4:]) % 4), chunks=8, load_seconds=0.002)
    run = await Run(pipeline(20, generator=slow, step_seconds=0.01, **settings), out)
    groups = run.groups
    groups[-1]["trajectories"][0] |= {"text": MARKUP, "versions": [[9, 8]], "text_versions": []}
    (out / "groups.jsonl").write_text("".join(json.dumps(line) + "\n" for line in groups))
    return run


async def test_the_command_compares_runs_and_reads_an_unfinished_one(tmp_path):
    await make_run(tmp_path / "first", evaluations=[Evaluation(rows(2))])
    await make_run(tmp_path / "second", max_staleness=0)
    (tmp_path / "second/run.json").write_text('{"format": 1, "identity": {}}')
    with (tmp_path / "second/groups.jsonl").open("a") as log:
        log.write('{"source": "tra')
    shutil.copytree(tmp_path / "second", tmp_path / "new")
    for log in (tmp_path / "new").glob("*.jsonl"):
        log.write_text("")

    done = call([sys.executable, "-m", "asyncrl", "report", "first", "second", "new"], tmp_path)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "first/report.html").read_text()
    for shown in ("10, unfinished", "Evaluation: eval", "second, steps 1 to 10", "version 3 to generator 0"):
        assert shown in page
    assert "The bottleneck is" in page
    assert "Sampling and training take turns" in page
    assert page.count("<script>") == 1
    assert page.count("&lt;script&gt;") == 2


async def test_colours_change_at_the_logged_character_or_else_say_that_they_do_not(tmp_path):
    run = await make_run(tmp_path)
    mixed = [t for group in run.groups for t in group["trajectories"] if len(t["versions"]) > 1]
    assert mixed
    assert all(t["text_versions"] == t["versions"] for t in mixed), "a token is a character here"

    said = {"text": "a wonderful", "reward": 0, "versions": [[0, 1], [1, 1]]}
    for more, first in (({"text_versions": [[0, 1], [1, 10]]}, "a"), ({}, "a won")):
        (tmp_path / "groups.jsonl").write_text(
            json.dumps(run.groups[0] | {"trajectories": [said | more]}) + "\n"
        )
        page = write_report([tmp_path]).read_text()
        assert f'title="version 0">{first}</span>' in page
        assert ("in proportion" in page) == (not more)


async def test_text_that_a_stage_rewrites_loses_its_boundaries(tmp_path):
    async def rewrite(group):
        changed = (structs.replace(t, text="new", text_versions=((0, 4), (1, 4))) for t in group.trajectories)
        return structs.replace(group, trajectories=tuple(changed))

    run = await Run(pipeline(2, Map(rewrite)), tmp_path)
    assert [set(t) for t in run.groups[0]["trajectories"]] == [{"text", "reward", "versions"}] * 4


async def test_the_timeline_is_an_svg_file_of_its_own(tmp_path):
    await make_run(tmp_path)
    drawing = ElementTree.fromstring(timeline_svg(tmp_path))
    tips = {each.text for each in drawing.iter("{http://www.w3.org/2000/svg}title")}
    assert {"step 3", "version 3 to generator 0", "train row 0, trained in step 1"} <= tips
    (tmp_path / "metrics.jsonl").write_text("")
    with pytest.raises(ConfigError, match="no step to draw"):
        timeline_svg(tmp_path)


async def test_runs_are_compared_by_the_settings_that_differ(tmp_path):
    for name, lr in (("a", 0.125), ("b", 0.25)):
        await Run(pipeline(2), tmp_path / name)
        settings = {"seed": 0, "nodes": {"learner": {"lr": lr}}}
        (tmp_path / name / "run.json").write_text(
            json.dumps({"format": 1, "identity": {}, "settings": settings})
        )
    page = write_report([tmp_path / "a", tmp_path / "b"]).read_text()
    assert "<th>learner.lr</th><td>0.125</td><td>0.25</td>" in page
    assert "<th>seed</th>" not in page


def test_the_graph_shows_each_node_in_order_and_every_edge():
    edges = ["buffer -> generator: leases", "buffer -> learner: batches", "learner -> generator: weights"]
    edges += [
        "generator -> <judge>: groups when hard",
        "generator -> buffer: groups",
        "<judge> -> buffer: groups",
    ]
    drawing = ElementTree.fromstring(graph("run", edges))
    assert [each.text for each in drawing.iter("title")] == ["generator", "<judge>", "buffer", "learner"]
    assert len({each.get("d") for each in drawing.iter("path")}) == len(edges)
    assert "groups when hard" in [each.text for each in drawing.iter("text")]


async def test_a_report_stays_small(tmp_path):
    run = await make_run(tmp_path)
    step, group = run.metrics[-1], run.groups[0]
    for log in ("metrics", "groups"):
        (tmp_path / f"{log}.jsonl").write_text("")
    run.folder.append("metrics", [step | {"step": n, "elapsed": n} for n in range(1, 5001)])
    times = ({"step": n // 4 + 1, "leased_at": 0, "finished_at": n} for n in range(20_000))
    run.folder.append(
        "groups",
        [
            group
            | each
            | {"trajectories": [{"text": "x" * 200, "reward": 0, "versions": [[each["step"] - 1, 9]]}]}
            for each in times
        ],
    )
    assert write_report([tmp_path]).stat().st_size < 200_000


async def test_conversations_are_shown_turn_by_turn_as_text(tmp_path):
    await Run(agent_pipeline(), tmp_path)
    page = write_report([tmp_path]).read_text()
    for shown in (
        "<h4>turn 2 (",
        "I should add",
        "tool add",
        "before the stages",
        "KeyError",
        "step 0, eval row 0",
    ):
        assert shown in page
    assert "&lt;script&gt;alert(1)" in page

    turn = {"tools": [MARKUP], "messages": [{"role": MARKUP, "content": MARKUP}], "text": MARKUP}
    line = transcripts(tmp_path)[0] | dict.fromkeys(("source", "outcome", "reason", "detail"), MARKUP)
    line |= {"turns": [turn], "info": {MARKUP: MARKUP}}
    (tmp_path / "transcripts/training.jsonl").write_text(json.dumps(line) + "\n")
    page = write_report([tmp_path]).read_text()
    assert (page.count("<script>"), page.count("<img"), page.count("&lt;img")) == (1, 0, 11)


async def test_conversations_stay_small_and_the_rare_error_is_among_them(tmp_path):
    await Run(pipeline(2), tmp_path)
    line = transcripts(tmp_path)[0]
    turns = [{"messages": [{"role": "tool", "content": f"[{n}]" + "x" * 999}]} for n in range(200)]
    lines = [line | {"turns": turns}] * 60 + [line] * 3000 + [line | {"finish": "error", "detail": "rare"}]
    log = tmp_path / "transcripts/training.jsonl"
    log.write_text("".join(json.dumps(each) + "\n" for each in lines[60:]))
    page = write_report([tmp_path]).read_text()
    assert (page.count('class="conversation"'), "rare" in page) == (25, True)
    log.write_text("".join(json.dumps(each) + "\n" for each in lines[:60]))
    page = write_report([tmp_path]).read_text()
    assert len(page) < 24 * 35_000
    assert all(part in page for part in ("[0]", "[199]", "messages and headings ...]", "characters ...]"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
async def test_a_browser_finds_no_error_no_request_and_markup_as_text(tmp_path):
    from playwright.async_api import async_playwright

    await make_run(tmp_path)
    await Run(agent_pipeline(), tmp_path / "agent")
    shutil.copytree(tmp_path / "agent/transcripts", tmp_path / "transcripts", dirs_exist_ok=True)
    address, requests, complaints = write_report([tmp_path]).as_uri(), [], []
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=shutil.which("chromium"))).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        await page.goto(address)
        await page.fill("#find", "<SCRIPT>")
        [group] = await page.locator(".group:visible").all()
        await group.locator("summary").click()
        assert MARKUP in await group.inner_text()
        await page.fill("#find-conversation", "before the stages")
        await (changed := page.locator(".conversation:visible").first).locator("summary").click()
        assert "row 1" in await changed.inner_text()
        assert HOSTILE.partition("\n")[0].encode("unicode_escape").decode() in await changed.inner_text()
        assert await page.title() == "asyncrl report"
        assert requests == [address]
        assert complaints == []


async def test_a_conversations_control_characters_are_shown_and_do_not_reorder_its_text(tmp_path):
    await Run(agent_pipeline(), tmp_path)
    shown = conversations(tmp_path, "run")
    assert r"\x1b[2J" in shown
    assert not set(shown) & set("\x1b\r\u202e")
