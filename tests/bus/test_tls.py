"""TLS and password authentication, against a real broker and a real Valkey that require them."""

import subprocess

import pytest

from moebus.core.errors import SetupError
from moebus.local_stack import servers
from moebus.local_stack.process import HOST, find_free_port
from tests.support.pipeline_config import REPLIES, build_chat_body
from tests.support.real_servers import run_server

pytestmark = pytest.mark.servers

PASSWORD = "open-sesame"
SCRAM = ("SCRAM-SHA-256", "SCRAM-SHA-512")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Self-signed, with its key in the same file. Used as the CA, server and client certificate."""
    path = tmp_path_factory.mktemp("tls") / "all.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "-", "-subj", "/CN=moebus"]
    path.write_bytes(
        subprocess.check_output([*command, "-addext", f"subjectAltName=IP:{HOST}"], stderr=subprocess.DEVNULL)
    )
    return str(path)


@pytest.fixture(scope="module")
def broker(tmp_path_factory, certificate):
    """The broker's addresses, by listener name."""
    addresses = {name: f"{HOST}:{find_free_port()}" for name in ("PLAINTEXT", "CONTROLLER", "SASL_SSL", "SSL")}
    listeners = ",".join(f"{name}://{address}" for name, address in addresses.items())
    security = "org.apache.kafka.common.security"
    plain = f'{security}.plain.PlainLoginModule required user_ann="{PASSWORD}";'
    settings = {
        "listeners": listeners,
        "advertised.listeners": listeners,
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL",
        "controller.quorum.voters": f"1@{addresses['CONTROLLER']}",
        **{f"ssl.{store}.type": "PEM" for store in ("keystore", "truststore")},
        **{f"ssl.{store}.location": certificate for store in ("keystore", "truststore")},
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(("PLAIN", *SCRAM)),
        "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
    }
    for name in SCRAM:
        settings[f"listener.name.sasl_ssl.{name.lower()}.sasl.jaas.config"] = (
            f"{security}.scram.ScramLoginModule required;"
        )
    users = [f"--add-scram={name}=[name=ann,password={PASSWORD}]" for name in SCRAM]
    directory = tmp_path_factory.mktemp("kafka")
    (directory / "port").write_text(addresses["SASL_SSL"].rpartition(":")[2])
    with run_server(lambda directory: servers.configure_kafka(directory, settings, users), directory):
        yield addresses


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory, certificate):
    def create_server(directory):
        server = servers.configure_valkey(directory)
        server.command += ["--port", "0", "--tls-port", str(server.port), "--requirepass", PASSWORD]
        server.command += ["--tls-cert-file", certificate, "--tls-key-file", certificate, "--tls-auth-clients", "no"]
        return server

    with run_server(create_server, tmp_path_factory.mktemp("valkey")) as server:
        yield f"rediss://:{PASSWORD}@{HOST}:{server.port}?ssl_ca_certs={certificate}"


@pytest.fixture
def tls_settings(broker, redis_url, certificate, monkeypatch):
    monkeypatch.setenv("MOEBUS_KAFKA_PASSWORD", PASSWORD)
    access = {"kafka_tls": {"ca_file": certificate}, "kafka_sasl": {"username": "ann"}}
    return {"kafka": broker["SASL_SSL"], "redis": redis_url, **access}


@pytest.mark.parametrize("mechanism", ["PLAIN", *SCRAM, "a client certificate"])
async def test_request_is_served_and_logged_over_tls(start_gateway, tls_settings, broker, certificate, mechanism):
    tls_settings["kafka_sasl"]["mechanism"] = mechanism
    if mechanism == "a client certificate":
        tls = {"ca_file": certificate, "cert_file": certificate}
        tls_settings |= {"kafka": broker["SSL"], "kafka_sasl": None, "kafka_tls": tls}
    http = (await start_gateway(**tls_settings)).http
    reply = await http.post("/v1/chat/completions", json=build_chat_body(f"Hello from {mechanism}", "solo"))
    assert reply.json()["choices"][0]["message"]["content"] == REPLIES["general"]
    assert (await http.get("/v1/stages")).json()["problems"] == []


async def test_wrong_password_or_unknown_ca_fails_startup_with_cause(start_gateway, tls_settings, monkeypatch):
    monkeypatch.setenv("WRONG", "not-the-password")
    for changes, cause in (
        ({"kafka_sasl": {"username": "ann", "password_env": "WRONG"}}, "Authentication failed"),
        ({"kafka_sasl": {"username": "ann", "password_env": "UNSET"}}, "set UNSET"),
        ({"kafka_tls": True}, "certificate"),
        ({"redis": tls_settings["redis"].replace(PASSWORD, "not-the-password")}, "password"),
        ({"redis": tls_settings["redis"].partition("?")[0]}, "certificate"),
    ):
        with pytest.raises(SetupError, match=cause) as raised:
            await start_gateway(**tls_settings | changes)
        assert PASSWORD not in str(raised.value) and "not-the-password" not in str(raised.value)
