import functools

import pytest

import redeliver
from tests.console import support


@pytest.fixture
def broker():
    with redeliver.connect("stage://") as connection:
        yield connection
        connection._adapter.go_on.set()


@pytest.fixture
def stage(broker):
    return broker._adapter


@pytest.fixture
def bury(broker, tmp_path):
    return functools.partial(support.bury, broker, tmp_path)


@pytest.fixture
def visitor(broker):
    with support.console_on(broker) as client:
        yield client
