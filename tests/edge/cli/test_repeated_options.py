import click
import pytest
from click.testing import CliRunner

from edge.cli.main import main


def list_options(command=main, path=()):
    yield from ((path, command, option) for option in command.params if isinstance(option, click.Option))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_options(subcommand, (*path, name))


def test_every_single_valued_option_is_rejected_by_name_when_repeated():
    checked = set()
    for path, _, option in list_options():
        name = option.opts[0]
        if option.secondary_opts:
            arguments = [name, *option.secondary_opts]
        elif not (option.is_flag or option.multiple):
            arguments = [name, "1", name, "2"]
        else:
            continue
        # With --help, a command that accepts the arguments exits with 0 instead of running.
        result = CliRunner().invoke(main, [*path, *arguments, "--help"])
        assert result.exit_code == 2, (path, name)
        assert name in result.stderr
        assert "is given 2 times" in result.stderr
        checked.add(" ".join([*path, name]))
    assert {"replay --model", "replay --template", "forget --owner", "keys create --rpm", "learn --wait"} <= checked


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        (["--owner", "a", "--owner=b"], "owner", ("a", "b")),
        (["--live", "--live"], "live", True),
        (["--model", "--model"], "model", "--model"),
    ],
)
def test_repeatable_options_flags_and_values_that_resemble_options_are_accepted(arguments, name, expected):
    assert main.commands["replay"].make_context("replay", arguments).params[name] == expected
