"""`redeliver doctor`."""

from __future__ import annotations

from typing import Annotated

import attrs
import typer

import redeliver
from redeliver._cli import _options as shared
from redeliver._cli._output import print_json, say, warn
from redeliver._cli._sources import AppOption, Scope
from redeliver._doctor.checks import Examination
from redeliver.adapter import Finding, hide_password

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


def doctor(
    broker: shared.BrokerOption = None,
    app: AppOption = None,
    policy: shared.PolicyOption = None,
    policy_name: shared.PolicyNameOption = None,
    subscription: shared.SubscriptionOption = None,
    option: shared.AdapterOptions = None,
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Goes before the scratch source's name: a namespace or a name prefix.")
    ] = "",
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for any one message.")] = "20s",
    as_json: shared.JsonOption = False,
) -> None:
    """Try a live broker's delays, dead letters and permissions.

    It connects, declares, and tries a delay, a retry, a dead letter, a redrive and a purge. It is a warning if workers
    would do the waiting. With --policy, the broker must be able to honour that. Then it compares the broker's settings
    with the checklist on its page: with --app for each of the app's sources, and it changes nothing there. The exit
    status is 1 if a check fails, and 0 after mere warnings.

    It uses the scratch source redeliver-doctor, whose empty destinations stay, so run one at a time. No message goes
    through your own sources, so a pass does not prove that their filters and bindings let a retry through. --prefix
    persistent://shop/prod/ tries a Pulsar namespace, /topic/VirtualTopic. a --subscription on ActiveMQ, and team. a
    permission pattern. With ActiveMQ's mode=broker, the broker's settings must cover the scratch source too, and the
    checks end after the delay.
    """
    url = shared.require_broker(broker)
    patience = shared.duration("--timeout", timeout)
    if not patience:
        raise redeliver.ConfigurationError("--timeout must be above 0, as in 20s")
    scope = Scope.read(url, app, subscription, policy, policy_name, option)
    examination = Examination(
        url=url,
        source=f"{prefix}redeliver-doctor",
        subscription=subscription,
        policy=scope.policy_for(None),
        options=scope.options,
        app=() if app is None else scope.of_app(),
        patience=patience.total_seconds(),
    )
    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            say(f"{finding.status:<8} {finding.check:<13} {finding.detail}", _STYLES[finding.status])
            if finding.cure:
                say(f"{'':<8} {'cure':<13} {finding.cure}")

    examination.run(report)
    failed = [finding for finding in findings if finding.status == "failed"]
    if as_json:
        print_json({"broker": hide_password(url), "ok": not failed, "checks": list(map(attrs.asdict, findings))})
    elif not failed:
        untried = "A filter, a binding or another consumer on your own sources can still lose or repeat a retry"
        cure = "pass --app to check their settings" if app is None else "see the checklist on the broker's page"
        warn(f"messages went only through {examination.source}. {untried}; {cure}", "note", "dim")
    if failed:
        raise redeliver.RedeliverError(f'the check "{failed[0].check}" failed: {failed[0].detail}')
