"""The site builds, the docs' links lead somewhere, and their tables match the code."""

import inspect
import re

import pytest

import duto
import duto.testing
from duto.api.declaring import FilterOptions
from duto.brokers import broker_class
from duto.brokers.interface import Feature, Store
from tests.docs.reader import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")]


def test_the_site_builds_with_every_public_name_explained(project):
    project.python(
        "-m", "mkdocs", "build", "-f", ROOT / "mkdocs.yml", "-d", project.folder / "site"
    )
    reference = (project.folder / "site/reference.html").read_text("utf-8")
    for module in (duto, duto.testing):
        for name in module.__all__:
            public = getattr(module, name)
            assert re.search(rf'id="duto\.(testing\.)?{name}"', reference)
            members = [each for key, each in vars(public).items() if not key.startswith("_")]
            for each in (public, *filter(inspect.isfunction, members)):
                # A dataclass with no docstring gets its signature as one.
                assert each.__doc__ and not each.__doc__.startswith(f"{name}("), each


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
