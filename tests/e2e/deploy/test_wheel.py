import subprocess
import sys
import zipfile

from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES
from tests.support.running import ROOT, build_clean_environment, write_config

PACKAGES = ("bus", "edge", "moebus", "replay", "stages")


def test_wheel_contains_all_files_and_runs_outside_checkout(tmp_path, upstream):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    files = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert [path for path in files if not (tmp_path / "site" / path.relative_to(ROOT)).exists()] == []

    write_config(tmp_path, pipeline_config.build_config(upstream))
    environment = build_clean_environment(PYTHONPATH=str(tmp_path / "site"), MOEBUS_DATA_DIR=str(tmp_path / "data"))
    command = [sys.executable, "-P", "-m", "edge.cli", "ask", "--model", "solo", "What is the capital of France?"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout == REPLIES["general"] + "\n", result.stderr
