"""A small model under a private Ollama, for a machine that has no model server."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from moebus.core.errors import SetupError
from moebus.local_stack.downloads import (
    FetchError,
    download_model_files,
    find_or_install_program,
    get_cache_dir,
    print_status,
)
from moebus.local_stack.process import HOST, LocalServer, find_free_port

SAFETENSORS = ("*.safetensors", "config.json", "generation_config.json", "token*.json", "special_tokens_map.json")

# Every starter uses the ChatML format. Small models may never stop generating, so `num_predict` limits the length.
MODELFILE = '''\
FROM {source}
TEMPLATE """{{{{- range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER temperature 0.2
PARAMETER num_predict 1024
'''


@dataclass(frozen=True)
class StarterModel:
    name: str
    repository: str
    size: str
    gguf: str | None = None


# In order of preference. All are Apache-2.0, and fast enough on a laptop's CPU.
STARTER_MODELS = (
    StarterModel("qwen2.5-1.5b", "Qwen/Qwen2.5-1.5B-Instruct-GGUF", "1.1 GB", "qwen2.5-1.5b-instruct-q4_k_m.gguf"),
    StarterModel("smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct", "720 MB"),
    StarterModel("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "270 MB"),
)


@contextmanager
def run_starter_model(directory: Path, requested: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield Ollama's URL and the model's name. Only the first run needs the network."""
    starters = [starter for starter in STARTER_MODELS if requested in (None, starter.name)]
    if not starters:
        raise SetupError(f"MOEBUS_STARTER: use one of {', '.join(s.name for s in STARTER_MODELS)}, not '{requested}'.")
    ollama, port, home = (
        find_or_install_program("ollama", "ollama * cpu*"),
        find_free_port(),
        get_cache_dir() / "starter",
    )
    for path in (directory, home):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    environment = {
        "HOME": str(home),
        "OLLAMA_HOST": f"{HOST}:{port}",
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",  # another process may have an import in progress
    }
    server = LocalServer("Ollama", [ollama, "serve"], directory, port, f"http://{HOST}:{port}", environment)
    server.start()
    try:
        server.wait_until_ready()
        with FileLock(home / "import.lock"):
            name = next((s.name for s in starters if (home / s.name).exists()), None) or _import_first_available(
                starters, server
            )
            (home / name).touch()
        yield server.address, name
    finally:
        server.stop()


def _import_first_available(starters: list[StarterModel], ollama: LocalServer) -> str:
    for starter in starters:
        print_status(f"Fetching the starter model {starter.repository} ({starter.size})")
        with tempfile.TemporaryDirectory(dir=get_cache_dir()) as temp_dir:
            files = [starter.gguf] if starter.gguf else SAFETENSORS
            try:
                download_model_files(starter.repository, files, Path(temp_dir))
            except Exception as error:  # noqa: BLE001 - the hub's client also raises its HTTP library's errors
                print_status(f"Download from Hugging Face failed: {str(error).strip().splitlines()[0]}")
                continue
            Path(temp_dir, "Modelfile").write_text(
                MODELFILE.format(source=f"./{starter.gguf}" if starter.gguf else ".")
            )
            command = [ollama.command[0], "create", starter.name]
            result = subprocess.run(command, cwd=temp_dir, env=os.environ | ollama.environment, capture_output=True)
        if result.returncode == 0:
            return starter.name
        print_status(f"Ollama could not import it: {result.stderr.decode(errors='replace').strip().splitlines()[-1]}")
    raise FetchError("No starter model could be fetched. Start a model server, or name one in moebus.yaml.")
