"""Topic classification with the real embedding model."""

import asyncio

import pytest

from moebus.classification import topic_classifier
from moebus.classification.heuristics import has_multiple_parts
from moebus.classification.topic_classifier import TopicClassifier, TopicPrediction
from moebus.config.template import CATEGORIES, Template, build_standard_template
from moebus.core.errors import MoebusError
from moebus.providers.local_embedder import LocalEmbedder
from tests.support import pipeline_config as support
from tests.support.real_servers import skip_unavailable
from tests.tools.support import build_minimal_context

POEM_PROMPT = "Write a poem about a tired lighthouse."
SQL_PROMPT = "Write a SQL query that counts orders per customer."
LEGAL_PROMPT = "Can my landlord evict me without a court order?"
BILLING_EXAMPLES = [
    "I was charged twice.",
    "Where is my invoice?",
    "Change my credit card",
    "I want a refund",
    "My payment failed",
]


class RecordingEmbedder(LocalEmbedder):
    def __init__(self):
        super().__init__()
        self.texts = []

    async def embed(self, texts):
        self.texts += texts
        return await super().embed(texts)


class InMemoryCallCache:
    def __init__(self):
        self.calls = {}

    async def get_or_execute_call(self, call_request, execute):
        return self.calls.get(call_request.id) or self.calls.setdefault(call_request.id, await execute())


@pytest.fixture
async def classifier():
    classifier = TopicClassifier(LocalEmbedder(), wait_s=None)
    async with classifier.lifespan():
        if not await classifier.wait_until_ready(build_standard_template()):
            skip_unavailable("The embedding model could not be fetched.")
        yield classifier


def build_template(*names, **examples):
    return Template(
        experts={name: {} for name in names} | {name: {"examples": texts} for name, texts in examples.items()}
    )


async def choose_category(classifier, template, question):
    return (await classifier.predict_topic(build_minimal_context(), template, question)).category


def test_every_standard_category_has_examples():
    assert {path.stem for path in topic_classifier.EXAMPLES_DIRECTORY.iterdir()} == {*CATEGORIES, "+unclear"}


async def test_simple_requests_are_classified_by_topic(classifier):
    expected = {
        "Solve 5x - 3 = 12.": "math",
        "Write a Java method that reverses a string.": "code_reviewer",
        "Al says that Bo lies, and Bo says that both lie. Who tells the truth?": "reasoning",
        "How do electrons form a chemical bond?": "science",
        SQL_PROMPT: "data_analysis",
        POEM_PROMPT: "creative_writing",
        "My Kubernetes deployment keeps restarting its pods.": "devops_sre",
        "How do attackers exploit an XSS vulnerability?": "security_analysis",
        "How do you say good night in Spanish?": "translation",
        LEGAL_PROMPT: "legal_advisor",
        "What are the symptoms of pneumonia?": "medical_consult",
        "What should I cook for dinner?": "general",
        "Who wrote Hamlet?": "general",
    }
    assert {text: await choose_category(classifier, build_standard_template(), text) for text in expected} == expected


async def test_unclear_requests_are_deferred_to_planner(classifier):
    for question in (
        "",
        "Please make that a bit shorter.",
        "Warum ist der Himmel blau?",
        "What do you see in this image?",
        f"{POEM_PROMPT} Then translate it into French.",
        f"{POEM_PROMPT} {'It stands by the sea. ' * 100}",
    ):
        assert await choose_category(classifier, build_standard_template(), question) is None, question


async def test_topic_without_expert_uses_fallback_category(classifier):
    template = build_template("general", "code_reviewer", "long_context", "tool_agent")
    questions = (SQL_PROMPT, LEGAL_PROMPT, "Summarise this whole report.")
    assert [await choose_category(classifier, template, text) for text in questions] == [
        "code_reviewer",
        "general",
        "general",
    ]
    no_general = build_template("math", "creative_writing")
    assert [await choose_category(classifier, no_general, text) for text in (POEM_PROMPT, LEGAL_PROMPT)] == [
        "creative_writing",
        None,
    ]


