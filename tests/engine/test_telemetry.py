import json


def test_a_filters_log_lines_carry_its_name_and_trace(project):
    project.write("""
        import logging

        @app.filter("in")
        def work(text):
            logging.getLogger("mine").info("saw %s", text)
            raise duto.Reject("no")
    """)
    id = project.app.pipe("in").send("two\nlines")
    log = project.drain("--log-format", "json", code=3).stderr
    [line] = [line for line in map(json.loads, log.splitlines()) if line["logger"] == "mine"]
    assert (line["message"], line["filter"], line["trace"]) == ("saw two\nlines", "work", id)
    id = project.app.pipe("in").send("b")
    assert f"[work {id}] saw b" in project.drain(code=3).stderr


def test_one_opentelemetry_trace_runs_from_the_sender_to_the_last_filter(project):
    project.write("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        exporter = export.ConsoleSpanExporter(
            out=open("spans.notes", "a"), formatter=lambda span: span.to_json(None) + "\\n"
        )
        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(exporter))

        app.filter("in", to="next", name="first")(lambda text: text)

        @app.filter("next")
        async def last(text):
            raise duto.Reject("no")

        if __name__ == "__main__":
            app.pipe("in").send("a")
    """)
    project.python("app.py")
    project.drain(code=3)
    spans = {span["name"]: span for span in map(json.loads, project.notes("spans"))}
    send, first, last = (spans[name] for name in ("send in", "process in", "process next"))
    assert first["parent_id"] == send["context"]["span_id"]
    assert last["parent_id"] == first["context"]["span_id"]
    assert last["context"]["trace_id"] == send["context"]["trace_id"]
    assert last["status"] == {"status_code": "ERROR", "description": "no"}
