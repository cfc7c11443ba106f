"""The example in docs/replay.md, the HTML report in a real browser, and the /v1/replays routes."""

import json
import os
import re
import shlex
import shutil

from replay.report.store import REPORT_VERSION, ReportStore
from tests.replay.support import build_questions, run_replay, send_requests
from tests.support import pipeline_config
from tests.support.running import ROOT, run_command
from tests.support.scripted import MockResponse

MARKUP = "<img src=x onerror=\"document.title='run'\"></div><script>document.title='run'</script>"


def test_docs_example_prints_documented_output(tmp_path, upstream):
    shutil.copytree(ROOT / "examples/replay", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "moebus.yaml"
    config.write_text(config.read_text().replace("http://127.0.0.1:11434", upstream.url))
    jobs = [json.loads(line) for line in (tmp_path / "questions.jsonl").read_text().splitlines()]

    def respond(request):
        index, job = next((n, job) for n, job in enumerate(jobs) if job["messages"][0]["content"] in request.text)
        if request.model == "qwen3:32b":
            return MockResponse(f"The answer is {job['expected']}.", usage=(200, 300))
        answer = "Sydney" if index == 0 else job["expected"]
        return MockResponse(f"CONFIDENCE: {'low' if index > 8 else 'high'}\nThe answer is {answer}.", usage=(240, 300))

    upstream.script = respond
    example = (ROOT / "docs/replay.md").read_text().split("## Example")[1]
    commands, expected_output = re.findall(r"```\w+\n(.*?)```", example, re.DOTALL)[:2]
    for command in commands.splitlines():
        result = run_command(tmp_path, *shlex.split(command.split(" > ")[0])[1:])
        assert result.returncode == 0, result.stderr
    output = [line.split() for line in re.sub(r" in [\d.]+ s:", " in 0.1 s:", result.stdout).splitlines()]
    assert "Compared 12 requests" in expected_output
    assert [line for line in expected_output.splitlines() if line != "…" and line.split() not in output] == [], (
        result.stdout
    )
    assert "Sydney" in (tmp_path / "report.html").read_text()


async def test_report_page_marks_differences_escapes_text_and_loads_no_resources(gateway, upstream, tmp_path, page):
    await send_requests(gateway, [pipeline_config.build_chat_body(f"{pipeline_config.TWO_PART_QUESTION} {MARKUP}")])
    upstream.script = pipeline_config.build_script(
        judge=pipeline_config.REPLIES["judge"].replace("above", f"overhead {'x' * 300}")
    )
    await run_replay(gateway.options, "--live", "--report", tmp_path / "report.html")
    await page.set_viewport_size({"width": 400, "height": 800})
    loaded_urls = []
    page.on("request", lambda request: loaded_urls.append(request.url))
    await page.set_content((tmp_path / "report.html").read_text())
    assert await page.locator("del").all_inner_texts() == ["above"]
    assert (await page.locator("ins").inner_text()).startswith("overhead")
    assert MARKUP in await page.locator("details .text").first.inner_text()
    assert (await page.locator("img, script").count(), loaded_urls) == (0, [])
    assert await page.evaluate("document.documentElement.scrollWidth") <= 400


async def test_admin_lists_reads_and_deletes_reports_and_old_reports_expire(gateway, upstream):
    await send_requests(gateway, build_questions(2))
    upstream.script = pipeline_config.build_script(judge="Blue.")
    old, deleted, report = [await run_replay(gateway.options, *flags) for flags in ([], ["--live"], ["--offline"])]
    for path in (gateway.options.data_dir / "replays").glob(f"{old['id']}.*"):
        os.utime(path, (0, 0))
    assert deleted["examples"] and (await gateway.http.delete("/v1/memory?everything=true")).is_success

    http, path = gateway.http, f"/v1/replays/{report['id']}"
    (listed,) = (await http.get("/v1/replays")).json()["data"]
    assert (listed["id"], listed["title"], listed["compared"]) == (report["id"], "Current configuration, offline", 2)
    assert (await http.get(path)).json() == report
    assert "Compared 2 requests" in (await http.get(f"{path}/report")).text
    assert (await http.get("/v1/replays/state.db")).status_code == 404
    assert (await http.delete(path)).status_code == 200
    assert (await http.get(f"{path}/report")).status_code == 404
    key = (await http.post("/v1/keys", json={"owner": "ada"})).json()["secret"]
    assert (await http.get("/v1/replays", headers={"authorization": f"Bearer {key}"})).status_code == 403


async def test_report_of_unknown_version_is_unlisted_and_deleted_with_owner_data(gateway):
    reports = ReportStore(gateway.options.data_dir)
    page = reports.save({"id": reports.generate_id(), "version": REPORT_VERSION + 1}, "It may quote anyone.")
    assert (await gateway.http.get("/v1/replays")).json()["data"] == []
    assert (await gateway.http.delete("/v1/memory?everything=true")).is_success
    assert not page.exists()