async def test_template_examples_train_classifier(classifier):
    billing_question = "Why was my card charged twice?"
    assert (
        await choose_category(
            classifier, build_template("general", "creative_writing", billing=BILLING_EXAMPLES), billing_question
        )
        == "billing"
    )
    assert (
        await choose_category(
            classifier, build_template("general", "creative_writing", billing=BILLING_EXAMPLES), POEM_PROMPT
        )
        == "creative_writing"
    )
    assert (
        await choose_category(classifier, build_template("general", math=BILLING_EXAMPLES), billing_question) == "math"
    )
    assert (
        await choose_category(
            classifier, build_template(billing=BILLING_EXAMPLES, shipping=["Where is my parcel?"]), billing_question
        )
        == "billing"
    )
    # The question may belong to the custom expert, which has too few examples to rule it out.
    assert await choose_category(classifier, build_template("general", billing=BILLING_EXAMPLES), LEGAL_PROMPT) is None
    assert await choose_category(classifier, build_template("general", "creative_writing", "poet"), POEM_PROMPT) is None


async def test_plan_stage_skips_planner_only_for_confident_choice(classifier, start_gateway, tuning):
    tuning["classifier_wait_s"] = 60  # the first request waits until the classifier is ready
    templates = {
        "team": support.build_template(),
        "custom": support.build_template(experts=support.build_template()["experts"] | {"poet": {}}),
    }
    gateway = await start_gateway(templates=templates)
    requests = [
        ("team", POEM_PROMPT),
        ("team", "Warum ist der Himmel am Tag blau?"),
        ("custom", POEM_PROMPT),
        ("custom", "写一首关于秋天的诗"),
    ]
    for name, question in [*requests, ("custom", "Hello!")]:
        (
            await gateway.http.post("/v1/chat/completions", json=support.build_chat_body(question, name))
        ).raise_for_status()
    plans = [event["trace"][-1]["decision"] for event in await gateway.read_events("plan.created")]
    assert [plan["chosen_by"] for plan in plans] == ["classifier", "planner", "planner", "planner", "rule"]
    assert [task["category"] for task in plans[0]["tasks"]] == ["creative_writing"]


async def test_question_with_cached_embedding_is_classified_in_classify_stage(classifier, start_gateway):
    gateway = await start_gateway(templates={"team": support.build_template()})
    services = gateway.edge.services
    await services.classifier.wait_until_ready(services.templates.get("team"))
    await services.embedder.embed_query(POEM_PROMPT)
    (
        await gateway.http.post("/v1/chat/completions", json=support.build_chat_body(POEM_PROMPT, "team"))
    ).raise_for_status()
    (event,) = await gateway.read_events("plan.created")
    stages = [step["stage"] for step in event["trace"] for call in step["calls"] if call["name"] == "classifier"]
    assert (stages, event["trace"][-1]["decision"]["chosen_by"]) == (["classify"], "classifier")


async def test_replay_reuses_recorded_classification(classifier):
    call_cache, cold_classifier = InMemoryCallCache(), TopicClassifier(LocalEmbedder(), wait_s=0)
    async with cold_classifier.lifespan():
        assert (
            await cold_classifier.predict_topic(
                build_minimal_context(call_cache), build_standard_template(), POEM_PROMPT
            )
            == TopicPrediction()
        )
        confident_choice = await classifier.predict_topic(
            build_minimal_context(call_cache), build_standard_template(), LEGAL_PROMPT
        )
        changed_template = build_standard_template().model_copy(update={"judge_prompt": "Be brief."})
        assert (
            await classifier.predict_topic(build_minimal_context(call_cache), changed_template, POEM_PROMPT)
            == TopicPrediction()
        )
        assert (
            await cold_classifier.predict_topic(build_minimal_context(call_cache), changed_template, LEGAL_PROMPT)
            == confident_choice
        )
    assert (
        confident_choice.category == "legal_advisor"
        and topic_classifier.MIN_PROBABILITY <= confident_choice.probability <= 1
    )


