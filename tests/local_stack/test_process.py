"""A local server is ready only when its own process listens on its port."""

import socket
import sys

import pytest

from moebus.core.errors import SetupError
from moebus.local_stack.process import HOST, LocalServer, find_free_port


def build_server(directory, port):
    code = f"import socket, time; kept = socket.create_server(({HOST!r}, {port})); time.sleep(600)"
    return LocalServer("The server", [sys.executable, "-c", code], directory, port, "")


def test_server_is_ready_once_listening(tmp_path):
    server = build_server(tmp_path, find_free_port())
    server.start()
    try:
        server.wait_until_ready()
        socket.create_connection((HOST, server.port)).close()
    finally:
        server.stop(kill=True)


def test_port_bound_by_other_process_raises_setup_error(tmp_path):
    with socket.create_server((HOST, 0)) as other_socket:
        server = build_server(tmp_path, other_socket.getsockname()[1])
        server.start()
        with pytest.raises(SetupError, match="already in use"):
            server.wait_until_ready()
        server.stop()
