"""Have real coding agents each finish a task through moebus. docs/clients.md says how to install them.

    python -m scripts.real_clients /tmp/clients

The task is to read a file, run a command and report both results. The model is a script that knows neither result,
so they reach the report only through the client. Each client gets an empty home directory and a dummy key.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import yaml

from tests.support.running import ROOT, MoebusProcess, write_config
from tests.support.scripted import MockModelServer, MockResponse

TASK = "Read note.txt, run sh sum.sh, and report what you found."
KEY = "made-up-key"
TIMEOUT_S = 120
MAX_REQUESTS = 12
CONTEXT_OVERFLOW_MESSAGE = "This model's maximum context length is 131072 tokens. However, you requested 140000 tokens."
SUMMARY_REQUEST_PATTERN = re.compile("Do NOT call any tools|CONTEXT CHECKPOINT COMPACTION")


def read_docs_example(heading, url):
    """Return the first example under `heading` in docs/clients.md, with its address replaced by `url`."""
    section = (ROOT / "docs/clients.md").read_text().split(f"# {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1].replace("http://127.0.0.1:8107", url)


def configure_claude(url, home):
    command = f"{read_docs_example('Claude Code', url).strip()} -p '{TASK}' --allowedTools 'Read,Bash(sh sum.sh)'"
    opt_outs = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY")
    return command, dict.fromkeys(opt_outs, "1")


def configure_codex(url, home):
    opt_outs = ("check_for_update_on_startup", "analytics.enabled", "feedback.enabled", "features.plugins")
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        "".join(f"{name} = false\n" for name in opt_outs) + read_docs_example("Codex", url)
    )
    return f"codex exec --skip-git-repo-check '{TASK}'", {}


def configure_opencode(url, home):
    opt_outs = {"autoupdate": False, "share": "disabled", "enabled_providers": ["moebus"]}
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")}
    environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(json.loads(read_docs_example("OpenCode", url)) | opt_outs)
    return f"opencode run '{TASK}'", environment | {"npm_config_offline": "true"}


def configure_continue(url, home):
    """Continue's command line."""
    (home / "config.yaml").write_text(read_docs_example("Continue", url).replace("YOUR_KEY", KEY))
    opt_outs = {"CONTINUE_METRICS_ENABLED": "0", "CONTINUE_ALLOW_ANONYMOUS_TELEMETRY": "0"}
    return f"cn --config ~/config.yaml --allow Bash -p '{TASK}'", opt_outs


def configure_aider(url, home):
    """Aider offers the model no tools, so a start-up script adds the file and runs the command."""
    (home / "start").write_text("/read-only note.txt\n/run sh sum.sh\n")
    (home / ".aider.model.metadata.json").write_text('{"openai/coder": {"max_input_tokens": 131072}}')
    opt_outs = "--no-git --no-analytics --no-check-update --no-show-release-notes --no-show-model-warnings --no-pretty"
    command = f"yes | {read_docs_example('Aider', url).strip()} {opt_outs} --load ~/start --message '{TASK}'"
    return command, {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "COLUMNS": "200"}


# Each client's configuration function, and the model scenarios to run it with.
CLIENTS = {
    "claude": (configure_claude, ("valid", "malformed", "overflow")),
    "codex": (configure_codex, ("valid", "malformed", "overflow")),
    "opencode": (configure_opencode, ("valid", "malformed", "overflow")),
    "cn": (configure_continue, ("valid", "malformed")),
    "aider": (configure_aider, ("valid",)),
}


def build_tool_calls(client, project):
    """Return the read call and the run call, in the tool names of `client`."""
    note = str(project / "note.txt")
    return {
        "claude": [("Read", {"file_path": note}), ("Bash", {"command": "sh sum.sh"})],
        "codex": [("exec_command", {"cmd": "cat note.txt"}), ("exec_command", {"cmd": "sh sum.sh"})],
        "opencode": [("read", {"filePath": note}), ("bash", {"command": "sh sum.sh", "description": "Add up"})],
        "cn": [("Read", {"filepath": note}), ("Bash", {"command": "sh sum.sh"})],
        "aider": [None, None],
    }[client]


def build_responder(upstream, read, run, scenario):
    """In the "malformed" scenario, the model writes its first call as markup, and only announces its second.

    In the "overflow" scenario, the second result exceeds the context window until the client requests a summary.
    """

    def build_response(request):
        if len(upstream.requests) > MAX_REQUESTS:
            return "The client is going round in circles."
        word, total = re.search(r"word-\w+", request.text), re.search(r"total-\d+", request.text)
        if read and (not request.body.get("tools") or SUMMARY_REQUEST_PATTERN.search(request.text)):
            return f"Summary-so-far: {word[0]} {total[0] if total else ''}" if word else "A small task"
        if total and scenario == "overflow" and "Summary-so-far" not in request.text:
            return MockResponse(CONTEXT_OVERFLOW_MESSAGE, status=400)
        if word and total:
            return MockResponse(f"The note says {word[0]}, and the script printed {total[0]}.", "Both results are in.")
        if not word and scenario == "malformed":
            arguments = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in read[1].items())
            return f"First the note.\n<tool_call>\n<function={read[0]}>\n{arguments}</function>\n</tool_call>"
        if word and scenario == "malformed" and "called no tool" not in request.text:
            return "I have the note. Let me now run the script."
        return (
            MockResponse("On it.", "One step at a time.", calls=[run if word else read])
            if read
            else "A result is missing."
        )

    return build_response