async def test_builtin_vectors_are_cached_on_disk_until_examples_change(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(topic_classifier, "EXAMPLES_DIRECTORY", tmp_path)
    monkeypatch.setattr(topic_classifier, "get_cache_dir", lambda: tmp_path)

    async def collect_embedded_texts():
        embedder = RecordingEmbedder()
        assert await TopicClassifier(embedder, wait_s=3).wait_until_ready(
            build_template("general", billing=["private"])
        )
        return embedder.texts

    (tmp_path / "general.txt").write_text("Hello\n")
    assert [await collect_embedded_texts(), await collect_embedded_texts()] == [["private", "Hello"], ["private"]]
    (tmp_path / "general.txt").write_text("Goodbye\n")
    assert await collect_embedded_texts() == ["private", "Goodbye"]
    (cache_file,) = (tmp_path / "classifier").iterdir()
    cache_file.write_bytes(cache_file.read_bytes()[:200])
    assert await collect_embedded_texts() == ["private", "Goodbye"]
    monkeypatch.setattr(
        topic_classifier, "get_cache_dir", lambda: cache_file
    )  # a file, so the cache directory cannot be created
    assert await collect_embedded_texts() == ["private", "Goodbye"]


async def test_classifier_defers_while_model_is_unavailable_and_recovers(classifier):
    class UnavailableEmbedder(LocalEmbedder):
        down = True

        async def embed(self, texts):
            if self.down:
                raise MoebusError("unavailable", "No model.")
            return await super().embed(texts)

    embedder = UnavailableEmbedder()
    classifier = TopicClassifier(embedder, wait_s=3)
    assert await choose_category(classifier, build_standard_template(), POEM_PROMPT) is None
    embedder.down = False
    assert await choose_category(classifier, build_standard_template(), POEM_PROMPT) == "creative_writing"


async def test_planner_is_used_while_classifier_is_not_ready(start_gateway, tuning, monkeypatch):
    tuning["classifier_wait_s"] = 0
    monkeypatch.setattr(TopicClassifier, "_fit_model", lambda *_: asyncio.Event().wait())
    gateway = await start_gateway(templates={"team": support.build_template()})
    (await gateway.http.post("/v1/chat/completions", json=support.build_chat_body(POEM_PROMPT))).raise_for_status()
    assert [event["trace"][-1]["decision"]["chosen_by"] for event in await gateway.read_events("plan.created")] == [
        "planner"
    ]


async def test_model_download_blocks_neither_request_nor_shutdown():
    class DownloadingEmbedder:
        async def embed(self, texts):
            await asyncio.Event().wait()

        embed_if_ready = embed

    classifier, initial_tasks = TopicClassifier(DownloadingEmbedder(), wait_s=0.01), asyncio.all_tasks()
    async with classifier.lifespan():
        classifier.warm_up(build_standard_template())
        assert (
            await classifier.predict_topic(build_minimal_context(), build_standard_template(), POEM_PROMPT)
            == TopicPrediction()
        )
    assert asyncio.all_tasks() == initial_tasks


@pytest.mark.parametrize(
    "text",
    [
        "Explain why the sky is blue, and then write a short poem about it.",
        "what causes gout and can I eat fish",
        "Who was Euler? What is 2 + 2?",
        "1. Solve x + 1 = 2\r\n2. Name a river",
        "Write a function for the mean and a haiku about it.",
        "Explain entropy, write a poem on it.",
        "Summarise this. " + "Some words. " * 10_000 + "Also translate it.",
    ],
    ids=lambda text: text[:30],
)
def test_multi_part_request_is_detected(text):
    assert has_multiple_parts(text)


@pytest.mark.parametrize(
    "text",
    [
        "What is the difference between salt and sugar?",
        "Tom has 3 apples and Ann has 4. How many have they? Show your working.",
        "Write a story about a cat and a dog. Make it funny.",
        'Translate "Who are you? What do you want?" into French.',
        "Fix this:\n```\nfind(x)\nlist = a ? b : c?\nwrite it\n```",
        "Which is larger, 3/4 or 4/5? Why?",
    ],
)
def test_single_part_request_is_not_multi_part(text):
    assert not has_multiple_parts(text)
