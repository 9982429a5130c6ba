"""A loopback proxy in front of a test's own server, which can cut or slow connections."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, server_port, bytes_a_second=None):
        self.is_down = False
        """While it is, new connections are closed at once."""
        self._bytes_a_second = bytes_a_second
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.answers_lost = 0
        self._marker = None
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self.cut()

    def in_front_of(self, url):
        return url.replace(f":{self._server_port}", f":{self.port}")

    def cut(self):
        while self._sockets:
            _hang_up(self._sockets.pop())

    def lose_answer_to(self, marker):
        """The next request with these bytes reaches the server, but its answer is cut off."""
        self._marker = marker

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.is_down:
                    client.close()
                    continue
                try:
                    server = socket.create_connection(("127.0.0.1", self._server_port))
                except OSError:
                    client.close()
                    continue
                # Before `cut` can reach them, since a closed one would end this loop.
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [client, server]
                doomed = threading.Event()
                for ends in ((client, server, doomed, True), (server, client, doomed, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, doomed, is_request):
        with suppress(OSError):
            while data := source.recv(1 << 16 if self._bytes_a_second else 1 << 20):
                if self._bytes_a_second:
                    time.sleep(len(data) / self._bytes_a_second)
                if is_request and self._marker and self._marker in data:
                    self._marker = None
                    doomed.set()
                elif doomed.is_set() and not is_request:
                    self.answers_lost += 1
                    break
                sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
