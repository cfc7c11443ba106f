"""Reject a single-valued option that is given twice. Click would keep the last value and drop the others."""

import click


def reject_repeated_options(command: click.Command) -> None:
    """Apply the check to `command` and to all of its subcommands."""
    parse_args = command.parse_args

    def parse_args_strictly(ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            _check_repetitions(command, ctx, args)
        return parse_args(ctx, args)

    command.parse_args = parse_args_strictly  # type: ignore[method-assign]
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            reject_repeated_options(subcommand)


def _check_repetitions(command: click.Command, ctx: click.Context, args: list[str]) -> None:
    _, _, occurrences = command.make_parser(ctx).parse_args(list(args))
    for option in occurrences:
        if not isinstance(option, click.Option) or occurrences.count(option) == 1:
            continue
        # A repeated plain flag loses nothing, unlike a pair such as --wait and --no-wait.
        if option.multiple or option.count or (option.is_flag and not option.secondary_opts):
            continue
        name = " / ".join([max(option.opts, key=len), *option.secondary_opts])
        raise click.UsageError(f"{name} is given {occurrences.count(option)} times, but takes one value.", ctx)
