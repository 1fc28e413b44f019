"""Gives tests their real brokers. See docs/development.md."""

import gc
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import testbed
from redeliver._worker import stall_watch

settings.register_profile(
    "redeliver",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("redeliver")

# A product's tests run one after another in one process. The longest start first, so that all end together.
SLOWEST_FIRST = ("kafka", "pulsar", "sqs", "activemq", "artemis", "rabbitmq", "postgres", "redis")

# These count as marked `slow`: they build wheels, start many processes or handle very many messages.
SLOW = (
    "tests/cli/test_demo_and_doctor.py",
    "tests/cli/test_installed.py",
    "tests/cli/test_run.py",
    "tests/contracts/test_from_another_repository.py",
    "tests/contracts/test_suite_bites.py",
    "tests/docs/test_commands.py::test_the_on_call",
    "tests/docs/test_commands.py::test_the_quick_start",
    "tests/sqlite/test_contract.py",
    "tests/sqlite/test_queues.py::test_100_000",
    "tests/testbed/test_fixtures.py",
)

# On a server these contract cases count as marked `everywhere`: they are costly, and others there come close to them.
COSTLY_ON_A_SERVER = (
    "test_a_confirmed_letter_outlasts_its_sender",
    "test_a_confirmed_retry_outlasts_its_sender",
    "test_a_dead_letter_that_is_too_large_is_kept_whole_or_refused",
    "test_a_released_retry_returns_with_its_history",
    "test_a_rolling_deploy_condemns_nothing",
    "test_a_subscription_keeps_its_place_while_it_has_no_worker",
    "test_close_gives_back_what_was_neither_acked_nor_released",
    "test_each_message_of_a_batch_has_its_own_fields_and_delay",
    "test_letters_go_to_the_destination_that_the_policy_names",
    "test_two_sources_with_one_subscriptions_name_keep_their_own_retries",
    "TestClassic::test_a_backlog_is_kept_whole_or_refused",
)

_OF_A_SERVER = ("kill", "restart", "stop", "freeze", "thaw", "ports", "home", "log", "env", "processes")
_OF_A_CLUSTER = ("nodes", "helpers", "members", "leader", "node_of", "recover")

_servers = {}
_unavailable = {}


class ForeignServer:
    """A broker that somebody else runs, of which only the URL is known."""

    def __init__(self, name, url):
        self.name = name
        self.url = url

    def __getattr__(self, attribute):
        if attribute not in (*_OF_A_SERVER, *_OF_A_CLUSTER):
            raise AttributeError(attribute)
        pytest.skip(
            f"needs `{attribute}` of a broker that the testbed started, and this one is not: "
            f"unset {testbed.variable(self.name)}"
        )


def pytest_addoption(parser):
    parser.addoption("--everywhere", action="store_true", help="run every test on every version of every broker")
    parser.addoption("--quick", action="store_true", help="run only the tests that need no server and are not slow")


def pytest_configure(config):
    config.addinivalue_line("markers", f"broker(name): needs a real broker, one of {', '.join(testbed.NAMES)}")
    config.addinivalue_line("markers", "everywhere: runs only with --everywhere")
    config.addinivalue_line("markers", "slow: needs no server, but is left out of --quick")
    config.option.loadscopereorder = False  # xdist would put the group with the most tests first

    # A shell starts a background job with SIGINT ignored, and every process that a test starts would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    state = tempfile.TemporaryDirectory(prefix="redeliver-state-", ignore_cleanup_errors=True)
    config.add_cleanup(state.cleanup)
    os.environ["REDELIVER_STATE_DIR"] = state.name
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def _broker_of(item):
    mark = item and item.get_closest_marker("broker")
    if mark and (len(mark.args) != 1 or mark.args[0] not in testbed.NAMES):
        raise pytest.UsageError(f"{item.nodeid}: the mark `broker` takes one of {', '.join(testbed.NAMES)}")
    return mark.args[0] if mark else None


def _product_of(name):
    return name.partition("-")[0]


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if item.nodeid.endswith(COSTLY_ON_A_SERVER) and _broker_of(item):
            item.add_marker(pytest.mark.everywhere)
    unwanted = set() if config.getoption("--everywhere") else {"everywhere"}
    if config.getoption("--quick"):
        unwanted |= {"broker", "slow"}
    left_out = {item for item in items if any(mark.name in unwanted for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if (name := _broker_of(item)) and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(_product_of(name)))


@pytest.hookimpl(wrapper=True, specname="pytest_collection_modifyitems")
def pytest_keep_each_broker_together(items):
    """Sorts last of all, because pytest reorders tests by their fixtures."""

    def place(item):
        name = _broker_of(item) or ""
        product = _product_of(name)
        return (not name, SLOWEST_FIRST.index(product) if product in SLOWEST_FIRST else len(SLOWEST_FIRST), name)

    yield
    items.sort(key=place)


def pytest_collection_finish():
    """Else each full pass of the garbage collector walks every collected test, and stops all threads meanwhile."""
    gc.collect()
    gc.freeze()


def _or_skip(name, action):
    """Run `action` on the broker, remembering a failure so that each test doesn't wait for it again."""
    if name not in _unavailable:
        try:
            return action(name)
        except testbed.BrokerUnavailable as error:
            _unavailable[name] = f"{error}\nTo use a broker of your own, set {testbed.variable(name)}."
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(_unavailable[name], pytrace=False)
    pytest.skip(_unavailable[name])


def pytest_runtest_setup(item):
    # Also covers the tests that start a broker with settings of their own.
    if (name := _broker_of(item)) and not os.environ.get(testbed.variable(name)):
        _or_skip(name, testbed.fetch)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        for name in set(_servers) - {_broker_of(nextitem)}:
            _servers.pop(name).stop()


def pytest_sessionfinish():
    while _servers:
        _servers.popitem()[1].stop()


@pytest.fixture(autouse=True)
def _narrow_sweep(request):
    """A pass over a server's dead letters can take a second, so the contract suite interrupts fewer of them."""
    with pytest.MonkeyPatch.context() as patch:
        if _broker_of(request.node) and not request.config.getoption("--everywhere"):
            patch.setenv("REDELIVER_CONTRACTS_SWEEP", os.environ.get("REDELIVER_CONTRACTS_SWEEP", "2"))
        yield


@pytest.fixture(autouse=True)
def _no_waits_for_aws(request):
    """On moto a new queue works at once, and a short poll misses nothing."""
    with pytest.MonkeyPatch.context() as patch:
        if _broker_of(request.node) == "sqs" and not request.config.getoption("--everywhere"):
            patch.setattr("redeliver_kombu.sqs._queues._NEW_FOR", 0)
            patch.setattr("redeliver_kombu.sqs._browser._POLL", 0)
        yield


@pytest.fixture
def quick_stalls(monkeypatch):
    """Workers in this process ask about their backlog every 0.5 s, and call it a stall after 1.5 s."""
    quick = stall_watch.Patience(look=0.5, idle_look=0.5, stall=1.5, answer=10.0, refresh=2.0, longest=3.0)
    monkeypatch.setattr(stall_watch, "PATIENCE", quick)


@pytest.fixture(autouse=True)
def _quick_stalls_in_the_contract(request):
    if "a_forgotten_consumer_is_found" in request.node.name and not request.config.getoption("--everywhere"):
        request.getfixturevalue("quick_stalls")


@pytest.fixture
def server(request):
    """The running broker that the test's `broker` mark names, shared by all tests with that mark."""
    name = _broker_of(request.node)
    if name is None:
        pytest.fail('the fixture `server` needs a mark such as @pytest.mark.broker("pulsar")', pytrace=False)
    if url := os.environ.get(testbed.variable(name)):
        found = testbed.find(name)
        if found is None or found.url != url:
            return ForeignServer(name, url)
    else:
        if name not in _servers:
            _servers[name] = _or_skip(name, testbed.start)
        found = _servers[name]
    if isinstance(found, testbed.Cluster):
        found.recover()
    elif not found.running:  # a test that killed it may have failed before the restart
        found.restart()
    return found


@pytest.fixture
def broker_url(server):
    return server.url


@pytest.fixture
def restart_broker(server):
    """A callable that kills the broker with SIGKILL, starts it on the same data and returns when it is ready."""
    if server.name == "sqs":
        pytest.skip("moto keeps its queues in memory, so a restart proves nothing")
    return server.restart
