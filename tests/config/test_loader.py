"""Loading of config and template files: encodings, line endings and validation errors."""

import pytest

from edge.app.services import open_services
from moebus.config.settings import Environment, find_config, load_config
from moebus.core.errors import SetupError

CONFIG = """\
# Zürich lab
endpoints:
  lab: {kind: openai, url: "http://lab.invalid/v1"}
models:
  - model: big@lab
    tier: heavy
templates:
  team: team.json
"""
TEMPLATE = """\
{
  // Who answers
  "judge_model": "big@lab",
  "judge_prompt": "Cite http://example.org // always",
  "experts": {"general": {"models": [{"model": "big", "endpoint": "lab"},]}}  // one is enough
}
"""


async def load_from_directory(directory, config=CONFIG, template=TEMPLATE, encode=str.encode):
    directory.mkdir(exist_ok=True)
    (directory / "moebus.yaml").write_bytes(encode(config))
    (directory / "team.json").write_bytes(encode(template))
    async with open_services(directory / "moebus.yaml", directory / "data") as services:
        return services.config.endpoints, services.config.models, services.templates.get("team")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "  \r\n").rstrip().encode("utf-8-sig"),
    ],
)
async def test_bom_and_crlf_do_not_change_loaded_config(tmp_path, encode):
    baseline = await load_from_directory(tmp_path / "clean")
    assert baseline[2].judge_prompt == "Cite http://example.org // always"
    assert await load_from_directory(tmp_path / "saved", encode=encode) == baseline


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("tier: heavy", "teir: heavy", r"moebus.yaml:6: models\[0\].teir: .*did you mean 'tier'"),
        ("tier: heavy", "tier: huge", r"moebus.yaml:6: models\[0\].tier: .*'light'.*not 'huge'"),
        ("    tier", "\ttier", r"moebus.yaml: fix the syntax: line 6: [^\n]*$"),
        ("templates:", "models:", r'moebus.yaml: fix the syntax: line 7: found duplicate key "models"$'),
        ("tier: heavy", "tier: {{a: {b: 1}}}", r"moebus.yaml: fix the syntax: a mapping stands where a key"),
        ("model: big@lab", "model: big@lob", r"moebus.yaml: .*big@lob.*lab"),
        ("team: team.json", "team: tean.json", r"tean.json: No such file"),
        ("templates:", "default_template: teem\ntemplates:", r"default_template: 'teem' is not defined.*team"),
        ("kind: openai", "kind: openai, api_key_env: LAB_KEY", r"endpoints.lab.api_key_env: LAB_KEY is not set"),
        ("kind: openai", "kind: openai, api_key_env: lab_key", r"endpoints.lab.api_key_env: .* in upper case"),
        ("templates:", "kafka: broker.invalid:9092\ntemplates:", r"Set `redis` or MOEBUS_REDIS"),
        ("http://lab.invalid", "lab.invalid:1", r"moebus.yaml:3: endpoints.lab.url: .* starts with http:// or"),
        ("model: big@lab", "model: big", r"moebus.yaml:5: models\[0\].model: write model@endpoint$"),
        ("templates:", "mcp_servers: {1a: {command: x}}\ntemplates:", r"yaml:7: mcp_servers.1a: use a letter"),
        (
            'url: "http://lab.',
            'api_key_env: PATH, url: "http://a:b@lab.',
            r"lab: the login in `url` and the key",
        ),
        ('"judge_model"', '"judge_modle"', r"team.json: judge_modle: .*did you mean 'judge_model'"),
        ('"endpoint": "lab"', '"endpoint": "lob"', r"team.json: experts.general.models\[0\]: .*lab"),
        ('"big@lab",', '"big@lab"', r"team.json: fix the syntax: line 4"),
    ],
)
async def test_config_error_names_file_location_and_fix(tmp_path, original, replacement, message):
    assert original in CONFIG + TEMPLATE
    with pytest.raises(SetupError, match=message):
        await load_from_directory(
            tmp_path, CONFIG.replace(original, replacement), TEMPLATE.replace(original, replacement)
        )


@pytest.mark.parametrize(
    "config_text",
    [
        "endpoints: {lab: {kind: openai, api_key_env: sk_hush}}",
        "endpoints: {lab: {kind: openai, url: 'ann:hush@lab'}}",
        "endpoints: {lab: {kind: openai, url: 'http://ann:hush/1@lab'}}",
        "mcp_servers: {shop: {url: 'http://shop', api_key_env: hush}}",
        "kafka_sasl: {username: ann, password_env: hush}",
        "kafka: ann:hush@broker",
        "redis: 'redis:/:hush@store'",
        "redis: 'redis://:hush@store'\nredis: 'redis://:hush@other'",
        "redis: 'redis://:hush@store' [",
    ],
)
async def test_config_error_does_not_echo_secret(tmp_path, config_text):
    with pytest.raises(SetupError) as raised:
        await load_from_directory(tmp_path, config_text)
    assert "hush" not in str(raised.value)


def test_model_shorthand_and_yml_extension_are_accepted(tmp_path):
    (tmp_path / "moebus.yml").write_text("models: [big@lab]\nembedders: [vectors@lab]")
    config = load_config(find_config(None), {})
    assert [entry.model for entry in (*config.models, *config.embedders)] == ["big@lab", "vectors@lab"]


async def test_non_utf8_file_raises_error_naming_file(tmp_path):
    with pytest.raises(SetupError, match=r"moebus.yaml: .* Save the file as UTF-8"):
        await load_from_directory(tmp_path, encode=lambda text: text.encode("utf-16"))
    (tmp_path / ".env").write_text("A=1", encoding="utf-16")
    with pytest.raises(SetupError, match=r".env: .* Save the file as UTF-8"):
        Environment.read()


def test_dotenv_accepts_bom_and_crlf_and_process_environment_overrides_it(tmp_path, monkeypatch):
    (tmp_path / ".env").write_bytes('A=1\r\nexport B="two words"\r\nC=file\r\n'.encode("utf-8-sig"))
    monkeypatch.setenv("C", "shell")
    assert [Environment.read()[name] for name in "ABC"] == ["1", "two words", "shell"]
