"""`moebus check`"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from edge.cli.options import CommonOptions, common_options

if TYPE_CHECKING:
    from moebus.providers.targets import Target
    from stages.runtime.services import Services


@click.command("check")
@click.option("--live", is_flag=True, help="Also send each model a few small requests, which a hosted one charges for.")
@click.option("--offline", is_flag=True, help="Leave out the test of the endpoints.")
@common_options
async def check_config(options: CommonOptions, live: bool, offline: bool) -> None:
    """Test the configuration and the endpoints, and explain which model each role gets."""
    from edge.app.services import open_services, read_config
    from edge.cli.data_destinations import describe_data_destinations
    from moebus.providers.discovery.settings import describe_unused_providers

    if live and offline:
        raise click.UsageError("Use --live or --offline, not both.")
    async with open_services(options.config_file, options.data_dir, starter=False) as services:
        click.echo(f"Read {options.config_file}." if options.config_file else "There is no moebus.yaml here.")
        click.echo("\n".join(describe_data_destinations(services)))
        file_config = read_config(options.config_file)
        if not file_config.endpoints:
            for note in describe_unused_providers(services.environment, services.config):
                click.echo(note)
        roles = (
            ["Roles:", *_describe_roles(services)]
            if services.registry.listed
            else ["No model is listed for the roles."]
        )
        click.echo("\n".join(["", *roles]))
        targets = _list_used_targets(services, file_config.aliases)
        failure_count = 0 if offline else await _check_endpoints(services, targets)
        failure_count += await _check_models(services, targets) if live else 0
    if not services.registry.providers:
        click.echo("\nNo model server was found, so `ask` and `serve` would run a very small starter model.")
    if failure_count:
        raise click.ClickException(f"The configuration is valid, but {failure_count} of the checks above failed.")
    click.echo("\nThe configuration is valid.")


def _describe_roles(services: Services) -> Iterator[str]:
    registry = services.registry
    for name, requirements in registry.get_roles().items():
        tags = f", tags {' '.join(requirements.tags)}" if requirements.tags else ""
        yield f"  {name} wants tier {requirements.tier}{tags} ({registry.get_role_source(name)})"
        for rank, target in enumerate(registry.resolve_role(name).targets, 1):
            missing_tags = [tag for tag in requirements.tags if tag not in target.spec.tags]
            tag_match = (
                f", lacks {' '.join(missing_tags)}" if missing_tags else ", has every tag" if requirements.tags else ""
            )
            yield f"    {rank}. {target.name}: tier {target.spec.tier}{tag_match}"


def _list_used_targets(services: Services, aliases: Iterable[str]) -> list[Target]:
    """Return every chat model that the configuration references."""
    registry = services.registry
    names = [*registry.listed, *aliases]
    for catalog in (services.templates, services.profiles):
        for entry in catalog.list_entries(None):
            # An entry saved through the API may reference an endpoint that has since been removed.
            registry.check_names(
                (f"{entry.name}: {field_path}", name) for field_path, name in entry.document.list_model_references()
            )
            names += [name for _, name in entry.document.list_model_references()]
    names += [name for tier in registry.settings.tiers.values() for name in tier]
    targets = [*(target for name in names for target in registry.resolve_route(name).targets), *registry.routers]
    return list({target.name: target for target in targets}.values())


async def _check_endpoints(services: Services, targets: list[Target]) -> int:
    from moebus.core.tasks import gather_or_cancel
    from moebus.providers.discovery.checks import check_endpoint

    providers = services.registry.providers.values()
    reports = await gather_or_cancel(*(check_endpoint(services.pool, provider, targets) for provider in providers))
    results = [result for report in reports for result in report]
    if results:
        click.echo("\nEndpoints:")
    for result in results:
        click.secho(f"  {result.subject}: {result.detail}", fg="red" if result.status == "FAIL" else None)
    return sum(result.status == "FAIL" for result in results)


async def _check_models(services: Services, targets: list[Target]) -> int:
    """Check one model at a time, so that a GPU loads each only once. Return the failure count."""
    from moebus.providers.discovery.checks import LIVE_CHECKS, check_model

    width = max((len(target.name) for target in targets), default=0) + 2
    click.echo("\n" + "".join(["model".ljust(width), *(name.ljust(12) for name in LIVE_CHECKS)]).rstrip())
    notes, failure_count = [], 0
    for target in targets:
        results = await check_model(services.pool, target)
        click.echo("".join([target.name.ljust(width), *(result.status.ljust(12) for result in results)]).rstrip())
        notes += [f"  {target.name}, {result.subject}: {result.detail}" for result in results if result.detail]
        failure_count += sum(result.status == "FAIL" for result in results)
    click.echo("\n".join(notes))
    return failure_count
