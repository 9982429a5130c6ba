"""Use a Duto as its users do, and list what they may have come to rely on.

To pin a release, put its `src.tar.xz` in a new folder: `python -m tests.release.survey FOLDER`.

A survey gives a list of facts for each subject. A later version may add facts and must keep the
old ones. It is the other way round for a fact that starts with "requires".
"""

import http.client
import json
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

from tests.project import eventually
from tests.release.source import ReleasedProject, unpack

PIPELINE = """
import logging

app.pipe("jobs", capacity=10_000)

@app.filter("orders", to="parts", workers=1)
def split(word: str):
    logging.warning("splitting")
    yield from word

@app.filter("parts", to="upper", workers=1)
def capitalise(letter: str):
    if letter == "x":
        raise duto.Reject("no x")
    return letter.upper()

@app.join("upper", of="orders", to="words", workers=1)
def bind(letters: list[str], word: str):
    return "".join(letters)

@app.filter("jobs", to="results", workers=1)
def slow(job: str):
    time.sleep(0.05)
    return job
"""
NAMES = {"orders", "parts", "upper", "words", "jobs", "results", "spare"}
NAMES |= {"split", "capitalise", "bind", "slow"}
"""As keys these are data, and are written as *."""
ENUMERATED = {"outcome", "state", "content_type", "level", "logger"}
"""Keys whose values programs compare."""
MEASURED = {"recommended", "next", "predicted", "seconds_left", "constraint"}
"""Keys that may be empty on a busy machine."""
TOKEN = "a-token-for-the-survey"


def shape(value, path=""):
    """Every key's path, and the type of what it holds."""
    key = re.split(r"[/.]", path)[-1]
    if path:
        yield f"has {path}"
    if value is None or key in MEASURED:
        return
    if isinstance(value, dict):
        for name, item in value.items():
            yield from shape(item, f"{path}/{'*' if name in NAMES else name}")
    elif isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif key in ENUMERATED:
        yield f"{path} can be {value}"
    else:
        kind = {bool: "true or false", str: "text"}.get(type(value), "a number")
        yield f"{path or 'it'} is {kind}"


def breaks(pinned, found):
    """What a program that was written against `pinned` would miss in `found`."""
    for subject, facts in pinned.items():
        if subject not in found:
            yield f"{subject} is gone"
            continue
        for fact in sorted(set(facts) ^ set(found[subject])):
            if fact.startswith("requires") and fact not in facts:
                yield f"{subject} now {fact}"
            elif not fact.startswith("requires") and fact in facts:
                yield f"{subject} no longer: {fact}"


