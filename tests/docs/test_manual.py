"""The README and the reference pages match the code."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from prometheus_client import REGISTRY

from edge.cli.main import main
from edge.http.app import EDGE_ROUTES
from moebus.config.settings import Config
from moebus.core.errors import HTTP_STATUS_BY_CODE
from tests.support.pipeline_config import REPLIES
from tests.support.running import ROOT, run_command

PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
DOCUMENTED_URL = "http://127.0.0.1:8107"


def extract_code_block(page, language):
    return re.search(f"```{language}\n(.*?)```", PAGES[ROOT / page], re.DOTALL)[1]


def extract_code_spans(page):
    return set(re.findall("`([^`\n]+)`", PAGES[ROOT / page]))


def extract_anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in extract_anchors(PAGES[target]), (file, anchor)


def test_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]
    ] == []


def test_every_setting_and_command_is_listed():
    assert {*Config.model_fields, *main.commands} - extract_code_spans("docs/configuration.md") == set()


def test_every_route_and_error_is_listed():
    routes = {re.match(r"(/v1)?/[^/]*(/completions)?", endpoint.path)[0] for endpoint in EDGE_ROUTES}
    assert {*routes, *HTTP_STATUS_BY_CODE} - extract_code_spans("docs/http-api.md") == set()


def test_every_metric_is_listed():
    moebus_metrics = [metric for metric in REGISTRY.collect() if metric.name.startswith("moebus_")]
    documented = {name for name in extract_code_spans("docs/operations.md") if name.startswith("moebus_")}
    assert {metric.name + "_total" * (metric.type == "counter") for metric in moebus_metrics} == documented


def test_example_config_loads(tmp_path):
    (tmp_path / "moebus.yaml").write_text(extract_code_block("docs/configuration.md", "yaml"))
    process = run_command(tmp_path, "check", "--offline")
    assert (process.returncode, "big@lab" in process.stdout) == (0, True), process.stderr


async def test_quickstart_examples_return_answers(start_gateway):
    gateway = await start_gateway(default_template="solo")

    async def run_script(*command, script):
        arguments = [*command, script.replace(DOCUMENTED_URL, gateway.url)]
        return await asyncio.to_thread(subprocess.check_output, arguments, text=True)

    assert (
        await run_script(sys.executable, "-c", script=extract_code_block("README.md", "python"))
        == REPLIES["general"] + "\n"
    )
    reply = json.loads(await run_script("sh", "-c", script=extract_code_block("docs/http-api.md", "sh")))
    assert reply["choices"][0]["message"]["content"] == REPLIES["general"]
