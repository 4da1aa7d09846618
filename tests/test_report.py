import json
import shutil
import sys

import pytest

from asyncrl import Evaluation
from asyncrl.report import write_report
from tests.rig import Run, pipeline, rows
from tests.test_cli import call
from tests.test_scheduling import engine

MARKUP = "<script>document.title = 'run'</script><img src='http://127.0.0.1:9/x'>"


async def make_run(out, **settings):
    """Its last completion holds markup."""
    slow = engine(seconds=lambda prompt: 0.01 * (1 + int(prompt[4:]) % 4), chunks=8, load_seconds=0.002)
    run = await Run(pipeline(20, generator=slow, step_seconds=0.01, **settings), out)
    groups = run.groups
    groups[-1]["trajectories"][0] |= {"text": MARKUP, "versions": [[9, 8]]}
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
    assert (page.count("<script>"), page.count("&lt;script&gt;")) == (1, 2)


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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
async def test_a_browser_finds_no_error_no_request_and_markup_as_text(tmp_path):
    from playwright.async_api import async_playwright

    await make_run(tmp_path)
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
        assert (await page.title(), requests, complaints) == ("asyncrl report", [address], [])
