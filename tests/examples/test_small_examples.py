import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet

from tests.project import eventually, is_running

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments, cwd):
    environment = os.environ | {"DUTO_URL": "sqlite:///duto.db"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_uppercase(tmp_path):
    python("-m", "duto", "send", "sample_queue", "hello", "João", cwd=tmp_path)
    python("-m", "duto", "run", EXAMPLES / "uppercase.py", "--drain", cwd=tmp_path)
    received = python("-m", "duto", "receive", "sample_transformed", cwd=tmp_path)
    assert sorted(received.splitlines()) == ["HELLO", "JOÃO"]


def test_uppercase_loses_and_doubles_nothing_through_kills(project):
    words = []

    def processed():
        return project.app.status().filters["ToUpper"].processed

    def send_until_some_are_through():
        """Ends with a send, so that the kill after it finds work under way."""
        before = processed()

        def send():
            is_through = processed() > before
            more = [f"joão {number}" for number in range(len(words), len(words) + 500)]
            project.send("sample_queue", more)
            words.extend(more)
            return is_through

        eventually(send)

    for _ in range(3):
        # Too long a lease to wait out: the next runner must see that this one is dead.
        runner = project.spawn("run", EXAMPLES / "uppercase.py", "--lease", 3600)
        eventually(lambda runner=runner: "Running" in runner.log)
        send_until_some_are_through()
        runner.descendants()[0].kill()
        send_until_some_are_through()
        workers = runner.descendants()
        runner.kill()
        runner.wait()
        eventually(lambda workers=workers: not any(is_running(w.pid) for w in workers))
    project.duto("run", EXAMPLES / "uppercase.py", "--drain")
    assert sorted(project.bodies("sample_transformed")) == sorted(map(str.upper, words))


def test_fetch_gets_every_page_once_though_the_server_refuses_some(tmp_path):
    printed = python(EXAMPLES / "fetch" / "demo.py", cwd=tmp_path)
    pages = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    answers = sorted((int(page["url"].rpartition("/")[2]), int(page["text"])) for page in pages)
    assert answers == [(number, number**2) for number in range(1, 31)]


def test_dropped_tables_become_parquet_and_bad_rows_dead_letters(project):
    (drop := project.folder / "drop").mkdir()
    shutil.copy(EXAMPLES / "drop_folder" / "sales.csv", drop)
    (drop / "lisbon.csv").write_text("order;day;amount;currency\n7;2031-03-04;1,50;EUR\n")
    project.duto("run", EXAMPLES / "drop_folder" / "pipeline.py", "--drain", code=3)
    [file] = (project.folder / "parquet").iterdir()
    rows = pyarrow.parquet.read_table(file).to_pylist()
    euros = {row["order"]: str(row["euros"]) for row in rows}
    assert euros == {7: "1.50", 1001: "24.90", 1002: "20.70", 1004: "23.92"}
    dead = project.app.pipe("rows").dead()
    assert sorted(letter.headers["line"] for letter in dead) == ["4", "6", "7"]
