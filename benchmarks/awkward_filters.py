"""The filter that `awkward` measures, chosen and set up by awkward.json in the folder."""

import json
import os
import random
import socket
import time
from pathlib import Path

import duto

KIND, SETTINGS = json.loads(Path("awkward.json").read_text())


class Caller:
    def process(self, body):
        with socket.create_connection(("127.0.0.1", SETTINGS["port"])) as service:
            if service.recv(1) != b"!":
                raise duto.Defer(1)
        return body


class Heavy:
    def __init__(self):
        self._model = b"x" * SETTINGS["size"]
        time.sleep(SETTINGS["seconds"])

    def process(self, body):
        time.sleep(0.1)
        return os.getpid()


class Uneven:
    def process(self, body):
        spread = SETTINGS["spread"]
        time.sleep(SETTINGS["mean"] * random.lognormvariate(-(spread**2) / 2, spread))
        return body


app = duto.Pipeline()
app.filter("p0", to="p1", name="f0")(globals()[KIND])
