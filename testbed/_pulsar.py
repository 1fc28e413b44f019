"""A standalone Pulsar, with stock delay settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import _java
from ._launch import HOST, Launch, address, free_ports, write
from ._tls import certificate

_OPENS = (
    "java.base/java.io",
    "java.base/java.nio",
    "java.base/java.util.zip",
    "java.base/sun.net",
    "java.base/jdk.internal.misc",
    "java.base/jdk.internal.platform",
    "java.management/sun.management",
    "jdk.management/com.sun.management.internal",
)
_LOGGING = """appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d{ISO8601} %p %c{1} %m%n
rootLogger.level=warn
rootLogger.appenderRef.out.ref=out
"""


@dataclass(frozen=True)
class Pulsar:
    version: str

    def fetch(self) -> str:
        # This one is not published on its own.
        etcd = "<groupId>org.apache.pulsar</groupId><artifactId>jetcd-core-shaded</artifactId>"
        exclusions = f"<exclusions><exclusion>{etcd}</exclusion></exclusions>"
        broker = _java.dependency(f"org.apache.pulsar:pulsar-broker:{self.version}", exclusions)
        logging = [_java.dependency(f"org.apache.logging.log4j:log4j-{x}") for x in ("api", "core", "slf4j2-impl")]
        parent = f"org.apache.pulsar:pulsar:{self.version}"
        return _java.jars(f"pulsar-{self.version}", [broker, *logging], managed_by=parent)

    def configure(
        self, home: Path, *, conf: Mapping[str, object] | None = None, tls: bool = False, full_jit: bool = False
    ) -> Launch:
        ports = free_ports("pulsar", "http", tls=tls)
        settings: dict[str, object] = {
            "clusterName": "standalone",
            "bindAddress": HOST,
            "advertisedAddress": HOST,
            "brokerServicePort": ports["pulsar"],
            "webServicePort": ports["http"],
            "managedLedgerDefaultEnsembleSize": 1,
            "managedLedgerDefaultWriteQuorum": 1,
            "managedLedgerDefaultAckQuorum": 1,
            "allowLoopback": True,
            "listeningInterface": "lo",
            "diskUsageThreshold": 0.999,
            "diskUsageWarnThreshold": 0.99,
            # As in the distribution's file. With the code's default, one full chunk stalls every topic.
            "nettyMaxFrameSizeBytes": 5253120,
        }
        if tls:
            made = certificate(home / "tls")
            settings |= {
                "brokerServicePortTls": ports["tls"],
                "tlsCertificateFilePath": made.cert,
                "tlsKeyFilePath": made.key,
                "tlsTrustCertsFilePath": made.cert,
            }
        settings |= conf or {}
        lines = (f"{key}={str(v).lower() if isinstance(v, bool) else v}\n" for key, v in settings.items())
        flags = [
            "-Xmx1g",
            "-XX:MaxDirectMemorySize=1g",
            f"-Dlog4j2.configurationFile={write(home / 'log4j2.properties', _LOGGING)}",
            *(f"--add-opens={package}=ALL-UNNAMED" for package in _OPENS),
        ]
        command = [
            *_java.launcher("LaunchPulsar", self.fetch(), full_jit=full_jit, flags=flags),
            *("--config", write(home / "standalone.conf", "".join(lines))),
            *("--no-functions-worker", "--no-stream-storage"),
            *("--metadata-dir", str(home / "metadata")),
            *("--bookkeeper-dir", str(home / "bookkeeper")),
        ]
        tls_url = address("pulsar+ssl", ports["tls"]) if tls else None
        return Launch(command, _java.READY, address("pulsar", ports["pulsar"]), ports, tls_url)


SERVERS = {"pulsar": Pulsar("4.2.4")}
EXTRA_SERVERS = {"pulsar-4.0": Pulsar("4.0.7")}
CHAOS_SETTINGS = {"send_timeout_seconds": 4}
