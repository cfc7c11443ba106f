import genai_prices
import pytest

from moebus.config.providers import Endpoint, Model
from moebus.core.response import Usage
from moebus.providers.prices import compute_cost, estimate_partial_usage
from moebus.providers.targets import make_provider, make_target
from tests.providers.support import build_request


def build_target(kind, model, **spec):
    provider = make_provider("lab", Endpoint(kind=kind, url="http://lab/v1"), {})
    return make_target(model, provider, Model(model=f"{model}@lab", **spec))


@pytest.mark.parametrize(
    ("kind", "model", "spec", "usd"),
    [
        ("openai", "m", {"price": {"input": 2, "output": 10, "cache_read": 1}}, 0.0025),
        ("anthropic", "claude-haiku-4-5", {}, 0.00105),
        ("groq", "not-in-any-list", {}, None),
        ("openai", "m", {}, None),
        ("ollama", "m", {}, 0),
        ("ollama", "m:cloud", {}, None),
        ("openrouter", "m:free", {}, 0),
    ],
)
def test_price_is_configured_listed_or_unknown(kind, model, spec, usd):
    assert compute_cost(build_target(kind, model, **spec), Usage(1000, 100, 500)) == pytest.approx(usd)


@pytest.mark.parametrize("tokens", [0, 200_000, 200_001])
def test_long_prompt_uses_higher_price_tier(tokens):
    usage = genai_prices.Usage(input_tokens=tokens, output_tokens=1000)
    expected = genai_prices.calc_price(usage, "gemini-2.5-pro", provider_id="google").total_price
    assert compute_cost(build_target("gemini", "gemini-2.5-pro"), Usage(tokens, 1000)) == pytest.approx(float(expected))


@pytest.mark.parametrize(("chars", "max_tokens", "output"), [(400, None, 100), (0, None, 500), (0, 64, 64)])
def test_interrupted_call_usage_is_estimated_from_output_or_duration(chars, max_tokens, output):
    assert estimate_partial_usage(build_request(max_tokens=max_tokens), chars, seconds=10).output_tokens == output
