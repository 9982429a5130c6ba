"""Other programs choose the ids of what they put on a plain queue, and may reuse them."""

from contextlib import closing

from duto.brokers import open_broker
from tests.brokers.conformance.holder import message


def test_each_body_of_an_id_reused_on_rabbitmq_is_joined_but_not_a_repeat(project, servers):
    edge = servers.shared("rabbitmq").new_url()
    project.write(f"""
        app.pipe("in", url={edge!r})

        @app.filter("in", to="orders")
        def enter(message: duto.Message[str]):
            note("ids", f"{{message.id}} {{message.trace}}")
            return message.body

        app.filter("orders", to="parts", name="split")(lambda text: (c for c in text))
        app.filter("parts", to="done", name="upper")(lambda letter: letter.upper())
        app.join("done", of="orders", to="out", name="bind")(lambda parts: "".join(parts))
    """)
    with closing(open_broker(edge)) as broker:
        broker.send([message(body, id="order-1") for body in ("ab", "cd", "ab")])
        sent = type(project.app)(url=edge).pipe("in").send("ef")
        broker.send([message("gh", id=sent)])
    project.drain()
    assert sorted(project.bodies("out")) == ["AB", "CD", "EF", "GH"]
    assert set(project.notes("ids")) == {"order-1 order-1", f"{sent} {sent}"}
    trace = project.app.trace("order-1")
    assert [hop.parent for hop in trace.hops if hop.filter == "split"] == ["order-1"] * 2
    assert [(each.pipe, each.state) for each in trace.now] == [("out", "ready")] * 2
    assert not trace.is_partial
