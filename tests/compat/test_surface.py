"""A program that was written against a release keeps working."""

import abc

import pytest

from tests.compat import surface


def test_the_public_interface_only_grows():
    assert not (broken := surface.breaks(surface.recorded(), surface.current())), "\n".join(broken)


def facts(function):
    return {"f", *surface.of_function("f", function)}


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, b=1: None, "gone: f(c=)"),
        (lambda b, a=1, *, c=2: None, "gone: f(a at 0)"),
        (lambda a, *, b=1, c=2: None, "gone: f(b at 1)"),
        (lambda a, b, *, c=2: None, "new demand: f needs b"),
        (lambda a, b=1, *, c=2, d: None, "new demand: f needs d"),
    ],
)
def test_a_change_that_breaks_callers_is_noticed(changed, complaint):
    assert complaint in surface.breaks(facts(lambda a, b=1, *, c=2: None), facts(changed))


def test_new_options_and_new_defaults_break_nothing():
    assert surface.breaks(facts(lambda a, *, c=2: None), facts(lambda a=0, c=2, *, d=3: None)) == []


def test_a_new_abstract_method_is_noticed():
    class Base(abc.ABC):
        @abc.abstractmethod
        def added(self): ...

    assert surface.breaks({"B"}, {"B", *surface.of_class("B", Base)}) == ["new demand: B needs an override of added"]
