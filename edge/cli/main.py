"""The `moebus` command. Each command's module imports the heavy parts only when it runs, so `--help` is instant."""

import inspect

import click

from edge.cli.commands import (
    ask,
    check,
    dead_letters,
    forget,
    init,
    keys,
    learn,
    load,
    rebuild,
    replay,
    serve,
    stack,
    status,
    submit,
)
from edge.cli.repeated_options import reject_repeated_options
from moebus import __version__


class OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=OrderedGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="moebus")
def main() -> None:
    """A team of language models behind one OpenAI- and Anthropic-compatible address."""


for command in (
    ask.ask_question,
    serve.serve_all,
    serve.serve_edge,
    serve.serve_stages,
    init.init_config,
    check.check_config,
    stack.stack_group,
    submit.submit_batch,
    status.show_status,
    dead_letters.manage_dead_letters,
    replay.replay_requests,
    load.generate_load,
    learn.ingest_files,
    forget.delete_memory,
    rebuild.rebuild_memory,
    keys.keys_group,
):
    command.short_help = inspect.cleandoc(command.help or "").partition("\n\n")[0]  # click would truncate it
    reject_repeated_options(command)
    main.add_command(command)
