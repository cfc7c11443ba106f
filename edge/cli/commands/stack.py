"""`moebus stack`"""

import click

from edge.cli.options import CommonOptions, common_options


@click.group("stack")
def stack_group() -> None:
    """Run Kafka, Valkey, Chroma and Neo4j on loopback, without Docker."""


@stack_group.command("up")
@common_options
def start_stack(options: CommonOptions) -> None:
    """Fetch and start the servers. They run until `moebus stack down`."""
    import asyncio
    import shlex

    from moebus.local_stack.stack import LocalStack

    servers = LocalStack(options.data_dir)
    asyncio.run(_prepare_graph(servers.start_servers()["neo4j"]))
    click.echo(f"The servers are ready. To use them:\n  set -a; . {shlex.quote(str(servers.env_file))}; set +a")


async def _prepare_graph(address: str) -> None:
    """The first query creates the indexes, and is so slow that `moebus status` would report Neo4j as down."""
    from moebus.memory.errors import MemoryUnavailableError
    from moebus.memory.graph.neo4j import Neo4jGraphStore

    graph = Neo4jGraphStore(address, None, {})
    try:
        await graph.find_nonempty_origins([""])
    except MemoryUnavailableError as error:
        raise click.ClickException(str(error)) from None
    finally:
        await graph.close()


@stack_group.command("down")
@common_options
def stop_stack(options: CommonOptions) -> None:
    """Stop the servers. Their data stays."""
    from moebus.local_stack.stack import LocalStack

    LocalStack(options.data_dir).stop_servers()
    click.echo("The servers are stopped. In a shell that has read stack.env, unset its MOEBUS_ variables.")


@stack_group.command("status")
@common_options
def show_status(options: CommonOptions) -> None:
    """Show which servers are running. The exit status is 1 unless all are."""
    from moebus.local_stack.servers import SERVER_FACTORIES
    from moebus.local_stack.stack import LocalStack

    processes = {name: LocalStack(options.data_dir).find_process(name) for name in SERVER_FACTORIES}
    for name, process in processes.items():
        click.echo(f"{name:7} {f'running, process {process.pid}' if process else 'stopped'}")
    raise SystemExit(0 if all(processes.values()) else 1)
