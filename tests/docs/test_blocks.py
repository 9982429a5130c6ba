"""Every code block of the README and the manual runs, and prints what its page shows."""

import configparser
import json
import re
import shlex

import pytest
import yaml

from tests.docs.reader import PAGES, ROOT, Reader, blocks_of, only_block

pytestmark = pytest.mark.posix("shell")

NOT_CODE = ("", "text")
TESTED_ELSEWHERE = {
    ("docs/brokers/rabbitmq.md", "sh"): "tests/brokers/transports/test_rabbitmq.py",
    ("docs/dashboard.md", "nginx"): "tests/dashboard/test_deployments.py",
    ("docs/database.md", "sql"): "tests/database/test_tables.py",
    **{
        ("docs/deployment.md", language): "tests/docs/test_blocks.py"
        for language in ("ini", "dockerfile", "yaml")
    },
}
TESTING = "import duto.testing\n"
CHECKS = {
    "bodies": "app.pipe('p').send(sent := [re.compile('a', re.I)])\n"
    "assert app.pipe('p').peek()[0].body == sent",
    "brokers/azure": "assert app.pipe('orders').peek()[0].body == 'for an Azure Function'",
    "brokers/postgres": "assert app.pipe('orders').peek()[0].body == {'id': 17}",
    "brokers/rabbitmq": "assert (body, greetings.peek()[0].body) == (b'from Duto', 'from pika')",
    "collecting": f"{TESTING}[name] = duto.testing.run(app, {{'rows': [1, 2]}}).outputs['files']\n"
    "assert Path(name).read_text() == '[1, 2]'",
    "database": "assert app.pipe('shipping').peek()",
    "failures": "assert fetch('data:,page') == b'page'",
    "jobs": "assert list(render(2)) == ['page 0', 'page 1']",
    "limits": "assert app.status().pipes['edits'].delayed == 1",
    "pipelines": "test_an_order_is_scored()",
    "pipes": "assert orders.peek() == []",
    "sources": f"{TESTING}assert duto.testing.run(app, {{}}).outputs['orders'] == TABLE",
    "testing": "with duto.testing.sandbox(app) as box: test_a_new_user_is_reminded(box)",
}
"""Run after the Python of a page, if that shows no result by itself."""


@pytest.fixture
def reader(tmp_path, servers):
    with Reader(tmp_path, servers) as made:
        yield made


def code_of(page):
    code = [block for block in blocks_of(page) if block.file or block.language not in NOT_CODE]
    return [block for block in code if (page, block.language) not in TESTED_ELSEWHERE]


def name_of(page):
    """A test whose id names RabbitMQ runs beside the others that have started it."""
    needs_it = any("amqp://" in block.text for block in code_of(page))
    return f"{page} on rabbitmq" if needs_it else page


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=name_of)
def test_a_page(reader, page):
    """Python that names no file is put together, and run as a script at the end."""
    script = []
    for block in code_of(page):
        if block.file:
            reader.save(block.file, block.text)
        elif block.language == "python":
            script.append(block.text)
        else:
            assert block.language in ("console", "sh"), f"No test runs this {block.language}"
            reader.follow(block)
    if script:
        check = CHECKS.get(page.removeprefix("docs/").removesuffix(".md"), "pass")
        script += ["if __name__ == '__main__':", re.sub(r"(?m)^", "    ", check)]
        reader.save("page.py", "\n".join(script))
        reader.type("python page.py")


@pytest.mark.parametrize(("block", "test"), TESTED_ELSEWHERE.items(), ids=str)
def test_the_other_tests_do_read_their_pages(block, test):
    assert only_block(*block)
    assert (ROOT / test).read_text().count(block[0]) > (test == "tests/docs/test_blocks.py")


def test_the_commands_in_the_files_for_deployment(reader):
    page = "docs/deployment.md"
    reader.save("pipeline.py", only_block("README.md", "python"))
    unit = configparser.ConfigParser()
    unit.read_string(only_block(page, "ini"))
    reader.type("duto " + unit["Service"]["ExecStart"].partition(" ")[2] + " &")

    command = json.loads(re.search("CMD (.*)", only_block(page, "dockerfile"))[1])
    reader.type(shlex.join(command) + " &")
    reader.type("curl -fs localhost:8080/healthz")

    container = yaml.safe_load(only_block(page, "yaml").replace("/tmp/", ""))
    reader.type(shlex.join(container["command"]) + " &")
    reader.type(shlex.join(container["livenessProbe"]["exec"]["command"]))
