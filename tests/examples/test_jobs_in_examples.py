import io
import json
from contextlib import suppress
from pathlib import Path

import httpx
import pikepdf
import pytest

from tests.notebook import notebook_in
from tests.project import PATIENCE, eventually
from tests.servers import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
BOOKS = EXAMPLES / "books"


@pytest.mark.posix("kernel that Wine can run")
def test_the_notebook(project):
    cells = json.loads((EXAMPLES / "primes.ipynb").read_text("utf-8"))["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    with notebook_in(project) as notebook:
        printed = "".join(notebook.run(source).printed for source in sources)
    assert printed == "[4, 168, 9592]\n25\n-1 is negative\n"


def test_the_shop_takes_an_order_reports_its_progress_and_returns_the_book(project):
    write_book = "import samples, pathlib; samples.write_book(pathlib.Path('guide.pdf'))"
    project.python("-c", f"import sys; sys.path.append({str(BOOKS)!r}); {write_book}")
    port = free_port()
    project.spawn("--app-dir", BOOKS, "--port", port, "web:shop", program=["-m", "uvicorn"])
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE) as shop:

        def is_up():
            with suppress(httpx.ConnectError):
                return shop.get("/orders/nothing").status_code == 404

        def order(**changes):
            return shop.post("/orders", json={"buyer": "Ann", "book": "guide.pdf"} | changes)

        eventually(is_up)
        assert [order().status_code, order(pages="", book="../x.pdf").status_code] == [400, 404]
        good, bad, unwanted = (f"/orders/{order(pages=p).json()['id']}" for p in ("1-20", "99", ""))
        assert shop.get(good).json()["state"] == "running"
        assert shop.delete(unwanted).json() == {"cancelled": True}
        project.spawn("run", BOOKS / "pipeline.py")
        with pikepdf.open(io.BytesIO(shop.get(f"{good}/book.pdf").content)) as book:
            assert len(book.pages) == 21
        status = shop.get(good).json()
        assert (status["state"], status["progress"][1]) == ("done", 3)
        assert [shop.get(f"{each}/book.pdf").status_code for each in (bad, unwanted)] == [422, 422]
    assert len(list((project.folder / "delivered").iterdir())) == 1
