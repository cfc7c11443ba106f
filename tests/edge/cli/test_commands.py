import json
import re

import psutil
import pytest

from edge.cli.main import main
from moebus.local_stack.servers import SERVER_FACTORIES
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION
from tests.support.real_servers import skip_unavailable
from tests.support.running import create_http_client, run_command, write_config
from tests.support.scripted import MockResponse


@pytest.fixture
def config_file(tmp_path, upstream):
    write_config(tmp_path, pipeline_config.build_config(upstream))


def list_processes(directory):
    return [
        p.info for p in psutil.process_iter(["cwd", "cmdline"]) if (p.info["cwd"] or "").startswith(f"{directory}/")
    ]


def test_help_lists_every_command(tmp_path):
    listed = run_command(tmp_path, "--help").stdout.partition("Commands:\n")[2]
    assert re.findall(r"(?m)^  (\S+)", listed) == list(main.commands)
    assert "..." not in listed


def test_unconfigured_ask_uses_real_model_and_leaves_no_process(tmp_path, real_model):
    result = run_command(tmp_path, "ask", "What is the capital of France?", MOEBUS_STARTER=real_model[1])
    assert "Paris" in result.stdout, result.stderr
    assert "a very small model" in result.stderr
    assert list_processes(tmp_path) == []


def test_ask_prints_steps_to_stderr_and_answer_to_stdout(tmp_path, config_file):
    result = run_command(tmp_path, "ask", "-", input=TWO_PART_QUESTION)
    assert (result.stdout, result.returncode) == (REPLIES["judge"] + "\n", 0)
    assert "science" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["aks", "Hi"], "Did you mean 'ask'?"),
        (["ask", "caf\udce9"], "not UTF-8"),
        (["ask", "--data-dir", "moebus.yaml/data", "Hi"], "Not a directory."),
    ],
)
def test_usage_error_prints_cause_without_traceback(tmp_path, config_file, arguments, message):
    stderr = run_command(tmp_path, *arguments).stderr
    assert message in stderr and "Traceback" not in stderr


def test_ask_failure_lists_attempted_models(tmp_path, config_file, upstream):
    upstream.script = pipeline_config.build_script(general=MockResponse("out of memory", status=500))
    result = run_command(tmp_path, "ask", "--model", "solo", "Hi")
    assert (result.stdout, result.returncode) == ("", 1)
    assert "general@lab" in result.stderr
    assert "Traceback" not in result.stderr


async def test_commands_use_running_server_and_second_server_is_rejected(tmp_path, config_file, spawn_process):
    server = spawn_process("serve", "--port", "0").wait_until_ready()
    assert "Another moebus is using" in run_command(tmp_path, "serve", "--port", "0").stderr
    secret = run_command(tmp_path, "keys", "create", "team-a", "--name", "[bold]ci", "--rpm", "5").stdout.strip()
    async with create_http_client(server.url, headers={"x-api-key": secret}) as http:
        key = (await http.get("/v1/me")).json()["key"]
        assert (key["owner"], key["rpm"]) == ("team-a", 5)
        listing = run_command(tmp_path, "keys", "list").stdout
        assert key["id"] in listing and "[bold]ci" in listing and secret not in listing
        assert run_command(tmp_path, "keys", "revoke", key["id"]).returncode == 0
        assert (await http.get("/v1/me")).status_code == 401
    assert run_command(tmp_path, "ask", "--model", "solo", "A private question").stdout == REPLIES["general"] + "\n"
    other_config = write_config(tmp_path / "elsewhere", {})
    assert f"not with {other_config}" in run_command(tmp_path, "ask", "--config", other_config, "Hi").stderr
    lines = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]
    assert [line["request_id"] for line in lines if line.get("route") == "/v1/chat/completions"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "data").glob("state.db*"))
    assert secret.encode() not in stored + server.output.encode()
    assert "private question" not in server.output


def test_public_bind_address_requires_key(tmp_path, config_file):
    result = run_command(tmp_path, "serve", "--host", "0.0.0.0", "--port", "0")
    assert (result.returncode, "needs a key" in result.stderr) == (1, True)


@pytest.mark.servers
def test_stack_persists_between_commands_until_down(tmp_path):
    try:
        up = run_command(tmp_path, "stack", "up")
        if "not fetch" in up.stderr:
            skip_unavailable(up.stderr)
        assert up.returncode == 0, up.stderr
        settings = dict(line.split("=", 1) for line in (tmp_path / "data/stack.env").read_text().splitlines())
        assert set(settings) == {f"MOEBUS_{name.upper()}" for name in SERVER_FACTORIES}
        assert run_command(tmp_path, "stack", "status").returncode == 0
        status = run_command(tmp_path, "status", **settings)
        assert (status.returncode, status.stderr) == (0, ""), status.stdout
    finally:
        run_command(tmp_path, "stack", "down")
    assert list_processes(tmp_path) == []
