"""ActiveMQ Classic and Artemis, each with a STOMP and a JMS listener."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

from . import _java
from ._launch import HOST, Launch, address, free_ports, write
from ._tls import certificate

_LOGGER = "org.slf4j:slf4j-simple:2.0.17"
_FLAGS = ("-Xmx768m", "-Dorg.slf4j.simpleLogger.showDateTime=true")

_CLASSIC = """<beans xmlns="http://www.springframework.org/schema/beans">
  <broker xmlns="http://activemq.apache.org/schema/core" dataDirectory="${{data}}" {attributes}>
    {xml}
    <transportConnectors>
      <transportConnector name="stomp" uri="stomp://{host}:${{stomp}}?transport.tcpNoDelay=true"/>
      <transportConnector name="jms" uri="tcp://{host}:${{jms}}"/>
      {secure}
    </transportConnectors>
  </broker>
</beans>
"""
_ARTEMIS = """<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <name>testbed</name>
    <security-enabled>{secured}</security-enabled>
    <jmx-management-enabled>false</jmx-management-enabled>
    <journal-type>NIO</journal-type>
    <max-disk-usage>-1</max-disk-usage>
    <bindings-directory>${{data}}/bindings</bindings-directory>
    <journal-directory>${{data}}/journal</journal-directory>
    <large-messages-directory>${{data}}/large</large-messages-directory>
    <paging-directory>${{data}}/paging</paging-directory>
    <acceptors>
      <acceptor name="stomp">tcp://{host}:${{stomp}}?protocols=STOMP,CORE{acceptor}</acceptor>
      <acceptor name="jms">tcp://{host}:${{jms}}?protocols=CORE</acceptor>
      {secure}
    </acceptors>
    {xml}
  </core>
</configuration>
"""
# What `artemis create` writes, as far as it bears on delivery.
_ARTEMIS_ADDRESSES = '<addresses><address name="DLQ"><anycast><queue name="DLQ"/></anycast></address></addresses>'
_ARTEMIS_DEFAULTS = """<address-setting match="#">
  <dead-letter-address>DLQ</dead-letter-address>
  <auto-delete-queues>false</auto-delete-queues>
  <auto-delete-addresses>false</auto-delete-addresses>
