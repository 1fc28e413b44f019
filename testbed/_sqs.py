"""moto's imitation of SQS. It keeps everything in memory, so a restart empties it."""

import importlib.util
import sys
from pathlib import Path

from ._errors import BrokerUnavailable
from ._launch import HOST, Launch, address, free_ports

# Keeps boto3, in the server and in its clients, from asking a cloud's metadata service for credentials.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}


class Moto:
    def fetch(self) -> str:
        if importlib.util.find_spec("moto") is None:
            raise BrokerUnavailable("moto is missing. Run `pip install 'moto[server]'`.")
        return sys.executable

    def configure(self, home: Path) -> Launch:
        ports = free_ports("http")
        command = [
            self.fetch(),
            "-u",
            "-P",
            str(Path(__file__).parent / "python" / "launch_moto.py"),
            "-H",
            HOST,
            "-p",
            str(ports["http"]),
        ]
        url = address("sqs", ports["http"], "testing", "testing")
        return Launch(command, "Running on", url, ports, env=NO_METADATA)


SERVERS = {"sqs": Moto()}
