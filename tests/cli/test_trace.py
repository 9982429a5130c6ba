import json

import pytest

pytestmark = pytest.mark.any_store

ORDERS = """
    @app.filter("orders", to="parts")
    def split(words: str):
        yield from words.split()

    @app.filter("parts", to="done", backoff=0)
    def work(message: duto.Message[str]):
        if message.body == "flaky" and message.attempt == 1:
            raise OSError("hiccup")
        if message.body == "broken" and not Path("mended").exists():
            raise duto.Reject("out of ink")
        return None if message.body == "dropped" else message.body

    @app.join("done", of="orders", to="out")
    def bind(words: list[str]):
        time.sleep(0.1)
        return words
"""


def whereabouts(trace):
    return sorted((descendant.pipe, descendant.state) for descendant in trace.now)


@pytest.mark.needs("store")
def test_the_tree_of_one_message_among_others(anywhere):
    anywhere.write(ORDERS)
    app = anywhere.app
    id = app.pipe("orders").send("flaky dropped broken", dedupe="order-137")
    anywhere.send("orders", ["other order"])
    assert whereabouts(app.trace("order-137")) == [("orders", "ready")]

    anywhere.drain(code=3)
    trace = app.trace(id)
    assert sorted((hop.filter, hop.attempt, hop.outcome, hop.error) for hop in trace.hops) == [
        ("split", 1, "done", ""),
        ("work", 1, "dead", "out of ink"),
        ("work", 1, "dropped", ""),
        ("work", 1, "failed", "OSError: hiccup"),
        ("work", 2, "done", ""),
    ]
    assert [hop.parent for hop in trace.hops] == [None, id, id, id, id]
    assert whereabouts(trace) == [("done", "parked"), ("parts", "dead")]

    anywhere.touch("mended")
    anywhere.duto("dead", "retry", "parts", "--all")
    anywhere.drain()
    [result] = app.trace("order-137").now
    assert (result.pipe, result.state) == ("out", "ready")
    hops = json.loads(anywhere.duto("trace", result.id, "--json").stdout)["hops"]
    assert [hop["filter"] for hop in hops] == ["split", *["work"] * 5, "bind"]
    assert hops[-1]["took"] >= 0.1
    anywhere.duto("receive", "out")
    assert "was taken out of 'out'" in anywhere.duto("trace", id).stdout


def test_a_trace_with_lost_history_says_what_is_unknown(project):
    project.write("""
        from duto.runner import history

        @app.filter("in", to="middle")
        def first(text):
            return text

        @app.filter("middle")
        def second(text):
            pass

        if Path("forgetful").exists():
            history.MAX_UNWRITTEN_BYTES = 0
            add = history.UnwrittenHistory.add

            def add_and_crowd_out(self, batch):
                add(self, batch)
                add(self, history.StepBatch("other", "other", 0.0, True, False, []))

            history.UnwrittenHistory.add = add_and_crowd_out
    """)
    late = project.app.pipe("in").send("loses its second hop")
    project.drain("--only", "first")
    project.touch("forgetful")
    project.drain()
    early = project.app.pipe("in").send("loses its first hop")
    project.drain("--only", "first")
    (project.folder / "forgetful").unlink()
    project.drain()
    assert whereabouts(project.app.trace(late)) == [("middle", "unknown")]
    assert "unknown fate" in project.duto("trace", late).stdout
    shown = project.duto("trace", early).stdout
    assert "what else came of it is unknown" in shown
    assert "Nothing of it is left" not in shown
