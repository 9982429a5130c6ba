import csv
import io
import json
import os
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duto.codecs.files import FileFormat, Record, Source, field_of
from duto.codecs.files.text import PIECE
from duto.errors import UsageError
from duto.model.envelope import BYTES, JSON, MAX_BODY_BYTES, MAX_NESTING, TEXT

CLEAN = 'buyer,book,pages\nJoão,a.pdf,"1-3,7"\nŁukasz,b.pdf,\n'
ROWS = [
    {"buyer": "João", "book": "a.pdf", "pages": "1-3,7"},
    {"buyer": "Łukasz", "book": "b.pdf", "pages": ""},
]
SEMICOLONS = "buyer;book;pages\nJoão;a.pdf;1-3,7\nŁukasz;b.pdf;\n"


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def save(content, name="orders.csv"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(folder / name)

    return save


def records(path, file_format=None, encoding="utf-8"):
    with Source(path, file_format, encoding) as source:
        checked = list(source)
        assert list(source) == checked
    return checked


def values(path, **options):
    return [json.loads(record.body) for record in records(path, **options)]


def notices(path):
    with Source(path, None, "utf-8") as source:
        list(source), list(source)
        return source.skipped


def refusal(path, **options):
    with pytest.raises(UsageError) as caught:
        records(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


SAVED_TABLES = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "excel hint": "sep=|\n" + SEMICOLONS.replace(";", "|"),
    "bom": "\ufeff" + CLEAN,
    "bom before a quote": "\ufeff" + CLEAN.replace("buyer", '"buyer"'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n,,\n" + CLEAN.replace("\nŁ", "\n\n  \n,,,,\nŁ") + ",,\n",
    "blank row under the header": CLEAN.replace("pages\n", "pages\n\n"),
    "title": "Orders\n" + CLEAN,
    "title set apart": "Orders\n\n" + CLEAN,
    "padded title": "Orders,,\n,,\n" + CLEAN,
    "title with a comma": "Orders, March\n" + CLEAN,
    "title with a comma over semicolons": "Orders, March\n" + SEMICOLONS,
    "export details": "Orders\nExported,2024-03-01\nBy,Ann\n\n" + CLEAN,
    "empty last columns": CLEAN.replace("\n", ",,\n"),
    "empty first column": "".join("," + line for line in CLEAN.splitlines(keepends=True)),
    "separator after each row only": CLEAN.replace("\n", ",\n").replace("pages,", "pages"),
    "spaces after separators": 'buyer, book, pages\nJoão, a.pdf, "1-3,7"\nŁukasz, b.pdf, \n',
    "bars": SEMICOLONS.replace(";", "|"),
    "markdown": "|buyer|book|pages|\n|---|---|---|\n|João|a.pdf|1-3,7|\n|Łukasz|b.pdf||\n",
    "comments above": "# made by: a tool, v2\n" * 300 + CLEAN,
    "comment between rows": CLEAN.replace("\nŁ", "\n# late, unpaid\nŁ"),
    "repeated header": CLEAN.replace("\nŁ", "\n\ufeffBuyer,Book,Pages\nŁ"),
    "note": CLEAN + "Source: the shop,,\n",
    "notes set apart": CLEAN + "\nAll pages are in colour\nExported on 1 March, 9:30\n",
    "row count": CLEAN + "(2 rows)\n",
    "row numbers": ',buyer,book,pages\n0,João,a.pdf,"1-3,7"\n1,Łukasz,b.pdf,\n',
    "spaces after names": CLEAN.replace("buyer", "buyer "),
}


@pytest.mark.parametrize("content", SAVED_TABLES.values(), ids=SAVED_TABLES)
def test_a_table_gives_the_same_rows_however_it_was_saved(save, content):
    assert values(save(content)) == ROWS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('name\nAnn\n"Smith, John"\na;b\n', ["Ann", "Smith, John", "a;b"]),
        ("name;\nAnn;\nBob;\n", ["Ann", "Bob"]),
        ("sep=;\nname\nSmith, John\n", ["Smith, John"]),
        ('name\n 007 \n"a\r\nb"\n1e3\n5" disk\n', [" 007 ", "a\r\nb", "1e3", '5" disk']),
        pytest.param("name\n" + "x" * 500_000, ["x" * 500_000], id="long cell"),
        ("name\n", []),
    ],
)
def test_cells_of_one_column_stay_as_written(save, content, expected):
    assert values(save(content)) == [{"name": cell} for cell in expected]


