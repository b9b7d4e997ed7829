"""Moves an engine's connection to the successor, so that the engine notices only a delay."""

import contextlib
import socket

from vllm_kvplug.daemon.connection import Connection
from vllm_kvplug.daemon.restart.adopt import IndexAdoption
from vllm_kvplug.daemon.restart.export import IndexExport
from vllm_kvplug.daemon.restart.messages import Client
from vllm_kvplug.daemon.server import Server


def describe(connection: Connection, index: IndexExport) -> tuple[Client, list[int]]:
    """With the descriptors to send along. A connection that is halfway through a reply is ended."""
    if connection.has_unsent_replies:
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)
    is_lost = connection.is_lost or connection.has_unsent_replies
    fds = ([] if is_lost else [connection.socket.fileno()]) + connection.lifeline.fds
    handler = index.handler(connection.handler) if connection.handler else None
    return Client(connection.hello, is_lost, connection.unanswered(), handler), fds


def restore(server: Server, client: Client, fds: list[int], index: IndexAdoption) -> None:
    """It is served from the event loop's next turn."""
    connected = socket.socket(socket.AF_UNIX, fileno=None if client.is_lost else fds.pop(0))
    connection = Connection(server, connected)
    connection.hello, connection.lifeline.fds = client.hello, fds
    connection.received += client.unanswered
    connection.handler = index.handler(client.handler) if client.handler else None
    if client.is_lost:
        connection.connection_lost(None)
    server.admit(connection)
