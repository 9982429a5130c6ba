"""Files from `duto send` to a typed filter, and files at the size limit."""

import sys

import pytest

from duto.model.envelope import MAX_BODY_BYTES, MIB


def test_a_semicolon_file_reaches_a_typed_filter_or_says_why_not(project):
    project.write("""
        import dataclasses

        @dataclasses.dataclass
        class Line:
            count: int
            price: float

        @app.filter("lines", to="sums")
        def total(line: Line):
            return line.count * line.price
    """)
    table = "Name;Count;Price\nann;1.000;1\nbob;02;1,125\nTotal;1.002;\n"
    (project.folder / "lines.csv").write_text(table)
    assert "totals on line 4" in project.duto("send", "lines", "--file", "lines.csv").stderr
    project.drain(code=3)
    assert project.bodies("sums") == [2.25]
    letter = project.duto("dead", "list", "lines", "--json").stdout
    assert "column 'Count' (`count`) has '1.000', which could be 1 or 1000. Expected a" in letter


# Each file is a start, a unit repeated to the size, and an end. One wide character makes
# Python keep a whole text at four bytes a character.
LARGE = {
    "nested.json": ('{"😀":[', "[1],", "1]}"),
    "nested.jsonl": ('{"😀":[', "[1],", "1]}"),
    "line.txt": ("😀", "text", ""),
    "cell.csv": ('a,b\n1,"😀', "one, two, three, four, five, six, seven, eight, nine, ten\n", '"'),
}
PEAK = """
import runpy, sys
try:
    runpy.run_module("duto", run_name="__main__")
finally:
    print(*[line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line])
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")


def send_large(project, name, parts, size, code):
    """What the command said, and its peak memory."""
    start, unit, end = (part.encode() for part in parts)
    path = project.folder / name
    path.write_bytes(start + unit * (size // len(unit)) + end)
    done = project.python("-c", PEAK, "send", "p", "--file", name, code=code)
    path.unlink()
    return done.stderr, int(done.stdout) * 1024


@on_linux
@pytest.mark.parametrize("name", LARGE)
def test_a_body_over_the_limit_is_refused_before_it_is_parsed(project, name):
    start, _, end = LARGE[name]
    unit = "x" * 100 if name == "cell.csv" else '"' + "x" * 100 + '",[1],'
    said, peak = send_large(project, name, (start, unit, end), 2 * MAX_BODY_BYTES, code=2)
    assert "over the limit of 100 MiB" in said
    assert peak < 2 * MAX_BODY_BYTES


@on_linux
@pytest.mark.parametrize("name", LARGE)
def test_a_large_body_needs_only_a_few_times_its_size(project, name):
    said, peak = send_large(project, name, LARGE[name], 8 * MIB, code=0)
    assert "Sent 1 message" in said
    assert peak < 140 * MIB


@on_linux
@pytest.mark.parametrize(("start", "words"), [("", "header is over"), ("a,b\n", "far more cells")])
def test_millions_of_columns_are_refused(project, start, words):
    said, peak = send_large(project, "wide.csv", (start, "ab,", ""), 30 * MIB, code=2)
    assert words in said
    assert peak < MAX_BODY_BYTES
