"""Provider discovery. No test starts a gateway with a hosted provider, so none is called."""

import pytest

from moebus.config.settings import Environment
from moebus.core.errors import SetupError
from moebus.providers.discovery.settings import describe_unused_providers, discover_providers
from tests.support.pipeline_config import build_chat_body
from tests.support.running import create_http_client
from tests.support.scripted import MockResponse

TAGS = [
    {"name": "big:cloud"},
    {"name": "mine:latest", "remote_host": "https://elsewhere.example"},
    {"name": "nomic-embed-text:latest"},
    {"name": "vectors:latest", "details": {"family": "nomic-bert"}},
    {"name": "qwen3:4b"},
    {"name": "gemma3:1b"},
]


@pytest.fixture
def ollama(upstream):
    upstream.pages["/api/tags"] = {"models": TAGS}
    return upstream.url


async def run_discovery(shell=None, dotenv=None):
    environment = Environment({"MOEBUS_DISCOVER": ""} | (shell or {}), dotenv)
    settings = await discover_providers(environment)
    return settings, [model.model for model in settings.models], list(describe_unused_providers(environment, settings))


async def test_first_local_chat_model_is_default_and_others_are_aliases(ollama):
    settings, models, notes = await run_discovery({"MOEBUS_DISCOVER": f" {ollama}/v1/ ,{ollama}"})
    assert (models, settings.aliases, notes) == (["qwen3:4b@ollama"], {"gemma3:1b": ["gemma3:1b@ollama"]}, [])
    assert (list(settings.endpoints), settings.routers) == (["ollama"], [])


@pytest.mark.parametrize(("owner", "name"), [("vllm", "vllm"), ("llamacpp", "llamacpp"), ("someone", "local")])
async def test_openai_compatible_server_is_named_after_its_kind(upstream, owner, name):
    upstream.pages["/v1/models"] = {"data": [{"id": "text-embedding"}, {"id": "m", "owned_by": owner}]}
    assert (await run_discovery({"MOEBUS_DISCOVER": upstream.url}))[1] == [f"m@{name}"]


@pytest.mark.parametrize(
    "page", [MockResponse(raw=[b"<html>"]), [1], {"models": 3, "data": "x"}, {"models": [{}], "data": [7]}]
)
async def test_non_model_server_is_ignored(upstream, page):
    upstream.pages = {"/api/tags": page, "/v1/models": page}
    assert (await run_discovery({"MOEBUS_DISCOVER": upstream.url}))[0].endpoints == {}


async def test_shell_key_is_unused_and_llm_order_is_suggested():
    shell = {"OPENAI_API_KEY": "made-up", "GEMINI_API_KEY": "made-up"}
    settings, _, notes = await run_discovery(shell)
    assert (settings.endpoints, settings.embedders) == ({}, [])
    assert (
        notes[1] == "OPENAI_API_KEY is set, but moebus sends nothing to openai. To use it, set LLM_ORDER=local,openai"
    )
    settings, models, _ = await run_discovery(shell | {"LLM_ORDER": "local,openai"})
    assert (list(settings.endpoints), models) == (["openai"], ["gpt-5.4-mini@openai"])


async def test_dotenv_providers_follow_local_provider(ollama):
    dotenv = {"GROQ_API_KEY": "k", "GEMINI_API_KEY": "k", "GEMINI_MODEL": "g", "OLLAMA_MODEL": "gemma3:1b"}
    settings, models, _ = await run_discovery({"OLLAMA_URL": ollama}, dotenv | {"ROUTER_GROQ_MODEL": "r"})
    assert models == ["gemma3:1b@ollama", "g@gemini", "openai/gpt-oss-120b@groq"]
    assert settings.routers == ["r@groq"]
    assert [embedder.model for embedder in settings.embedders] == [
        "nomic-embed-text@ollama",
        "gemini-embedding-001@gemini",
    ]


async def test_order_variables_accept_shortcuts_and_skip_keyless_providers(ollama):
    shell = {"OLLAMA_URL": ollama, "LLM_ORDER": "GR, cer ,o", "ROUTER_ORDER": "none", "EMBED_ORDER": "gem"}
    shell |= {"GROQ_API_KEY": "k", "GEMINI_API_KEY": "k", "EMBED_FALLBACK_MODEL": "e"}
    settings, models, notes = await run_discovery(shell)
    assert (models, settings.routers) == (["openai/gpt-oss-120b@groq", "qwen3:4b@ollama"], [])
    assert [embedder.model for embedder in settings.embedders] == ["e@gemini"]
    assert notes == ["cerebras is left out, because CEREBRAS_API_KEY is not set."]
    with pytest.raises(SetupError, match="LLM_ORDER: there is no provider 'grok'"):
        await run_discovery({"LLM_ORDER": "grok"})


async def test_provider_omitted_from_llm_order_is_not_a_router(ollama):
    settings, models, _ = await run_discovery({"OLLAMA_URL": ollama}, {"LLM_ORDER": "ollama", "GROQ_API_KEY": "k"})
    assert (models, settings.routers) == (["qwen3:4b@ollama"], [])


async def test_unreachable_ollama_keeps_its_priority(upstream):
    settings, models, _ = await run_discovery({"OLLAMA_URL": upstream.url}, {"GEMINI_API_KEY": "k"})
    assert (settings.embedders[0].model, models) == ("nomic-embed-text@ollama", ["gemini-3.1-flash-lite@gemini"])
    assert (await run_discovery({"OLLAMA_URL": upstream.url, "OLLAMA_MODEL": "m"}))[1] == ["m@ollama"]
    assert "no Ollama answered" in (await run_discovery({"OLLAMA_URL": upstream.url}))[2][0]


async def test_invalid_url_error_names_variable():
    with pytest.raises(SetupError, match="OLLAMA_URL"):
        await run_discovery({"OLLAMA_URL": "lab.invalid:port", "OLLAMA_MODEL": "m"})


async def test_unconfigured_server_responds_and_lists_data_destinations(ollama, upstream, spawn_process):
    server = spawn_process("serve", "--port", "0", MOEBUS_DISCOVER=ollama, GROQ_API_KEY="made-up").wait_until_ready()
    async with create_http_client(server.url) as http:
        for model in ("role:judge", "gemma3:1b"):
            assert (await http.post("/v1/chat/completions", json=build_chat_body("Hi", model))).status_code == 200
    assert upstream.models_called == ["qwen3:4b", "gemma3:1b"]
    destinations = server.output.partition("Data can go to:")[2]
    assert f"endpoint ollama: {ollama}" in destinations and "groq" not in destinations
    assert "set LLM_ORDER=local,groq" in server.output
