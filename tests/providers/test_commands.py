import pytest
from click.testing import CliRunner

from edge.cli.main import main
from moebus.providers.presets import get_presets
from tests.support import pipeline_config
from tests.support.running import ROOT, run_command, run_gateway, write_config
from tests.support.scripted import MockResponse


def invoke_cli(tmp_path, *arguments, **environment):
    return CliRunner().invoke(main, [*arguments, "--data-dir", str(tmp_path / "data")], env=environment)


def respond_with_all_capabilities(request):
    if "tools" in request.body:
        return MockResponse(calls=[("add", {"a": 7, "b": 5})])
    if "response_format" in request.body:
        return '{"city": "Paris"}'
    if "warehouse" in request.text:
        usage = {"prompt_tokens": 5000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 4096}}
        return MockResponse(raw={"choices": [{"message": {"content": "21"}, "finish_reason": "stop"}], "usage": usage})
    return MockResponse("Hello there.", reasoning="Hm." if request.body["reasoning_effort"] == "low" else "")


def test_init_writes_discovered_config_and_check_explains_it(tmp_path, upstream):
    upstream.pages["/api/tags"] = {"models": [{"name": "qwen3:4b"}]}
    created = invoke_cli(tmp_path, "init", MOEBUS_DISCOVER=upstream.url, GROQ_API_KEY="made-up")
    assert "add `groq: {kind: groq}`" in created.output and "groq" not in (tmp_path / "moebus.yaml").read_text()
    assert "already there" in invoke_cli(tmp_path, "init").output
    result = invoke_cli(tmp_path, "check")
    assert result.exit_code == 0, result.output
    assert (
        "planner wants tier light, tags plan json (built-in)\n    1. qwen3:4b@ollama: tier medium, lacks plan json"
        in result.output
    )
    upstream.pages["/api/tags"] = {"models": []}
    result = invoke_cli(tmp_path, "check")
    assert result.exit_code == 1 and "Run `ollama pull qwen3:4b`" in result.output
    assert invoke_cli(tmp_path, "check", "--offline").exit_code == 0
    assert upstream.requests == []


def test_check_reports_rejected_key_missing_model_and_unknown_price(tmp_path, upstream):
    write_config(tmp_path, pipeline_config.build_config(upstream))
    upstream.pages["/v1/models"] = {"data": [{"id": name} for name in pipeline_config.REPLIES if name != "judge"]}
    result = invoke_cli(tmp_path, "check")
    assert result.exit_code == 1 and "judge@lab: not on the endpoint's list" in result.output
    assert "general@lab: local, window unknown, price unknown" in result.output
    upstream.pages["/v1/models"] = MockResponse(status=401, raw={"error": "wrong key"})
    assert "lab: cannot be used: HTTP 401: wrong key" in invoke_cli(tmp_path, "check").output


@pytest.mark.parametrize(
    ("model", "listed", "is_listed"),
    [
        ("models/qwen", "models/qwen", True),
        ("gemini-9", "models/gemini-9", True),
        ("llama3", "llama3:latest", True),
        ("claude-haiku-4-5", "claude-haiku-4-5-20251001", True),
        ("gpt-oss", "gpt-oss-20b", False),
    ],
)
def test_check_matches_model_to_listed_name(tmp_path, upstream, model, listed, is_listed):
    write_config(tmp_path, {"endpoints": {"lab": upstream.endpoint()}, "models": [f"{model}@lab"]})
    upstream.pages["/v1/models"] = {"data": [{"id": listed}]}
    assert (invoke_cli(tmp_path, "check").exit_code == 0) == is_listed


def test_check_live_reports_model_capabilities(tmp_path, upstream):
    upstream.script = pipeline_config.build_script(
        good=respond_with_all_capabilities, dead=MockResponse("out of memory", status=500)
    )
    models = [{"model": f"{name}@lab"} for name in ("good", "plain", "dead")]
    write_config(tmp_path, pipeline_config.build_config(upstream, "vllm", models=models, templates={}))
    result = invoke_cli(tmp_path, "check", "--live")
    rows = [line.split() for line in result.output.splitlines() if line.startswith(("model", "good", "plain", "dead"))]
    assert rows == [
        ["model", "basic", "stream", "tools", "structured", "caching", "reasoning"],
        ["good@lab", *["OK"] * 6],
        ["plain@lab", "OK", "OK", "FAIL", "FAIL", "n/a", "n/a"],
        ["dead@lab", "FAIL", *["n/a"] * 5],
    ]
    assert result.exit_code == 1 and "out of memory" in result.output


async def test_check_reports_saved_template_with_missing_endpoint(tmp_path, upstream):
    async with run_gateway(tmp_path, pipeline_config.build_config(upstream)) as running:
        await running.http.put("/v1/templates/mine", json=pipeline_config.build_template())
    write_config(tmp_path, {"endpoints": {"other": upstream.endpoint()}})
    assert "mine: judge_model: Unknown model" in run_command(tmp_path, "check", "--offline").stderr


def test_key_with_misspelled_model_warns(tmp_path, upstream):
    write_config(tmp_path, pipeline_config.build_config(upstream))
    created = run_command(
        tmp_path, "keys", "create", "ann", *(f"--model={name}" for name in ("tema", "solo", "any@lab"))
    )
    assert created.stderr.count("Check the spelling") == 1 and "'tema', which is none of auto, team" in created.stderr


def test_documented_example_is_valid_and_all_presets_are_documented(tmp_path):
    manual = (ROOT / "docs/providers.md").read_text()
    (tmp_path / "moebus.yaml").write_text(manual.partition("```yaml\n")[2].partition("```")[0])
    result = invoke_cli(tmp_path, "check", "--offline")
    assert "coder wants tier heavy, tags tools (config)\n    1. big@lab: tier heavy, has every tag" in result.output
    for preset in get_presets().values():
        assert all(f"`{word}`" in manual for word in (*preset.keys, *preset.shortcuts, preset.model) if word)


def test_check_lists_ollama_cloud_model_as_destination(tmp_path, upstream):
    write_config(tmp_path, {"endpoints": {"lab": upstream.endpoint("ollama")}, "models": [{"model": "m:cloud@lab"}]})
    assert "model m:cloud@lab: Ollama's cloud" in invoke_cli(tmp_path, "check", "--offline").output
