"""`moebus learn`, `forget` and `rebuild`, and the examples in docs/memory.md."""

import re
import shlex

from ruamel.yaml import YAML

from bus.events.memory import Ingest
from moebus.config.memory import MemorySettings
from tests.memory.support import HARBOUR_FACT, build_script, build_settings
from tests.support import pipeline_config
from tests.support.running import ROOT, run_command, write_config
from tests.support.scripted import MockResponse

DOCS = (ROOT / "docs/memory.md").read_text()
PDF = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /Contents 4 0 R
/Resources <</Font <</F <</Subtype /Type1 /BaseFont /Helvetica>>>>>>>>
endobj
4 0 obj <</Length 51>> stream
BT /F 12 Tf (Marta Voss was born in Tallinn.) Tj ET
endstream endobj
trailer <</Root 1 0 R>>
startxref
0
%%EOF"""


def test_docs_example_commands_run(tmp_path, upstream):
    upstream.script = build_script()
    write_config(tmp_path, pipeline_config.build_config(upstream, **build_settings()))
    echo, *commands = map(shlex.split, re.search(r"```sh\n(.*?)\n```", DOCS, re.DOTALL)[1].splitlines())
    (tmp_path / echo[-1]).write_text(echo[1])
    learn_result, ask_result, forget_result, rebuild_result = [
        run_command(tmp_path, *command[1:]) for command in commands
    ]
    assert learn_result.stdout == "Learned 1 of 1 file: 1 passage, 1 fact.\n", learn_result.stderr
    assert (
        ask_result.returncode == 0
        and HARBOUR_FACT in next(request for request in upstream.requests if request.model == "general").text
    )
    assert forget_result.stdout.startswith("Forgot 1 passage and") and rebuild_result.stdout.startswith("Restored")
    assert "Nothing is known" in run_command(tmp_path, *commands[2][1:]).stderr


def test_ask_command_scopes_cache_by_login_name(tmp_path, upstream, spawn_process):
    upstream.script = build_script()
    write_config(tmp_path, pipeline_config.build_config(upstream, **build_settings()))
    spawn_process("serve", "--port", "0").wait_until_ready()

    def is_cached(user):
        return "From the cache" in run_command(tmp_path, "ask", "What is a lemur?", LOGNAME=user).stderr

    assert [is_cached(user) for user in ("zoë", "zoë", "eve")] == [False, True, False]
    assert not any("user" in request.body for request in upstream.requests)


def test_docs_settings_match_defaults_and_events_parse():
    assert YAML().load(re.search(r"```yaml\n(.*?)```", DOCS, re.DOTALL)[1]) == MemorySettings().model_dump(
        include={"cache", "graph"}
    )
    document, delete_event = map(Ingest.model_validate_json, re.findall(r'^{"owner".*', DOCS, re.MULTILINE))
    assert document.invalidated_origins == delete_event.invalidated_origins != []


def test_learn_directory_skips_invalid_file_and_reports_learner_error(tmp_path, upstream, spawn_process):
    upstream.script = build_script(learner=MockResponse("I cannot read", status=400))
    write_config(tmp_path, pipeline_config.build_config(upstream, **build_settings()))
    directory = tmp_path / "my notes"
    (directory / ".git").mkdir(parents=True)
    files = {"a.PDF": PDF, "b.html": f"<p>{HARBOUR_FACT}".encode(), "c.pdf": b"junk", "d.png": b"x", ".git/e.md": b"x"}
    for name, content in files.items():
        (directory / name).write_bytes(content)
    spawn_process("serve", "--port", "0").wait_until_ready()
    result = run_command(tmp_path, "learn", directory, "--shared")
    assert result.returncode == 1 and "c.pdf: The PDF cannot be read" in result.stderr
    assert "I cannot read" in result.stderr
    upstream.script = build_script()
    assert (
        run_command(tmp_path, "learn", directory, "--shared").stdout == "Learned 2 of 3 files: 2 passages, 2 facts.\n"
    )
    assert "Say what to forget" in run_command(tmp_path, "forget").stderr
    assert run_command(tmp_path, "forget", "--shared", "--source", directory).stdout.startswith("Forgot 2 passages")
