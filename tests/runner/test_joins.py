import random
import time

import pytest

from duto.brokers import open_broker
from duto.brokers.interface import Feature
from tests.project import eventually

pytestmark = [pytest.mark.needs(Feature.JOIN), pytest.mark.any_store]


def test_each_group_joins_once_with_all_its_parts_through_kills(anywhere):
    anywhere.write("""
        @app.filter("orders", to="parts", workers=1)
        def split(order: list[int]):
            yield from range(order[1])

        @app.filter("parts", to="squares", workers=2)
        def square(number: int):
            time.sleep(0.0002)
            return number * number

        @app.join("squares", of="orders", to="out", workers=1)
        def bind(squares: list[int], order: list[int]):
            return [order[0], squares == [n * n for n in range(order[1])]]
    """)
    sizes = [0, 1, 2] + [100] * 200
    anywhere.send("orders", map(list, enumerate(sizes)))
    chance = random.Random(2)
    for _ in range(4):
        runner = anywhere.start("--lease", 1)
        eventually(lambda runner=runner: "Running" in runner.log)
        time.sleep(chance.uniform(0.1, 0.5))
        runner.kill()
        runner.wait()
    anywhere.drain("--lease", 1)
    assert sorted(anywhere.bodies("out")) == [[number, True] for number in range(len(sizes))]
    broker = open_broker(anywhere.url)
    assert broker.open_groups("squares", 1).count == 0
    broker.close()


DROP_SPLIT_OR_FAIL = """
    @app.filter("orders", to="parts")
    def split(words: str):
        yield from words.split()

    @app.filter("parts", to="done")
    def work(word: str):
        note("calls", word)
        if word == "broken" and not Path("mended").exists():
            raise duto.Reject("out of ink")
        if word != "dropped":
            yield from word.split("-")

    @app.join("done", of="orders", to="out")
    def bind(words: list[str]):
        return " ".join(words)
"""


def test_a_dead_part_holds_its_group_until_it_is_retried(anywhere):
    anywhere.write(DROP_SPLIT_OR_FAIL)
    anywhere.send("orders", ["a dropped broken b-c-d e"])
    anywhere.drain(code=3)
    assert anywhere.bodies("out") == []
    [group] = anywhere.status()["filters"]["bind"]["oldest_groups"]
    assert (group["arrived"], group["pending"]) == (5, 1)
    assert "held by a dead letter in 'parts': out of ink" in anywhere.duto("status").stdout

    anywhere.touch("mended")
    anywhere.duto("dead", "retry", "parts", group["dead"][0]["id"])
    anywhere.drain()
    assert anywhere.bodies("out") == ["a broken b c d e"]
    assert len(anywhere.notes("calls")) == 6
    assert anywhere.status()["filters"]["bind"]["open_groups"] == 0


def test_deleting_a_part_discards_its_group_and_a_stray_is_dead(project):
    project.write(DROP_SPLIT_OR_FAIL)
    project.send("orders", ["a broken"])
    project.drain(code=3)
    project.duto("dead", "delete", "parts", "--all")
    project.send("done", ["stray"])
    project.drain(code=3)
    assert project.bodies("out") == []
    assert project.status()["filters"]["bind"]["open_groups"] == 0
    [letter] = project.dead("done")
    assert letter["body"] == "stray"
    assert "no group" in letter["error"]
