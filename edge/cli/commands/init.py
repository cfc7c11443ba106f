"""`moebus init`"""

import click

from edge.cli.options import CommonOptions, common_options

HEADER = "# moebus's configuration. `moebus check` tests it.\n"
EXAMPLE_CONFIG = {
    "endpoints": {"local": {"kind": "ollama", "url": "http://127.0.0.1:11434"}},
    "models": [{"model": "qwen3:4b@local"}],
}
TEMPLATE_FILE = "templates/team.yaml"
TEMPLATE_HEADER = """\
# An expert that names no model picks from those of the configuration. To choose for one:
#   math:
#     system_prompt: Show your steps.
#     models: [{model: small@local, role: primary}, {model: big@local, role: fallback}]
experts:
"""


@click.command("init")
@common_options
async def init_config(options: CommonOptions) -> None:
    """Write moebus.yaml and a template, from the model servers that are running."""
    from ruamel.yaml import YAML

    from moebus.config.settings import DEFAULT_CONFIG_FILE, Environment
    from moebus.config.template import CATEGORIES
    from moebus.providers.discovery.settings import discover_providers, find_unused_keys

    path = options.config_file or DEFAULT_CONFIG_FILE
    template = path.parent / TEMPLATE_FILE
    for existing in (path, template):
        if existing.exists():
            raise click.ClickException(f"{existing} is already there. Edit it, or move it away first.")
    environment = Environment.read()
    settings = await discover_providers(environment)
    discovered = settings.model_dump(mode="json", exclude_defaults=True) if settings.models else {}
    template.parent.mkdir(parents=True, exist_ok=True)
    template.write_text(
        TEMPLATE_HEADER + "".join(f"  {name}: {{}}  # {description}\n" for name, description in CATEGORIES.items())
    )
    with path.open("w", encoding="utf-8") as file:
        file.write(HEADER)
        YAML().dump({**(discovered or EXAMPLE_CONFIG), "templates": {"team": TEMPLATE_FILE}}, file)
    click.echo(f"Wrote {path} and {template}.")
    for kind, key in find_unused_keys(environment, settings).items():
        click.echo(f"{key} is set. To use it, add `{kind}: {{kind: {kind}}}` to the endpoints, and list a model.")
    if not discovered:
        click.echo("No model server was found, so the endpoint and the model in it are examples. Put yours there.")
        click.echo(f"Until then `moebus ask` will fail. Delete {path} to go back to the starter model.")
