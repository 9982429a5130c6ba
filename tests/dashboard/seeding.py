"""Leaving in a broker what a runner would, without the cost of its workers."""

from contextlib import closing

from duto.brokers import open_broker
from duto.control.catalog import Catalog
from duto.model.records import Death, Settlement
from tests.brokers.conformance.holder import Holder

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"


def record(app, specs):
    locator = app._locator
    locator.call(lambda broker: Catalog(broker).publish(locator.plan(specs), set()))


def bury(project, pipe, errors):
    """Make dead letters of the pipe's first messages."""
    with closing(open_broker(project.url)) as broker:
        runner = Holder(broker)
        deaths = list(map(Death, runner.gather(len(errors), pipe), errors))
        runner.exchange(settled={pipe: Settlement(dead=deaths)}, last=True)


def card(page, name):
    return page.locator(".filter").filter(has=page.get_by_text(name, exact=True))


def answer(page, button, *, accept):
    """Press a button that asks first. Gives the question."""
    questions = []

    def reply(dialog):
        questions.append(dialog.message)
        dialog.accept() if accept else dialog.dismiss()

    page.once("dialog", reply)
    button.click()
    return questions[0]
