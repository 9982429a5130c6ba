import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments, cwd):
    environment = os.environ | {"DUTO_URL": "sqlite:///duto.db", "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, encoding="utf8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_uppercase(tmp_path):
    python("-m", "duto", "send", "sample_queue", "hello", "João", cwd=tmp_path)
    python("-m", "duto", "run", EXAMPLES / "uppercase.py", "--drain", cwd=tmp_path)
    received = python("-m", "duto", "receive", "sample_transformed", cwd=tmp_path)
    assert sorted(received.splitlines()) == ["HELLO", "JOÃO"]


def test_fetch_gets_every_page_once_though_the_server_refuses_some(tmp_path):
    printed = python(EXAMPLES / "fetch" / "demo.py", cwd=tmp_path)
    pages = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    answers = sorted((int(page["url"].rpartition("/")[2]), int(page["text"])) for page in pages)
    assert answers == [(number, number**2) for number in range(1, 31)]