def has_stable_prefix(requests):
    """Return whether each turn's request starts with the entire previous request, as a prefix cache requires."""

    def normalize_part(part):
        """Claude Code moves `cache_control`, and sends a single text block without it as a string."""
        part.pop("cache_control", None)
        match part.get("content"):
            case [{"type": "text", "text": text}]:
                part["content"] = text
        return part

    def get_parts(body):
        preamble = [body.get(name) for name in ("tools", "system", "instructions")]
        return json.loads(json.dumps(preamble + body.get("messages", body.get("input"))), object_hook=normalize_part)

    turns = [
        get_parts(request.body)
        for request in requests
        if request.body.get("tools") and "called no tool" not in request.text
    ]
    return len(turns) == 3 and all(later[: len(earlier)] == earlier for earlier, later in pairwise(turns))


def run_client(client, scenario, url, upstream, directory, path):
    """Return the failure label, or None on success."""
    home, project = directory / "home", directory / "project"
    home.mkdir(parents=True)
    project.mkdir()
    word, number = f"word-{secrets.token_hex(4)}", secrets.randbelow(10**6)
    (project / "note.txt").write_text(f"{word}\n")
    (project / "sum.sh").write_text(f"echo total-$(({number} + 1))\n")
    upstream.script, upstream.requests = build_responder(upstream, *build_tool_calls(client, project), scenario), []
    command, environment = CLIENTS[client][0](url, home)
    if (client, scenario) == ("codex", "overflow"):  # it ends its turn at an overflow, and compacts at the next
        command += " || codex exec --skip-git-repo-check resume --last 'Go on.'"
    environment |= {"HOME": str(home), "PATH": path, "MOEBUS_KEY": KEY}
    with (directory / "out.txt").open("w") as out, (directory / "err.txt").open("w") as err:
        timed_command = ["timeout", "-k", "5", str(TIMEOUT_S), "sh", "-c", command]
        completed = subprocess.run(
            timed_command, cwd=project, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
    (directory / "upstream.json").write_text(json.dumps([request.body for request in upstream.requests], indent=1))
    report = f"The note says {word}, and the script printed total-{number + 1}."
    # OpenCode's exit status is non-zero even after it has recovered from an overflow.
    if (completed.returncode and scenario != "overflow") or report not in (directory / "out.txt").read_text():
        return "FAILED"
    expects_stable_prefix = scenario != "overflow" and client != "aider"
    return "PREFIX BROKEN" if expects_stable_prefix and not has_stable_prefix(upstream.requests) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("installed", type=Path, help="the directory that the clients were installed in")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, help="by default, all that are there")
    parser.add_argument("--upstreams", nargs="+", default=["openai", "ollama"], help="kinds of endpoint")
    options = parser.parse_args()
    programs = os.pathsep.join(str(options.installed.resolve() / part) for part in ("node_modules/.bin", "aider/bin"))
    clients = options.clients or [name for name in CLIENTS if shutil.which(name, path=programs)]
    if not clients:
        parser.error(f"there is no client in {options.installed}")
    directory, failure_count = Path(tempfile.mkdtemp(prefix="moebus-clients-")), 0
    cases = [(client, scenario) for client in clients for scenario in CLIENTS[client][1]]
    path = programs + os.pathsep + os.environ["PATH"]
    for kind in options.upstreams:
        with MockModelServer() as upstream:
            config = yaml.safe_load(read_docs_example("Connecting clients", "")) | {
                "endpoints": {"local": upstream.endpoint(kind)}
            }
            config["profiles"]["coder"]["system_prompt_prefix"] = "Work with care."
            write_config(directory / kind, config)
            moebus = MoebusProcess(directory / kind, "serve", "--port", "0", MOEBUS_API_KEY=KEY)
            try:
                url = moebus.wait_until_ready().url
                for client, scenario in cases:
                    failure = run_client(
                        client, scenario, url, upstream, directory / kind / f"{client}-{scenario}", path
                    )
                    failure_count += bool(failure)
                    print(f"{client:9}{kind:10}{scenario:10}{failure or 'finished'}", flush=True)
            finally:
                moebus.stop()
    print(f"The clients' output and what the model was sent are in {directory}")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
