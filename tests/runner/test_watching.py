"""`app.watch`."""

import os
import time
from pathlib import Path

import duto
import duto.testing
from duto.worker.watching import DIGEST_BYTES, GONE_DAYS, LEAST_GONE_KEPT, SentFiles
from tests.project import eventually

READER = """
app.watch("in box/**/*.txt", to="files", settle=1)

@app.filter("files", to="out")
def read(path: Path):
    return f"{path.name}: {path.read_text()}"
"""


def test_each_version_of_a_file_is_sent_once_it_is_whole(project):
    project.write(READER)
    inbox = project.folder / "in box"
    runner = project.start()
    eventually(lambda: "no folder" in runner.log)
    (inbox / "deep").mkdir(parents=True)
    (inbox / ".hidden.txt").write_text("no")
    (inbox / "moved.part").write_text("whole")
    (inbox / "moved.part").rename(inbox / "deep" / "moved.txt")
    eventually(lambda: project.bodies("out") == ["moved.txt: whole"])
    with (inbox / "slow.txt").open("w") as slow:
        for _ in range(100):
            print(end=".", file=slow, flush=True)
            time.sleep(0.03)
    eventually(lambda: len(project.bodies("out")) == 2)
    runner.stop()

    (inbox / "deep" / "moved.txt").write_text("edited")
    (inbox / "ünïcode %20.txt").write_text("late")
    project.drain()
    inbox.rename(away := inbox.with_name("unmounted"))
    project.drain()
    away.rename(inbox)
    project.drain()
    assert sorted(project.bodies("out")) == [
        "moved.txt: edited",
        "moved.txt: whole",
        "slow.txt: " + "." * 100,
        "ünïcode %20.txt: late",
    ]


def test_rows_go_a_page_at_a_time_and_a_bad_file_is_a_dead_letter(project):
    project.write("""
        @dataclass
        class Row:
            n: int

        app.pipe("rows", capacity=40, type=Row)
        app.watch("drop/*.csv", to="rows", rows=True, settle=0)

        @app.filter("rows", to="out")
        def read(row: Row):
            return row.n
    """)
    (drop := project.folder / "drop").mkdir()
    (drop / "good.csv").write_text(
        "\ufeffN\r\n" + "\r\n".join(map(str, range(200))) + "\r\nx", "utf-8", newline=""
    )
    (drop / "ragged.csv").write_text("n,m\n1000,1\n1001,1\n1002,1,2\n")
    (drop / "latin.csv").write_bytes(b"n\n\xe9\n")
    project.drain(code=3)
    assert project.bodies("out") == list(range(200))
    [row] = project.dead("rows")
    assert row["headers"] == {"file": str(drop / "good.csv"), "line": "202"}
    errors = {d["body"]["file"]["path"]: d["error"] for d in project.dead("watch_drop_csv")}
    assert ("line 4" in errors["ragged.csv"], "encoding=" in errors["latin.csv"]) == (True, True)

    (drop / "ragged.csv").write_text("n,m\n1000,1\n")
    project.duto("dead", "retry", "watch_drop_csv", "--all")
    project.drain(code=3)
    assert project.bodies("out") == [*range(200), 1000]


def test_more_files_than_a_page_are_sent_oldest_first(tmp_path, monkeypatch):
    monkeypatch.setattr("duto.worker.sources.MOST_PAGE", 7)
    for n in range(20):
        (path := tmp_path / f"{19 - n}.bin").touch()
        os.utime(path, (n, n))
    app = duto.Pipeline()
    app.pipe("files", type=Path)
    app.watch(tmp_path, to="files", settle=0)
    expected = [tmp_path / f"{19 - n}.bin" for n in range(20)]
    assert duto.testing.run(app).outputs == {"files": expected}


def test_the_memory_of_files_that_have_gone_is_bounded():
    def digests(start, count):
        return {n.to_bytes(DIGEST_BYTES) for n in range(start, start + count)}

    memory = SentFiles().updated(digests(0, 5), 0).updated(digests(5, 1), 1)
    assert memory.updated(digests(5, 1), GONE_DAYS).digests() == digests(0, 6)
    assert memory.updated(digests(5, 1), GONE_DAYS + 1).digests() == digests(5, 1)
    for n in range(4):
        memory = memory.updated(digests(n * 50_000, 50_000), 2)
    assert digests(100_000, 100_000) <= memory.digests()
    assert len(memory.digests()) == 50_000 + LEAST_GONE_KEPT
