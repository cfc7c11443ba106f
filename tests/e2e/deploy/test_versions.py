import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from moebus.local_stack import downloads
from tests.support.running import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_file_names_the_same_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert PROJECT["project"]["requires-python"] == f"=={version}.*"
    assert PROJECT["tool"]["ruff"]["target-version"] == "py" + version.replace(".", "")
    assert PROJECT["tool"]["mypy"]["python_version"] == version
    assert set(re.findall(r"FROM python:([\d.]+)", (ROOT / "Dockerfile").read_text())) == {version}


def test_lower_bounds_are_the_tested_versions():
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, PROJECT["project"]["dependencies"]):
        lower_bounds = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
        assert lower_bounds == [pinned[canonicalize_name(requirement.name)]], requirement


@pytest.mark.parametrize(("version", "is_fetched"), [("1.8.0_402", True), ("21.0.4", True), ("25.0.3", False)])
def test_java_on_path_is_used_from_version_25(tmp_path, monkeypatch, version, is_fetched):
    executable = tmp_path / "java"
    executable.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n")
    executable.chmod(0o755)
    (tmp_path / "java-25.done").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MOEBUS_CACHE_DIR", str(tmp_path))
    assert downloads.find_or_install_java() == str(tmp_path / "java-25/bin/java" if is_fetched else executable)
