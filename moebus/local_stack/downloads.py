"""Find a program on PATH, or download it into the user's cache directory."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock

from moebus.core.errors import SetupError

# HF_HUB_ETAG_TIMEOUT is often set very high to disable it, and the hub's HTTP client overflows above 24 days.
MAX_HUB_TIMEOUT_S = 24 * 3600
JAVA_VERSION = 25
JAVA_SPEC = f"openjdk {JAVA_VERSION}.*"
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


class FetchError(SetupError):
    """A download failed."""


def get_cache_dir() -> Path:
    return Path(os.environ.get("MOEBUS_CACHE_DIR") or platformdirs.user_cache_path("moebus"))


def print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fetch_once(name: str, fetch: Callable[[Path], object]) -> Path:
    """Return the cache directory `name`, calling `fetch` to fill it once. An interrupted fetch is repeated."""
    directory, marker = get_cache_dir() / name, get_cache_dir() / f"{name}.done"
    if not marker.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(get_cache_dir() / f"{name}.lock"):
            if not marker.exists():
                print_status(f"Fetching {name} into {directory}")
                shutil.rmtree(directory, ignore_errors=True)
                fetch(directory)
                marker.touch()
    return directory


def download_model_files(repository: str, patterns: Sequence[str], directory: Path) -> None:
    """Download the files of a Hugging Face repository that match `patterns`."""
    from huggingface_hub import constants, snapshot_download

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_S)
    snapshot_download(repository, allow_patterns=list(patterns), local_dir=directory)


def find_or_install_program(name: str, *specs: str) -> str:
    """Return the path of the program `name`. `specs` are the conda-forge packages that provide it."""
    if executable := shutil.which(name):
        return executable
    return str(fetch_once(name, lambda prefix: asyncio.run(_install_packages(specs, prefix))) / "bin" / name)


def find_or_install_java() -> str:
    """Return the `java` on PATH, or install one if that is missing or older than JAVA_VERSION."""
    if (executable := shutil.which("java")) and _read_java_version(executable) >= JAVA_VERSION:
        return executable
    prefix = fetch_once(f"java-{JAVA_VERSION}", lambda prefix: asyncio.run(_install_packages((JAVA_SPEC,), prefix)))
    return str(prefix / "bin" / "java")


def _read_java_version(executable: str) -> int:
    output = subprocess.run([executable, "-version"], capture_output=True, text=True).stderr
    return int(match[1]) if (match := re.search(r'version "(\d+)', output)) else 0


def fetch_jars(name: str, *artifacts: str) -> str:
    """A class path for `group:artifact:version` coordinates. Maven resolves them, so the user's mirrors apply."""

    def run_maven(directory: Path) -> None:
        directory.mkdir()
        dependency = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        dependencies = "".join(dependency.format(*artifact.split(":")) for artifact in artifacts)
        (directory / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>moebus</groupId><artifactId>stack</artifactId>"
            f"<version>1</version><dependencies>{dependencies}</dependencies></project>"
        )
        maven = find_or_install_program("mvn", "maven", JAVA_SPEC)
        command = [maven, "-B", "-q", COPY_DEPENDENCIES, "-DincludeScope=runtime", "-DoutputDirectory=lib"]
        path = os.pathsep.join([str(Path(find_or_install_java()).parent), os.environ.get("PATH", "")])
        result = subprocess.run(
            command, cwd=directory, env={**os.environ, "PATH": path}, capture_output=True, text=True
        )
        if result.returncode:
            raise FetchError(f"Maven could not fetch {name}:\n{(result.stdout + result.stderr)[-1000:]}")

    return str(fetch_once(name, run_maven) / "lib" / "*")


async def _install_packages(specs: tuple[str, ...], prefix: Path) -> None:
    import rattler

    downloads = get_cache_dir() / "conda"
    try:
        gateway = rattler.Gateway(cache_dir=downloads / "index")
        records = await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty())
    except Exception as error:  # rattler's errors share no base class
        raise FetchError(f"Could not fetch {specs[0]} from conda-forge: {error}. Install it on PATH.") from error