</address-setting>"""
_ARTEMIS_PERMISSIONS = (
    *("createAddress", "deleteAddress", "createDurableQueue", "deleteDurableQueue"),
    *("createNonDurableQueue", "deleteNonDurableQueue", "send", "consume", "browse", "manage"),
)


def _launch(
    launcher: list[str], home: Path, config: str, ports: dict[str, int], users: Mapping[str, str], more: Sequence[str]
) -> Launch:
    path = home / "broker.xml"
    write(path, Template(config).safe_substitute(ports, data=escape(str(home / "data"))))
    user, password = next(iter(users.items()), ("", None))
    tls_url = address("stomp+ssl", ports["tls"], user, password) if "tls" in ports else None
    url = address("stomp", ports["stomp"], user, password)
    return Launch([*launcher, f"file:{quote(str(path))}", *more], _java.READY, url, ports, tls_url)


@dataclass(frozen=True)
class Classic:
    version: str
    spring: str
    scheduler: bool = True

    def fetch(self) -> str:
        parts = ["broker", "stomp", "kahadb-store", "spring"]
        if self.version.startswith("5."):
            parts.append("jaas")  # for <authorizationPlugin>; 6.3.3 of it does not resolve
        artifacts = [
            *(f"org.apache.activemq:activemq-{part}:{self.version}" for part in parts),
            f"org.springframework:spring-context:{self.spring}",
            "com.thoughtworks.xstream:xstream:1.4.21",
            "org.codehaus.jettison:jettison:1.5.7",
            _LOGGER,
        ]
        return _java.jars(f"activemq-{self.version}", [_java.dependency(artifact) for artifact in artifacts])

    def configure(
        self,
        home: Path,
        *,
        xml: str = "",
        plugins: str = "",
        attributes: Mapping[str, str] | None = None,
        config: str | None = None,
        users: Mapping[str, str] | None = None,
        tls: bool = False,
        full_jit: bool = False,
    ) -> Launch:
        ports = free_ports("stomp", "jms", tls=tls)
        users = users or {}
        secure = ""
        if users:
            accounts = "".join(
                f'<authenticationUser username={quoteattr(user)} password={quoteattr(password)} groups="users"/>'
                for user, password in users.items()
            )
            plugins += f"<simpleAuthenticationPlugin><users>{accounts}</users></simpleAuthenticationPlugin>"
        if plugins:
            if "</plugins>" not in xml:
                xml += "<plugins></plugins>"
            xml = xml.replace("</plugins>", f"{plugins}</plugins>")
        if tls:
            made = certificate(home / "tls")
            store = f'keyStore="{made.keystore}" keyStorePassword="{made.password}" keyStoreType="PKCS12"'
            xml += f"<sslContext><sslContext {store}/></sslContext>"
            secure = f'<transportConnector name="tls" uri="stomp+ssl://{HOST}:${{tls}}?transport.tcpNoDelay=true"/>'
        stock = {"brokerName": "testbed", "useJmx": "false", "schedulerSupport": str(self.scheduler).lower()}
        written = " ".join(f"{key}={quoteattr(value)}" for key, value in {**stock, **(attributes or {})}.items())
        config = config or _CLASSIC.format(host=HOST, attributes=written, xml=xml, secure=secure)
        launcher = _java.launcher("LaunchClassic", self.fetch(), full_jit=full_jit, flags=_FLAGS)
        return _launch(launcher, home, config, ports, users, ())


@dataclass(frozen=True)
class Artemis:
    version: str

    def fetch(self) -> str:
        parts = ("server", "stomp-protocol", "jakarta-client")
        artifacts = [*(f"org.apache.artemis:artemis-{part}:{self.version}" for part in parts), _LOGGER]
        return _java.jars(f"artemis-{self.version}", [_java.dependency(artifact) for artifact in artifacts])

    def configure(
        self,
        home: Path,
        *,
        xml: str = "",
        address_settings: str = "",
        acceptor: str = "",
        config: str | None = None,
        users: Mapping[str, str] | None = None,
        tls: bool = False,
        full_jit: bool = False,
    ) -> Launch:
        ports = free_ports("stomp", "jms", tls=tls)
        users = users or {}
        secure = ""
        # The schema allows each section once, so the caller's replaces ours.
        if "<address-settings" not in xml:
            xml += f"<address-settings>{_ARTEMIS_DEFAULTS}{address_settings}</address-settings>"
        if "<addresses" not in xml:
            xml += _ARTEMIS_ADDRESSES
        if users and "<security-settings" not in xml:
            allowed = "".join(f'<permission type="{kind}" roles="users"/>' for kind in _ARTEMIS_PERMISSIONS)
            xml += f'<security-settings><security-setting match="#">{allowed}</security-setting></security-settings>'
        if tls:
            made = certificate(home / "tls")
            store = escape(f"sslEnabled=true;keyStorePath={made.keystore};keyStorePassword={made.password}")
            secure = f'<acceptor name="tls">tcp://{HOST}:${{tls}}?protocols=STOMP;{store}</acceptor>'
        config = config or _ARTEMIS.format(
            host=HOST,
            secured=str(bool(users)).lower(),
            acceptor=escape(acceptor and f";{acceptor}"),
            secure=secure,
            xml=xml,
        )
        # At "info" its audit log records every message.
        flags = [*_FLAGS, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        launcher = _java.launcher("LaunchArtemis", self.fetch(), full_jit=full_jit, flags=flags)
        return _launch(launcher, home, config, ports, users, [part for pair in users.items() for part in pair])


SERVERS = {
    "activemq": Classic("6.3.3", spring="7.0.9"),
    "activemq-stock": Classic("6.3.3", spring="7.0.9", scheduler=False),
    "artemis": Artemis("2.57.0"),
}
EXTRA_SERVERS = {"activemq-5": Classic("5.18.3", spring="5.3.39")}
CHAOS_SETTINGS = {"heartbeat": 4, "timeout": 8}
