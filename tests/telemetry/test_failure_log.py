import json
import logging
import traceback

import pytest

from duto.loading import user_traceback
from duto.model.text import storable
from duto.runner.failure_log import FailureLog
from duto.telemetry.tracebacks import parse, rebuild
from tests.runner.parts import delivery


class Declined(Exception):
    pass


def throw(error, cause=None):
    raise error from cause


def raised(error, cause=None):
    try:
        throw(error, cause)
    except BaseException as caught:
        return caught


class Clocked(FailureLog):
    def __init__(self):
        self.time = 0.0
        super().__init__("100%", lambda: self.time)

    def fail(self, count, error, level=logging.ERROR):
        text = user_traceback(raised(error))
        for number in range(count):
            self.add(level, delivery(number), "failed", repr(error), text)


def test_what_is_not_logged_is_counted_soon_and_at_the_end(caplog):
    failures = Clocked()
    failures.fail(50, KeyError())
    failures.report_if_due()
    assert len(caplog.messages) == 10
    failures.time += 3
    failures.report_if_due()
    failures.report_if_due()
    failures.fail(1, KeyError())
    failures.report()
    failures.report()
    assert caplog.messages[10:] == [
        "100%: 40 more dead letters, not logged one by one.",
        "100%: 1 more dead letter, not logged one by one.",
    ]


def test_a_flood_hides_neither_a_new_kind_nor_the_dead_letters(caplog):
    failures = Clocked()
    failures.fail(50, KeyError(), logging.WARNING)
    failures.fail(50, KeyError())
    failures.fail(50, Declined())
    for number in range(50):
        failures.add(logging.ERROR, delivery(0), "failed", f"row {number} has 'x{number}'", "")
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    types = [record.exc_info and record.exc_info[0].__name__ for record in errors]
    assert types == [*["KeyError"] * 10, "Declined", None]


def test_endless_kinds_are_a_flood_too(caplog):
    failures = Clocked()
    for number in range(100):
        failures.fail(1, type(f"Error{number}", (Exception,), {})())
    failures.report()
    assert len(caplog.messages) == 61
    assert "40 more dead letters" in caplog.messages[-1]


def outline(error):
    frames = [(f.filename, f.lineno, f.name) for f in traceback.extract_tb(error.__traceback__)]
    return type(error).__module__, type(error).__qualname__, str(error), frames


@pytest.mark.parametrize(
    "error",
    [
        Declined(),
        ValueError('two\nlines: x\n  File "other.py", line 1, in f\nKeyError: 1'),
        json.JSONDecodeError("no", "", 0),
        SyntaxError("bad"),
    ],
)
def test_a_stand_in_has_the_type_message_frames_and_cause(error):
    cause = raised(OSError("below"))
    stand_in = rebuild(parse(user_traceback(raised(error, cause))))
    assert outline(stand_in) == outline(error)
    assert outline(stand_in.__cause__) == outline(cause)


def test_a_groups_stand_in_leads_to_its_first_member():
    first = raised(Declined("first"), raised(KeyError()))
    inner = raised(ExceptionGroup("inner", [first]))
    group = raised(ExceptionGroup("outer", [inner, raised(OSError())]))
    stand_in = rebuild(parse(user_traceback(group)))
    assert outline(stand_in) == outline(group)
    assert outline(stand_in.__cause__.__cause__) == outline(first)


def test_a_traceback_that_was_cut_keeps_its_type():
    text = user_traceback(raised(Declined("no")))
    for limit in range(2 * len(text.splitlines()[-1]) + 4, len(text)):
        assert type(rebuild(parse(storable(text, limit)))).__name__ == "Declined"


def test_sentry_and_the_users_own_formatter_in_every_process(project):
    project.write("""
        import json, logging, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration

        class InMemory(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    note("events", json.dumps(event))

        sentry_sdk.init(
            transport=InMemory(),
            integrations=[LoggingIntegration(event_level=logging.ERROR)],
            auto_enabling_integrations=False,
            release="1",
        )
        logging.basicConfig(level="INFO", format="%(duto_filter)s|%(duto_trace)s|%(message)s")
        logging.info("importing")

        class Declined(Exception):
            pass

        def pay(number):
            raise Declined(f"card {number}")

        @app.filter("in", attempts=1, workers=1)
        def charge(number):
            pay(number)
    """)
    ids = [project.app.pipe("in").send(number) for number in range(2)]
    log = project.drain(code=3).stderr
    assert "Logging error" not in log
    assert log.count("|None|importing") == 2
    assert f"charge|{ids[1]}|charge: {ids[1]} is a dead letter" in log
    assert log.count('    raise Declined(f"card {number}")') == 2

    first, second = map(json.loads, project.notes("events"))
    assert first["logentry"]["message"] == second["logentry"]["message"]
    assert second["extra"]["duto_trace"] == ids[1]
    [error] = second["exception"]["values"]
    assert (error["module"], error["type"], error["value"]) == ("app", "Declined", "card 1")
    frames = [
        (frame["module"], frame["function"], frame["context_line"].strip())
        for frame in error["stacktrace"]["frames"]
    ]
    assert frames[-2:] == [
        ("app", "charge", "pay(number)"),
        ("app", "pay", 'raise Declined(f"card {number}")'),
    ]
