"""Build and start the services that the stages and the routes share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from edge.app.backends import open_store
from moebus.agents.service import AgentServices
from moebus.auth.api_keys import ApiKeyStore
from moebus.auth.budgets import BudgetTracker
from moebus.classification.topic_classifier import TopicClassifier
from moebus.config.profile import Profile
from moebus.config.providers import Endpoint, Model, ProviderSettings
from moebus.config.settings import Config, Environment, load_config
from moebus.config.template import Template, build_standard_template
from moebus.core.errors import SetupError, build_field_error
from moebus.local_stack.downloads import print_status
from moebus.memory.service import MemoryService
from moebus.providers.discovery.settings import describe_unused_providers, discover_providers
from moebus.providers.embedding import EmbeddingService
from moebus.providers.gateway import ModelGateway
from moebus.providers.local_embedder import LocalEmbedder
from moebus.providers.registry import ModelRegistry
from moebus.store.catalog import Catalog
from moebus.store.protocols import KeyValueStore
from moebus.tools.registry import ToolRegistry
from stages.runtime.model_resolution import BUILT_IN_TEMPLATE
from stages.runtime.services import Services

STARTER_NOTICE = """\
No model server was found, so moebus runs {model}, a very small model that is often wrong.
For better answers, start Ollama, vLLM or llama.cpp, or name your models in moebus.yaml (see `moebus init`)."""


def read_config(config_file: Path | None) -> Config:
    return load_config(config_file, Environment.read())


@asynccontextmanager
async def open_services(
    config_file: Path | None,
    data_dir: Path,
    *,
    starter: bool = True,
    read_only_wrapper: Callable[[KeyValueStore], KeyValueStore] | None = None,
) -> AsyncIterator[Services]:
    """With no `config_file`, discover models, and with `starter` run a small one if there are none.

    `read_only_wrapper` wraps the store of a process that must not write to it, such as a replay.
    """
    environment = Environment.read()
    config = load_config(config_file, environment)
    async with AsyncExitStack() as stack:
        if not config.endpoints:
            discovered = await discover_providers(environment, probe=config_file is None)
            for notice in describe_unused_providers(environment, discovered) if starter else ():
                print_status(notice)
            if starter and not discovered.models and config_file is None:
                discovered = await stack.enter_async_context(_run_starter_model(discovered, data_dir, environment))
            config = config.model_copy(
                update={key: value for key, value in discovered if key not in config.model_fields_set}
            )
        store = await stack.enter_async_context(open_store(config, data_dir))
        if read_only_wrapper:
            store, config = read_only_wrapper(store), _build_replay_config(config)
        try:
            registry = await stack.enter_async_context(ModelRegistry(config, environment, store).lifespan())
            templates, profiles = _create_catalogs(config, registry, store)
            gateway, embedder = ModelGateway(registry, store), LocalEmbedder()
            embedders = EmbeddingService(registry, gateway, embedder)
        except SetupError as error:
            raise SetupError(f"{config_file or 'environment'}: {error}") from None
        classifier = TopicClassifier(embedder, None if read_only_wrapper else config.tuning.classifier_wait_s)
        memory = MemoryService(config, store, data_dir, embedder, environment, read_only=bool(read_only_wrapper))
        tools, agents = ToolRegistry(config, environment), AgentServices(config, store)
        keys, budgets = ApiKeyStore(store), BudgetTracker(store)
        for component in (keys, budgets, gateway, templates, profiles, memory, classifier, tools, agents):
            await stack.enter_async_context(component.lifespan())
        yield Services(
            config,
            environment,
            data_dir,
            store,
            registry,
            gateway,
            templates,
            profiles,
            embedder,
            embedders,
            classifier,
            memory,
            tools,
            agents,
            keys,
            budgets,
        )


def _build_replay_config(config: Config) -> Config:
    """A replay loses no retrieved context or retry to a timeout, and submits no reply for review."""
    graph = config.graph.model_copy(update={"timeout_s": config.request_timeout_s})
    tuning = config.tuning.model_copy(update={"tool_retry_margin_s": 0})
    return config.model_copy(update={"graph": graph, "tuning": tuning, "endings_retention_days": 0})


def _create_catalogs(
    config: Config, registry: ModelRegistry, store: KeyValueStore
) -> tuple[Catalog[Template], Catalog[Profile]]:
    configured = config.templates or {BUILT_IN_TEMPLATE: build_standard_template()}
    templates = Catalog(
        Template, configured, store, lambda template: registry.check_names(template.list_model_references())
    )

    def check_profile(profile: Profile) -> None:
        registry.check_names(profile.list_model_references())
        template_names = [entry.name for entry in templates.list_entries(None)]
        if profile.expert_template_id not in (None, *template_names):
            raise build_field_error("expert_template_id", f"there is no template '{profile.expert_template_id}'")

    for key, name, choices in (
        ("default_template", config.default_template, configured),
        ("default_profile", config.default_profile, config.profiles),
    ):
        if name and name not in choices:
            raise SetupError(f"{key}: '{name}' is not defined. Use one of: {', '.join(choices) or 'none is defined'}.")
    return templates, Catalog(Profile, config.profiles, store, check_profile)


@asynccontextmanager
async def _run_starter_model(
    discovered: ProviderSettings, data_dir: Path, environment: Environment
) -> AsyncIterator[ProviderSettings]:
    from moebus.local_stack.starter_model import run_starter_model

    starter_context = run_starter_model(data_dir / "starter", environment.get("MOEBUS_STARTER"))
    url, model = await asyncio.to_thread(starter_context.__enter__)
    try:
        print_status(STARTER_NOTICE.format(model=model))
        endpoints = discovered.endpoints | {"starter": Endpoint(kind="ollama", url=url)}
        yield discovered.model_copy(update={"endpoints": endpoints, "models": [Model(model=f"{model}@starter")]})
    finally:
        starter_context.__exit__(None, None, None)
