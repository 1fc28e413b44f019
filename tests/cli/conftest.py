import shutil
from pathlib import Path

import pytest

from tests.cli.support import Cli
from tests.core.conftest import broker, clock

__all__ = ["broker", "clock"]


@pytest.fixture
def cli(tmp_path):
    with Cli(tmp_path) as command:
        yield command


@pytest.fixture
def faulty(cli, tmp_path):
    """Gives the environment in which `cli`'s file is behind an adapter with this fault."""
    metadata = tmp_path / "site" / "faulty-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[redeliver.adapters]\nfaulty = faulty_adapter:FaultyAdapter\n")
    shutil.copy(Path(__file__).with_name("faulty_adapter.py"), metadata.parent)
    url = cli.url.replace("sqlite", "faulty", 1)
    return lambda fault="": {"PYTHONPATH": str(metadata.parent), "REDELIVER_BROKER": url, "FAULT": fault}
