"""Hooks for MkDocs, which put the examples into the site beside the manual."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for path in (ROOT / "examples").rglob("*"):
        name = path.relative_to(ROOT)
        if path.is_file() and not {"__pycache__", "output"} & set(name.parts):
            files.append(File(name.as_posix(), ROOT, config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown, **_):
    """In the site, `docs` is the root and `examples` is inside it."""
    return re.sub(r"(\]\((?:\.\./)*)(?:\.\./(examples/)|docs/)", r"\1\2", markdown)
