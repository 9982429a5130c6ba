"""The docs' examples run, their links lead somewhere, and their tables match the code."""

import re
import shlex
from pathlib import Path

import pytest

from duto.api.declaring import FilterOptions
from duto.brokers import broker_class
from duto.brokers.interface import Feature, Store

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readmes_example(project):
    (project.folder / "shout.py").write_text(blocks("README.md", "python")[0])
    [session] = blocks("README.md", "console")
    commands = [shlex.split(line)[2:] for line in session.splitlines() if line.startswith("$ duto")]
    printed = [project.duto(*command).stdout for command in commands]
    assert printed[-1]
    assert session.endswith(printed[-1])


@pytest.mark.parametrize(
    ("page", "check"),
    [
        ("docs/pipelines.md", "if __name__ == '__main__': test_an_order_is_scored()"),
        ("docs/jobs.md", "assert list(render(2)) == ['page 0', 'page 1']"),
        ("docs/map.md", "assert square(3) == 9"),
        ("docs/pipes.md", "assert orders.peek() == []"),
        (
            "docs/bodies.md",
            "app.pipe('p').send(sent := [re.compile('a', re.I)])\n"
            "assert app.pipe('p').peek()[0].body == sent",
        ),
        (
            "docs/sources.md",
            "import duto.testing\nassert duto.testing.run(app, {}).outputs['orders'] == TABLE",
        ),
        (
            "docs/collecting.md",
            "import duto.testing\n"
            "[name] = duto.testing.run(app, {'rows': [{}, {}]}).outputs['files']"
            "\nassert Path(name).read_text() == '[{}, {}]'",
        ),
        ("docs/failures.md", "assert fetch('data:,page') == b'page'"),
        (
            "docs/limits.md",
            "if __name__ == '__main__': assert app.status().pipes['edits'].delayed == 1",
        ),
        ("docs/workers.md", "assert report('May') is None"),
        ("docs/brokers/README.md", "assert app.pipe('orders').name == 'orders'"),
    ],
)
def test_a_pages_python(project, page, check):
    (project.folder / "page.py").write_text("\n".join([*blocks(page, "python"), check]))
    project.python("page.py")


def test_every_filter_option_is_documented():
    page = (ROOT / "docs/pipelines.md").read_text("utf-8")
    assert [name for name in FilterOptions.__annotations__ if f"`{name}`" not in page] == []


def test_the_table_of_brokers_says_what_they_declare():
    lines = (ROOT / "docs/brokers/README.md").read_text("utf-8").splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if "| " in line]
    table = {name: cells for name, *cells in rows}
    brokers = [broker_class(url) for url in table["URL"]]
    for feature in Feature:
        assert [cell == "yes" for cell in table[feature]] == [
            feature in b.features for b in brokers
        ]
    assert [cell == "yes" for cell in table["store"]] == [issubclass(b, Store) for b in brokers]
    assert table["Largest body, KiB"] == [f"{b.max_body_bytes // 1024:,}" for b in brokers]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
