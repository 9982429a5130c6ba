import json
import textwrap
from urllib.parse import urlsplit

import duto
from tests.project import Project

TRACED = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        exporter = export.ConsoleSpanExporter(
            out=open("spans.notes", "a"), formatter=lambda span: span.to_json(None) + "\\n"
        )
        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(exporter))
"""


def spans_of(project):
    return {span["name"]: span for span in map(json.loads, project.notes("spans"))}


def test_a_filters_log_lines_carry_its_name_and_trace(project):
    project.write("""
        import logging

        @app.filter("in")
        def work(text):
            logging.getLogger("mine").info("saw %s", text, extra={
                "order": {"ids": [1]}, "level": 7, "file": Path("a"), "odd": float("nan")
            })
            raise duto.Reject("no")
    """)
    id = project.app.pipe("in").send("two\nlines")
    log = project.drain("--log-format", "json", code=3).stderr
    [line] = [line for line in map(json.loads, log.splitlines()) if line["logger"] == "mine"]
    assert (line["message"], line["filter"], line["trace"]) == ("saw two\nlines", "work", id)
    assert (line["order"], line["file"], line["odd"]) == ({"ids": [1]}, "a", "nan")
    assert (line["level"], line["extra_level"]) == ("INFO", 7)
    [death] = [line for line in map(json.loads, log.splitlines()) if line["level"] == "ERROR"]
    assert (death["filter"], death["trace"]) == ("work", id)
    assert 'raise duto.Reject("no")' in death["message"]

    id, _ = map(project.app.pipe("in").send, "bc")
    log = project.drain(code=3).stderr
    assert f"[work {id}] saw b" in log
    assert (log.count("is a dead letter"), log.count("Traceback")) == (2, 1)


def test_one_opentelemetry_trace_runs_from_the_sender_to_the_last_filter(project):
    project.write(
        TRACED
        + """
        app.filter("in", to="next", name="first")(lambda text: text)

        @app.filter("next")
        async def last(text):
            raise duto.Reject("no")

        if __name__ == "__main__":
            app.pipe("in").send("a")
    """
    )
    project.python("app.py")
    project.drain(code=3)
    spans = spans_of(project)
    send, first, last = (spans[name] for name in ("send in", "process in", "process next"))
    assert first["parent_id"] == send["context"]["span_id"]
    assert last["parent_id"] == first["context"]["span_id"]
    assert last["context"]["trace_id"] == send["context"]["trace_id"]
    assert last["status"] == {"status_code": "ERROR", "description": "no"}
    assert last["attributes"]["error.type"] == "duto.errors.Reject"
    assert not {"error.type", "messaging.batch.message_count"} & {*first["attributes"]}
    assert [link["context"]["span_id"] for link in first["links"]] == [send["context"]["span_id"]]


def test_with_no_provider_only_a_message_that_carries_a_span_is_traced(project):
    project.write("""
        import sys
        from opentelemetry import trace

        @app.filter("in", to="out")
        def look(text):
            return [text, sys._getframe(1).f_code.co_name == "call_one"]
    """)
    parent = {"traceparent": f"00-{7:032x}-{8:016x}-01"}
    project.send("in", [duto.Message("a", headers={"x": "y"}), duto.Message("b", headers=parent)])
    project.drain()
    plain, traced = project.app.pipe("out").peek()
    assert (plain.body, traced.body, traced.headers) == (["a", False], ["b", True], parent)


def test_a_provider_that_a_call_sets_up_traces_the_later_calls(project):
    project.write(f"""
        import opentelemetry.trace

        @app.filter("in", workers=1)
        def work(text):
            if text == "first":
                exec({textwrap.dedent(TRACED)!r}, {{}})
    """)
    project.send("in", ["first", "second"])
    project.drain()
    assert len(project.notes("spans")) == 1


def test_spans_have_what_the_messaging_conventions_ask_for(servers, tmp_path):
    url = servers.shared("postgres").new_url()
    with Project(tmp_path, url) as project:
        project.write(
            TRACED
            + """
        app.filter("many", name="many", batch=3, batch_wait=60, workers=1)(lambda numbers: None)
        app.filter("one", name="one", batch=1, attempts=1, workers=1)(lambda numbers: 1 / 0)

        @app.filter("slow", timeout=0.05, attempts=1, workers=1)
        async def slow(number):
            await asyncio.sleep(60)

        if __name__ == "__main__":
            app.pipe("many").send_many(range(3))
            app.pipe("one").send(1)
            note("id", app.pipe("slow").send(1))
            try:
                app.pipe("refused").send(object())
            except duto.DutoError:
                pass
        """
        )
        project.python("app.py")
        project.drain(code=3)
    spans = spans_of(project)
    found = {name: span["attributes"] for name, span in spans.items()}
    assert found["process many"] == {
        "messaging.system": "duto",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "many",
        "messaging.batch.message_count": 3,
        "server.address": "127.0.0.1",
        "server.port": urlsplit(url).port,
        "duto.filter": "many",
    }
    assert len(spans["process many"]["links"]) == 3
    assert found["process one"]["messaging.batch.message_count"] == 1
    assert found["process one"]["error.type"] == "ZeroDivisionError"
    assert found["process slow"]["error.type"] == "timeout"
    assert [found["process slow"]["messaging.message.id"]] == project.notes("id")
    assert found["send refused"]["error.type"].startswith("duto.")
    assert not {"error.type", "messaging.batch.message_count"} & {*found["send one"]}
    assert found["send many"]["messaging.batch.message_count"] == 3
    assert found["send many"]["server.address"] == "127.0.0.1"
    assert [found["send slow"]["messaging.message.id"]] == project.notes("id")