@settings(deadline=None, derandomize=True)
@given(
    rows=st.lists(st.lists(st.text(' ,;\t"\r\naé1'), min_size=3, max_size=3), max_size=6),
    separator=st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(save, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["a", "b", "c"], *rows])
    expected = [dict(zip("abc", row, strict=True)) for row in rows if "".join(row).strip()]
    assert values(save(text.getvalue())) == expected


@pytest.mark.parametrize("content", ["# id,name\nA,Ann\n", "# by me\n# id,name,\n\nA,Ann,\n"])
def test_the_last_comment_is_the_header_if_it_has_the_columns(save, content):
    assert values(save(content)) == [{"# id": "A", "name": "Ann"}]


SALES = "shop,city,kg\nShell,Rome,2.5\nEsso,Oslo,4\n"


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (SALES + "Total,2,6.5\n", "totals on line 4"),
        (SALES + "\nTOTAL:,,7\n", "totals on line 5"),
        (SALES + ",,6.50\n", "totals on line 4"),
        (SALES.replace("kg\n", "kg\n,,kg\n"), "units on line 2"),
        (SALES.replace("kg\n", "kg\n[-],[-],[kg]\n"), "units on line 2"),
        (SALES + "* estimated weight,,\n", "note on line 4"),
    ],
)
def test_a_row_that_is_not_data_is_passed_over_and_named(save, content, notice):
    assert values(save(content)) == values(save(SALES))
    [reported] = notices(save(content))
    assert f"passed over the {notice}" in reported


@pytest.mark.parametrize(
    "row",
    [
        *("Total,Paris,6.5", ",,7", "Mary Ann Smith,,", "\nBob,,", ",,n/a"),
        *("#1042,,", "# of shops,Rome,3", "Note: x,Rome,3", "shop,Rome,3", "-,-,-", "Ann,Rome,kg"),
    ],
)
def test_a_row_that_may_be_data_is_sent(save, row):
    header, *others = SALES.splitlines()
    expected = dict(zip(header.split(","), row.strip().split(","), strict=True))
    for place in range(3):
        rows = [*others[:place], row, *others[place:]]
        found = values(save("\n".join([header, *rows])))
        assert (len(found), found[place]) == (3, expected)


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (CLEAN, "sep=,"),
        ("a;b\nx;1.000\ny;950\n", "sep=;"),
        ("a;b\nx;1.000\ny;0.95\n", "sep=; decimal=."),
        ("a;b\n1.2;1.000\n1.3;0,95\n", "sep=;"),
        ("a\tb\nx\t1.000\ny\t1.234.567\n", "sep=\t decimal=,"),
    ],
)
def test_rows_carry_the_separator_and_an_unusual_decimal_mark(save, content, hint):
    assert {record.hint for record in records(save(content))} == {hint}


def test_rows_too_long_for_one_read_are_split_as_short_ones_are(save):
    for cut in range(9):
        rows = [
            ["x" * (PIECE - cut), 'a"",\r\n"😀', ""],
            ["1", '"\n' * 3, "y" * 2 * PIECE],
            [*"234"],
        ]
        text = io.StringIO()
        csv.writer(text).writerows([["a", "b", "c"], *rows])
        assert values(save(text.getvalue())) == [dict(zip("abc", r, strict=True)) for r in rows]
    long = "x" * PIECE
    assert [record.line for record in records(save(f'a,b\n"{long}\n",1\n2,3'))] == [2, 4]
    for row in (f'"{long}', f'"{long}"x,1'):
        assert "line 2: a quote" in refusal(save(f"a,b\n{row}\n"))


def test_json_values_too_long_for_one_read_end_where_they_should(save):
    tricky = ["\\", '"]}', "😀[{", {"a": []}]
    for cut in range(3):
        elements = ["x" * cut + '\\"' * PIECE, ["y" * cut, *tricky * 20_000], 1, {"a": tricky}]
        assert values(save(json.dumps(elements, indent=1), "a.json")) == elements
    assert "line 300002: " in refusal(save("[[\n" + "1,\n" * 300_000 + "oops]]", "a.json"))
    assert "not valid JSON" in refusal(save('["' + "x" * 3 * PIECE, "a.json"))


