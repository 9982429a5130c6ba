import csv
import io
import json
import queue
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duto.codecs.files import FileFormat, Source
from duto.codecs.files.following import Follower, arrivals, table
from duto.codecs.files.following.arrivals import Gap
from duto.codecs.files.following.lines import Lines
from duto.errors import UsageError
from tests.project import PATIENCE, eventually

ROWS = 'id,note\n1,"two\nlines"\n2,João\n3,"a ""b"", c"\n'
SAME = {
    "crlf.csv": ROWS.replace("\n", "\r\n"),
    "cr.csv": ROWS.replace("\n", "\r"),
    "bom.csv": "\ufeff" + ROWS,
    "unended.csv": ROWS[:-1],
    "titled.csv": "# made today\nSales report for March\n\nitem;price\npen;1,50\n\nink;2,50\n",
    "hint.csv": "sep=:\na:b\n1:2\n",
    "joined.csv": "a,b\n1,2\n\ufeffa,b\n3,4\n",
    "totals.csv": "item,count\npen,1\nink,2\nTotal,3\n\nSource: the shop\n",
    "named_total.csv": "firm,count\nShell,1\nBP,2\nTotal,7\n",
    "numbered.csv": ",a\n0,x\n1,y\n",
    "header.csv": "a,b\n",
    "text.log": "\ufeff one \r\n\r\n \t\ntwo\u2028é\rthree\x0c\nfour",
    "values.jsonl": '{"a": 1.10}\r\n\r\n[1, "é"]\r\nnull',
}


class Following:
    """A follower in a thread."""

    def __init__(self, path, file_format=None, encoding="utf-8"):
        self.told, self._bodies, self._stop = [], queue.Queue(), threading.Event()
        self.follower = Follower(
            str(path), file_format, encoding, self.told.append, self._stop.is_set
        )
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        for record in self.follower:
            self._bodies.put(record.body.decode())

    def next(self, count=1):
        return [self._bodies.get(timeout=PATIENCE) for _ in range(count)]

    def stop(self):
        self._stop.set()
        self._thread.join()
        return self.next(self._bodies.qsize())


def append(path, content):
    with path.open("ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


def trickled(name, pieces, encoding="utf-8", last=Gap.END):
    """The records and notices, when the file goes quiet after each piece."""
    told = []
    follower = Follower(name, None, encoding, told.append, lambda: False)
    script = [*(each for piece in pieces for each in (piece, Gap.QUIET)), last]
    return list(follower._records(Lines(iter(script), name, encoding))), told


def plain(path, encoding="utf-8"):
    with Source(str(path), None, encoding) as source:
        return list(source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", SAME)
def test_the_records_are_the_plain_readers_however_the_bytes_arrive(tmp_path, name, encoding):
    content = SAME[name].encode(encoding)
    append(tmp_path / name, content)
    for pieces in ([content], [bytes([byte]) for byte in content]):
        assert trickled(name, pieces, encoding)[0] == plain(tmp_path / name, encoding)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text('x"\r\n,é ', max_size=6), max_size=5), st.integers(1, 9))
def test_any_cell_survives_any_cut(notes, size):
    text = io.StringIO()
    csv.writer(text).writerows([("id", "note"), *enumerate(notes)])
    content = text.getvalue().encode()
    records, _ = trickled("a.csv", [content[n : n + size] for n in range(0, len(content), size)])
    assert [json.loads(record.body)["note"] for record in records] == notes


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", b"2,b,c", "has 3 cells"),
        ("a.csv", b'2,"b"c', "quote"),
        ("a.csv", b'2,"b', "quote"),
        ("a.csv", b"2,\xff", "not UTF-8"),
        ("a.jsonl", b"{2", "not valid JSON"),
        ("a.log", b"2\xff", "not UTF-8"),
    ],
)
def test_a_bad_record_is_reported_and_costs_no_other(name, bad, cause):
    first, good = (b"id,name", b"1,a") if name == "a.csv" else (b"0", b"1")
    pieces = [line + b"\n" for line in (first, good, bad, good, good)]
    records, [report] = trickled(name, pieces)
    assert [record.line for record in records][-3:] == [2, 4, 5]
    assert report.startswith(f"{name}, line 3: ")
    assert cause in report
    assert report.endswith(repr(bad.decode(errors="replace")))


def test_at_a_stop_half_a_row_is_not_sent():
    records, [notice] = trickled("a.csv", [b'id,note\n1,a\n2,"one\ntwo\n'], last=Gap.STOP)
    assert [record.line for record in records] == [2]
    assert repr('2,"one\ntwo') in notice


def test_a_stray_quote_does_not_hold_up_a_live_table(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "OPEN_QUOTE_SECONDS", 0.1)
    append(path := tmp_path / "a.csv", 'id,name\n1,a\n2,"b\n3,c\n,4\n')
    following = Following(path)
    assert [json.loads(body)["name"] for body in following.next(3)] == ["a", "c", "4"]
    assert (following.stop(), following.follower.rejected) == ([], 1)


def test_one_column_with_a_long_name_is_a_table_after_all(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "TITLE_SECONDS", 0.1)
    append(path := tmp_path / "a.csv", "name of the buyer\nAna\n")
    following = Following(path)
    assert (following.next(), following.stop()) == (['{"name of the buyer":"Ana"}'], [])


def test_rotation_finishes_the_old_file_and_reads_the_new_header(tmp_path):
    path, old = tmp_path / "a.csv", tmp_path / "a.csv.1"
    following = Following(path)
    eventually(lambda: following.told)
    append(path, "a,b\n1,2\n3,")
    assert following.next() == ['{"a":"1","b":"2"}']
    path.rename(old)
    append(old, "4\n")
    assert following.next() == ['{"a":"3","b":"4"}']
    path.touch()
    append(old, "5,6")
    append(path, "\ufeffb;c\r\n7;8\r\n9;")
    assert following.next(2) == ['{"a":"5","b":"6"}', '{"b":"7","c":"8"}']
    assert following.stop() == []
    assert following.told[-1].endswith("has no end: '9;'")


@pytest.mark.parametrize("after", [b"", b"new\n", b"new\n" * 9, bytes(70_000) + b"new\n"], ids=len)
def test_truncation_even_if_the_file_has_grown_back(tmp_path, after):
    append(path := tmp_path / "a.log", "old\nolder\n")
    arriving = arrivals.arrivals(str(path), lambda _: None, lambda: False)
    assert next(arriving) == b"old\nolder\n"
    path.write_bytes(after)
    assert next(arriving) is Gap.END
    assert next(arriving) == (after.lstrip(b"\0") or Gap.QUIET)


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.json", b"[]", {}, "--file-format jsonl"),
        ("a.log", b"", {"file_format": FileFormat.raw}, "one message of the whole file"),
        ("a.log", b"", {"encoding": "klingon"}, "not a text encoding"),
        ("a.log", b"\x1f\x8b\x08", {}, "gzip"),
        ("a.log", "a\n".encode("utf-16"), {}, "line 1: this is not UTF-8"),
        ("a.csv", b"a,a\n1,2\n", {}, "two columns"),
        ("no/a.log", None, {}, "cannot be read"),
        (".", None, {}, "is a folder"),
    ],
)
def test_what_cannot_be_followed(tmp_path, name, content, options, words):
    if content is not None:
        append(tmp_path / name, content)
    options = {"file_format": None, "encoding": "utf-8"} | options
    with pytest.raises(UsageError, match=words):
        next(iter(Follower(str(tmp_path / name), **options, tell=print, is_stopped=lambda: False)))
