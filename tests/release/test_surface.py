"""A program that was written against a release still finds all that it used."""

import json
from pathlib import Path

import pytest

from tests.release.inside import describe_class, parameters
from tests.release.survey import Survey, breaks, shape

PINNED = sorted(Path(__file__).parent.glob("*/surface.json"))


def test_nothing_that_was_released_is_gone_or_changed(project):
    found = Survey(project).take()
    assert PINNED
    for path in PINNED:
        assert list(breaks(json.loads(path.read_text()), found)) == [], path.parent.name


def between(before, after):
    return list(breaks({"it": list(before)}, {"it": list(after)}))


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda body, wait=0, more=1, *, key=None, new=2: 0, []),
        (lambda body=None, wait=0, key=None: 0, []),
        (lambda body, wait=0, *, key=None, new: 0, ["it now requires new"]),
        (lambda body, wait=1, *, key=None: 0, ["it no longer: wait defaults to 0"]),
        (lambda body, *, wait=0, key=None: 0, ["it no longer: takes wait at 1"]),
        (lambda body, /, wait=0, *, key=None: 0, ["it no longer: takes body="]),
    ],
)
def test_a_signature_may_only_grow(later, expected):
    assert between(parameters(lambda body, wait=0, *, key=None: 0), parameters(later)) == expected


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"hops": [{"took": 2, "state": "dead", "new": 1}]}, []),
        ({"hops": [{"took": "2", "state": "dead"}]}, ["it no longer: /hops[]/took is a number"]),
        ({"hops": [{"took": 2, "state": "lost"}]}, ["it no longer: /hops[]/state can be dead"]),
    ],
)
def test_json_may_only_grow(later, expected):
    assert between(shape({"hops": [{"took": 0.5, "state": "dead"}]}), shape(later)) == expected


def test_a_lost_method_or_base_is_noticed():
    def described(base, **members):
        found = describe_class("E", type("E", (base,), members), is_made_by_users=True)
        return {name: list(facts) for name, facts in found}

    assert list(breaks(described(Exception, stop=lambda self: 0), described(BaseException))) == [
        "E no longer: has stop",
        "E no longer: is caught as Exception",
        "E.stop is gone",
    ]