def test_rows_carry_the_line_on_which_they_start(save):
    found = records(save('Orders\n\na,b\n"x\ny",1\n\nz,2\n'))
    assert [(record.line, record.content_type) for record in found] == [(4, JSON), (7, JSON)]


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("a.csv", "Spring orders\n" + CLEAN, "title on line 1, 'Spring orders'"),
        ("a.csv", "Ann,1\nBob,2\n", "looks like data"),
        ("a.csv", "# Exported: today\nname\nAnn\n", "not as a title"),
        ("a.csv", "a,b\nAnn,1\nTotal,1\n", "line 3 as a message"),
        ("a.csv", "a,b\n", "no messages"),
        ("a.txt", "a\n\n \nb\n", "2 blank lines"),
        ("a.jsonl", "[1, 2]\n", "--file-format json"),
    ],
)
def test_what_is_passed_over_is_reported_once(save, name, content, notice):
    [reported] = notices(save(content, name))
    assert notice in reported


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.csv", "", 1, "no header"),
        ("a.csv", "a,b\n1,2\n3\n", 3, "1 cell, but the header on line 1 has 2"),
        ("a.csv", "a,b\n1,2\n3,4,5\n", 3, "3 cells"),
        ("a.csv", "name,note\nAnn,x\nSmith, John,\n", 3, "3 cells"),
        ("a.csv", "a,b\nu,v,w\nx,y,z\n", 2, "column 3, which has no name"),
        ("a.csv", ",name,city\nx,Ann,Rome\ny,Bob,Oslo\n", 2, "column 1, which has no name"),
        ("a.csv", "a,b,a\n1,2,3\n", 1, "two columns are named 'a'"),
        ("a.csv", 'a,b\n1,2\n"3,4\n5,6\n', 3, "quote"),
        ("a.csv", 'a,b\n"1,2\n3,"4"\n', 2, "quote"),
        ("a.csv", 'a,"b\n1,2\n', 1, "quote"),
        ("a.csv", "a,b;c\n1,2;3\n", 1, "sep=;"),
        ("a.csv", "name\nAnn\nSmith, John\nBob\n", 3, "Quote any cell"),
        ("a.csv", "name\nSmith, John\nDoe, Jane\n", 1, "a title or the header"),
        ("a.csv", "tags\nred;new\nblue;old\n", 1, "a title or the header"),
        ("a.csv", "price\n1,5\n2,5\n", 2, "quote any cell"),
        ("a.csv", "Buyers\n\nname\nAnn\n", 1, "a title or the header"),
        ("a.csv", "Orders, March\n\nname,age\nAnn,3\n", 1, "a title or the header"),
        pytest.param("a.csv", b"a\n" + b"x\n" * 9000 + b"Jo\xe3o\n", 9002, "--encoding", id="late"),
        ("a.csv", CLEAN.encode("utf-16"), 1, "--encoding"),
        ("a.txt", "plain".encode("utf-16-le"), 1, "--encoding"),
        ("a.jsonl", '{"a": 1}\n\n{"a": }\n', 3, "not valid JSON"),
        ("a.jsonl", "[\n1\n]\n", 1, "--file-format json"),
        ("a.json", "", 1, "not valid JSON"),
        ("a.json", '[\n1,\n{"a":\n oops}]', 4, "not valid JSON"),
        ("a.json", "[1,\n]", 2, "not valid JSON"),
        ("a.json", "[1,\n2", 2, "not valid JSON"),
        ("a.json", "[1,\nNaN]", 2, "not valid JSON"),
        ("a.json", '["\\ud800 alone"]', 1, "not valid JSON"),
        ("a.json", '{"a": 1}\n{"a": 2}\n', 2, "--file-format jsonl"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_cause(save, name, content, line, cause):
    message = refusal(save(content, name))
    assert f"{name}, line {line}: " in message
    assert cause in message


def test_what_is_not_a_text_file_is_refused(save, tmp_path):
    with zipfile.ZipFile(tmp_path / "orders.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    assert "workbook" in refusal(str(tmp_path / "orders.xlsx"))
    assert "is a folder" in refusal(str(tmp_path))
    assert "gone.csv cannot be read" in refusal(str(tmp_path / "gone.csv"))
    for encoding in ("klingon", "base64"):
        assert "--encoding" in refusal(save(CLEAN), encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig", "cp1252"])
def test_other_encodings_are_read_when_named(save, encoding):
    path = save("name\r\nJoão\r\n".encode(encoding), "NAMES.CSV")
    assert values(path, encoding=encoding) == [{"name": "João"}]


def test_json_values_keep_their_spelling_on_one_line(save):
    exact = ["null", "1.10", "9" * 5000, "1e400", '"a ] \\" b"']
    path = save("[\r\n" + ",\r\n".join(exact) + ',\r\n{ "a":\r\n [1, 2] }]', "a.json")
    assert [(record.line, record.body.decode()) for record in records(path)] == list(
        enumerate([*exact, '{"a":[1,2]}'], 2)
    )
    assert values(save('{"a": [1]}', "a.json")) == [{"a": [1]}]
    assert values(save(" [ ] ", "a.json")) == []
    assert values(save("[1]\n\nnull\r\n", "a.jsonl")) == [[1], None]


def test_json_values_survive_being_cut_at_any_point_by_a_read(save):
    elements = [-12345.5e-10, False, {"a": ["😀 and a long text after it", None]}]
    tail = json.dumps(elements).removeprefix("[")
    for cut in range(len(tail) + 1):
        assert values(save("[".ljust(2**16 - cut) + tail, "a.json")) == elements


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_nesting_is_limited(save, name):
    def nested(depth):
        return save('{"[{":' * depth + "1" + "}" * depth, name)

    assert len(records(nested(MAX_NESTING))) == 1
    assert "nested" in refusal(nested(MAX_NESTING + 1))
    assert "nested" in refusal(nested(100_000))


def test_lines_and_raw(save):
    path = save("\ufeff one \r\n\ntwo\u2028too\rthree", "a.txt")
    assert records(path) == [
        Record(1, b" one ", TEXT),
        Record(3, "two\u2028too".encode(), TEXT),
        Record(4, b"three", TEXT),
    ]
    assert records(save(b"%PDF-\xff\0"), FileFormat.raw) == [Record(1, b"%PDF-\xff\0", BYTES)]


def test_a_body_over_the_limit_is_refused(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(b'"' + b"x" * (MAX_BODY_BYTES + 100) + b'"')
    for file_format in FileFormat:
        assert "over the limit" in refusal(str(path), file_format=file_format)
    path.unlink()


@pytest.mark.parametrize(
    ("name", "start", "each", "end"), [("a.csv", "a\n", "{}\n", ""), ("a.json", "[", '"{}",', "1]")]
)
def test_a_large_file_is_not_held_in_memory(save, name, start, each, end):
    path = save(start + each.format("x" * 1000) * 20_000 + end, name)
    tracemalloc.start()
    try:
        with Source(path, None, "utf-8") as source:
            assert sum(1 for _ in source) >= 20_000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_standard_input_can_be_read_twice():
    program = (
        "from duto.codecs.files import Source\n"
        "with Source('-') as source: print([record.body for _ in 'ab' for record in source])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input="x\ny\n", text=True)
    assert printed == "[b'x', b'y', b'x', b'y']\n"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(fifo := tmp_path / "orders.csv")
    threading.Thread(target=fifo.write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert values(str(fifo)) == ROWS


def test_a_field_is_found_whatever_its_case_or_spaces():
    record = Record(1, b'{"Order ID":12345678901234567890123,"a":"x","A":"\\u00e9"}', JSON)
    assert field_of(record, "order_id") == "12345678901234567890123"
    assert (field_of(record, "a"), field_of(record, "A")) == ("x", "é")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"buyer":"Ann"}', "no field 'id'.*'buyer'"),
        (b'{"id":" ","buyer":"Ann"}', "no text or number.*'buyer'"),
        (b'{"id":null}', "no text or number"),
        (b'{"ID":1,"Id":2}', "several fields"),
        (b"[1]", "no fields"),
    ],
)
def test_a_field_that_cannot_serve_is_refused(body, cause):
    with pytest.raises(UsageError, match=f"Line 7 .*{cause}"):
        field_of(Record(7, body, JSON), "id")
