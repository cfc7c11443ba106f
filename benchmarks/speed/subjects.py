"""The systems under test: moebus, LiteLLM's proxy, and the upstream called directly."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import httpx
import psutil

from moebus.local_stack import servers
from moebus.local_stack.downloads import fetch_once
from moebus.local_stack.process import HOST, LocalServer, find_free_port
from stages.registry import REGISTRY
from tests.support.running import ROOT, MoebusProcess, build_clean_environment, write_config

LITELLM = "litellm[proxy]==1.108.*"
IDLE_CPU_FRACTION = 0.3  # of a core
ADMIN_KEY = "sk-for-this-benchmark"
DIRECT_MODELS = [f"writer-{mode}" for mode in ("short", "paced", "crawling", "late", "2000", "20000")]
DIRECT_MODELS += ["thinker-paced", "caller-paced"]


@dataclass
class Subject:
    url: str
    key: str = ADMIN_KEY
    processes: list = field(default_factory=list)
    servers: list = field(default_factory=list)  # Kafka, Valkey and Chroma, which are reported separately
    startup_s: float = 0.0

    def as_owner(self, owner):
        response = httpx.post(
            f"{self.url}/v1/keys", json={"owner": owner}, headers={"x-api-key": ADMIN_KEY}, trust_env=False
        )
        return replace(self, key=response.json()["secret"])

    def get_cpu_s(self):
        return _sum_cpu_s(self.processes), _sum_cpu_s(self.servers)

    def wait_until_idle(self):
        """Wait until background work after start-up, such as loading the embedder, has finished."""
        while True:
            before = sum(self.get_cpu_s())
            time.sleep(1)
            if sum(self.get_cpu_s()) - before < IDLE_CPU_FRACTION:
                return self

    def get_memory_mb(self):
        return sum(process.memory_info().rss for process in self.processes) / 1e6


def _sum_cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _list_child_processes(*instances):
    """Return each server's processes, excluding the supervisor that stops them if the benchmark is killed."""
    return [child for server in instances for child in psutil.Process(server.process.pid).children(recursive=True)]


@contextmanager
def start_upstream():
    command = [sys.executable, "-m", "benchmarks.speed.upstream"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Subject(process.stdout.readline().strip())


def _build_template(planner, expert, judge, experts=("general", "science", "creative_writing"), **settings):
    expert_configs = {name: {"models": [{"model": f"writer-{expert}@lab"}]} for name in experts}
    return {
        "planner_model": f"planner-{planner}@lab",
        "judge_model": f"writer-{judge}@lab",
        "experts": expert_configs,
    } | settings


def _build_config(upstream_url):
    planned = {"planner_prompt": "Keep tasks short."}
    no_memory = {"enable_cache": False, "enable_graphrag": False}
    return {
        "endpoints": {"lab": {"kind": "openai", "url": f"{upstream_url}/v1", "limits": {"rpm": 10**7}}},
        "models": [{"model": f"{name}@lab", "price": {"input": 1, "output": 2}} for name in DIRECT_MODELS],
        "templates": {
            "two-experts": _build_template("quick", "quick", "paced", **planned),
            "two-experts-no-memory": _build_template("quick", "quick", "paced", **planned, **no_memory),
            "late": _build_template("late", "late", "late"),
            "late-planned": _build_template("late", "late", "late", **planned),
            "slow": _build_template("slow", "slow", "slow", **planned),
        },
    }


@contextmanager
def start_moebus(directory, upstream_url, on_kafka=False, data=None):
    """With a stored key, an endpoint limit and the default logging. On Kafka, every stage is a process."""
    with ExitStack() as stack:
        config, stores = _build_config(upstream_url), []
        for setting in ("kafka", "redis", "chroma") if on_kafka else ():
            stores.append(servers.SERVER_FACTORIES[setting](directory / setting))
            stores[-1].start()
            stack.callback(stores[-1].stop, kill=True)
            stores[-1].wait_until_ready()
            config[setting] = stores[-1].address
        write_config(directory, config)
        if data:
            shutil.copytree(data, directory / "data")
        commands = [("serve", "--port", "0")]
        if on_kafka:
            commands = [("edge", "--port", "0"), *(("stage", name) for name in REGISTRY.process_groups)]
        started = time.perf_counter()
        processes = [MoebusProcess(directory, *command, MOEBUS_API_KEY=ADMIN_KEY) for command in commands]
        for process in processes:
            stack.callback(process.stop, kill=True)
        url, *_ = [process.wait_until_ready().url for process in processes]
        startup_s = time.perf_counter() - started
        yield (
            Subject(url, ADMIN_KEY, _list_child_processes(*processes), _list_child_processes(*stores), startup_s)
            .as_owner("bench")
            .wait_until_idle()
        )


def _install_litellm(directory):
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    subprocess.run([directory / "bin/pip", "install", "-q", LITELLM, "httptools"], check=True)


def start_litellm(directory, upstream_url):
    """At its fastest: the hosted_vllm route, no database, no callbacks, no logging, no retries."""
    program, port = fetch_once("litellm", _install_litellm) / "bin/litellm", find_free_port()
    routes = {name: {"model": f"hosted_vllm/{name}", "api_base": f"{upstream_url}/v1"} for name in DIRECT_MODELS}
    config = {
        "model_list": [{"model_name": name, "litellm_params": route} for name, route in routes.items()],
        "litellm_settings": {"callbacks": [], "num_retries": 0, "drop_params": True},
        "general_settings": {"master_key": ADMIN_KEY, "disable_spend_logs": True},
    }
    for route in routes.values():
        route["use_chat_completions_api"] = True  # so that it, too, translates Responses to Chat
    directory.mkdir(parents=True)
    (directory / "config.yaml").write_text(json.dumps(config))
    settings = build_clean_environment(
        LITELLM_LOG="ERROR", LITELLM_MODE="PRODUCTION", LITELLM_LOCAL_MODEL_COST_MAP="True"
    )
    options = ["--config", "config.yaml", "--host", HOST, "--port", str(port), "--telemetry", "False"]
    variables = [f"{name}={value}" for name, value in settings.items() if name != "PYTHONPATH"]
    return _start_subject("LiteLLM", ["env", "-i", *variables, str(program), *options], directory, port)


def start_relay(directory, upstream_url):
    directory.mkdir(parents=True)
    script, port = ROOT / "benchmarks/speed/relay.py", find_free_port()
    return _start_subject("The relay", [sys.executable, str(script), upstream_url, str(port)], directory, port)


@contextmanager
def _start_subject(name, command, directory, port):
    server = LocalServer(name, command, directory, port, f"http://{HOST}:{port}")
    started = time.perf_counter()
    server.start()
    try:
        server.wait_until_ready()
        yield Subject(
            server.address, processes=_list_child_processes(server), startup_s=time.perf_counter() - started
        ).wait_until_idle()
    finally:
        server.stop(kill=True)