class Survey:
    def __init__(self, project):
        self._project = project
        self._facts = defaultdict(set)
        self._port = None

    def take(self):
        project = self._project
        project.write(PIPELINE)
        self._before_a_store()
        done, held = self._command("send orders ab axb").stdout.split()
        (project.folder / "jobs.txt").write_text("job\n" * 5000)
        self._command("send jobs --file jobs.txt", "send jobs")
        with patch.dict("os.environ", DUTO_DASHBOARD_TOKEN=TOKEN):
            runner = project.start("--dashboard", 0, "--log-format", "json")
        self._port = eventually(lambda: re.search(r"127\.0\.0\.1:(\d+)", runner.log))[1]
        eventually(self._has_measurements)
        self._while_running(done, held)
        self._dashboard(held)
        runner.terminate()
        self._facts["$ duto run"].add(f"exits {runner.wait()} when it is told to stop")
        lines = [json.loads(line) for line in runner.log.splitlines()]
        self._note("$ duto run --log-format json", [x for x in lines if x["logger"] == "root"])
        self._afterwards()
        return {subject: sorted(facts) for subject, facts in sorted(self._facts.items())}

    def _before_a_store(self):
        self._command("status", "status, with no store", code=2)
        self._command("nonsense", code=2)
        refusal = self._command("send a b --url nonsense", code=2).stderr
        self._facts["URLs"] |= {f"has {scheme}" for scheme in re.findall(r"(\w+://)[,;]", refusal)}
        # Refused for what it holds, before any connection.
        with patch.dict("os.environ", AZURE_STORAGE_CONNECTION_STRING="nonsense"):
            refusal = self._command("send a b --url azurequeue://", code=2).stderr
        if "AZURE_STORAGE_CONNECTION_STRING" in refusal and "not set" not in refusal:
            self._facts["environment"].add("reads AZURE_STORAGE_CONNECTION_STRING")

    def _has_measurements(self):
        status = json.loads(self._request("GET", "/api/overview")[2])["status"]
        recent = [status["filters"].get(name, {}).get("recent") for name in ("slow", "bind")]
        points = json.loads(self._request("GET", "/api/series")[2])["pipes"]
        if not (status["constraint"] and all(recent) and points):
            return False
        groups = status["filters"]["bind"]["oldest_groups"]
        return [(group["arrived"], len(group["dead"])) for group in groups] == [(2, 1)]

    def _while_running(self, done, held):
        if Path(self._project.url.removeprefix("sqlite:///")).exists():
            self._facts["environment"].add("reads DUTO_URL")
        self._command("scale slow 1")
        for line in ("status", "explain", "receive words --peek", "dead list parts"):
            self._json(line)
        for id in (done, held):
            self._json(f"trace {id}", "trace ID")
        inside = self._project.python(Path(__file__).with_name("inside.py"), held).stdout
        for subject, facts in json.loads(inside)["facts"].items():
            self._facts[subject] |= set(facts)
        for subject, value in json.loads(inside)["values"].items():
            self._note(subject, value)
        self._command("wait --timeout 0", code=1)

    def _dashboard(self, held):
        if self._request("GET", "/metrics", token="wrong")[0] == 401:
            self._facts["environment"].add("reads DUTO_DASHBOARD_TOKEN")
        for path in ("/", "/healthz", "/api/overview", "/api/series", f"/api/trace?id={held}"):
            self._route("GET", path)
        for family in text_string_to_metric_families(self._route("GET", "/metrics").decode()):
            facts = self._facts[f"metric {family.name}"]
            facts.add(f"is a {family.type}")
            for sample in family.samples:
                facts.add(f"has the labels {sorted(sample.labels)}")
                facts.update(f"state can be {v}" for k, v in sample.labels.items() if k == "state")
        [group] = self._route("GET", "/api/dead?pipe=parts")["groups"]
        self._route("GET", f"/api/letter?pipe=parts&id={group['letters'][0]['id']}")
        self._route("POST", "/api/what-if", {"slow": 2})
        self._route("POST", "/api/what-if", {"slow": 0})
        self._route("POST", "/api/scale", {"filter": "slow", "workers": None})
        self._route("POST", "/api/pause", {"filter": "slow", "paused": True})
        for action, which in (("retry", {"ids": ["none"]}), ("delete", {"kind": "none"})):
            self._route("POST", "/api/dead", {"action": action, "pipe": "parts", **which})
        self._route("POST", "/api/dead", {"action": "retry", "pipe": "words", "all": True})

    def _afterwards(self):
        self._command("run app.py --drain --only slow", "run --drain, while paused", code=1)
        self._command("purge jobs --yes")
        self._command("run app.py --drain --only capitalise", "run --drain, with dead", code=3)
        self._command("wait", "wait, with dead", code=3)
        self._command("dead retry parts none", code=2)
        self._command("dead delete parts --all")
        self._command("wait")

    def _command(self, line, label=None, code=0):
        done = self._project.duto(*line.split(), code=code)
        self._facts["exit codes"].add(f"duto {label or line}: {done.returncode}")
        return done

    def _json(self, line, label=None):
        label = f"{label or line} --json"
        for printed in self._command(f"{line} --json", label).stdout.splitlines():
            self._note(f"$ duto {label}", json.loads(printed))

    def _route(self, method, path, asked=None):
        status, kind, answer = self._request(method, path, asked)
        subject = f"{method} {path.partition('?')[0]}"
        self._facts[subject].add(f"answers {json.dumps(asked)} with {status} {kind}")
        if kind == "application/json":
            self._note(subject, answer := json.loads(answer))
        return answer

    def _request(self, method, path, asked=None, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request(method, path, asked and json.dumps(asked), headers)
            response = connection.getresponse()
            return response.status, response.headers.get_content_type(), response.read()

    def _note(self, subject, value):
        self._facts[subject].update(shape(value))


def main(release):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = unpack(release, folder / "release")
        with ReleasedProject(folder, f"sqlite:///{folder}/named.db", source) as project:
            surface = Survey(project).take()
    (release / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
