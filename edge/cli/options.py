"""Options and error handling shared by all commands."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import platformdirs


@dataclass(frozen=True)
class CommonOptions:
    config_file: Path | None
    data_dir: Path


def common_options(command: Callable[..., Any]) -> Callable[..., None]:
    """Add --config and --data-dir, which the command gets as its first argument. The command may be async."""

    @click.option("--config", type=Path, envvar="MOEBUS_CONFIG", metavar="FILE", help="[default: moebus.yaml, if any]")
    @click.option("--data-dir", type=Path, envvar="MOEBUS_DATA_DIR", metavar="DIR", help="Where moebus keeps its data.")
    @functools.wraps(command)
    def run_command(config: Path | None, data_dir: Path | None, **arguments: Any) -> None:
        import uvloop

        from moebus.config.settings import find_config
        from moebus.core.errors import MoebusError, SetupError
        from moebus.telemetry.logging import configure_logs

        configure_logs("warning")
        data_dir = (data_dir or platformdirs.user_data_path("moebus")).expanduser().resolve()
        options = CommonOptions(find_config(config and config.expanduser()), data_dir)
        try:
            if inspect.iscoroutinefunction(command):
                uvloop.run(command(options, **arguments))
            else:
                command(options, **arguments)
        except Exception as error:
            from bus.protocols import BusUnavailableError
            from moebus.store.protocols import StoreUnavailableError

            if isinstance(error, SetupError | MoebusError | BusUnavailableError | StoreUnavailableError):
                raise click.ClickException(str(error)) from None
            if isinstance(error, OSError) and error.filename:
                raise click.ClickException(f"{error.filename}: {error.strerror}.") from None
            raise

    return run_command
