"""Gathers the commands, and turns every way of ending into one line and an exit status."""

from __future__ import annotations

import io
import itertools
import logging
import os
import sys
from typing import Annotated, Any

import typer
import typer.core

from redeliver._cli import console, demo, doctor, explain, export, run, send, status
from redeliver._cli._output import ClosedPipe, warn, write
from redeliver._cli.dlq import commands as dlq
from redeliver._letters.text import SafeFormatter, explain_error

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep the last --broker, and drop the others with no word."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        urls = {url for flag, url in itertools.pairwise(args) if flag == "--broker"}
        urls |= {word.removeprefix("--broker=") for word in args if word.startswith("--broker=")}
        if len(urls) > 1 and sum("--broker" in option.opts and not option.multiple for option in given) > 1:
            ctx.fail("--broker is given more than once, and only status and console take several; run it for each")
        return super().parse_args(ctx, args)


app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    demo.demo,
    run.run,
    status.status,
    console.console,
    send.send,
    explain.explain,
    export.export,
    doctor.doctor,
):
    app.command()(_command)
app.add_typer(dlq.app, name="dlq")
for _registered in (*app.registered_commands, *dlq.app.registered_commands):
    _registered.cls = export.Command if _registered.callback is export.export else _Command


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """One retry and dead-letter policy for every message broker."""
    if version:
        from importlib.metadata import version as installed

        write(f"redeliver {installed('redeliver-mq')}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        write(context.get_help() + "\n")


def execute() -> int:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _show_warnings()
    try:
        try:
            code = typer.main.get_command(app).main(prog_name="redeliver", standalone_mode=False)
        finally:
            write("", flush=True)
    except ClosedPipe:
        _discard_output()
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        return _report(error)
    return code if isinstance(code, int) else 0


def _report(error: Exception) -> int:
    # Typer's usage errors are Click's in some releases and its own in others, so they are told by their shape.
    if hasattr(error, "format_message"):
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "redeliver"
        warn(f"{' '.join(error.format_message().split(chr(10)))} (see {command} --help)", "error", "bold red")
        return _MISUSED
    if os.environ.get("REDELIVER_DEBUG"):
        logging.getLogger("redeliver").error("the command failed", exc_info=error)
    warn(explain_error(error), "error", "bold red")
    if isinstance(error, OSError):
        _discard_output()  # It may be the output that failed, on a full disk.
    return _FAILED


def _discard_output() -> None:
    """Keep the interpreter's last flush from failing aloud."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_warnings() -> None:
    """Print the adapters' warnings. What the core or a broker's client logs, the commands say in their own way."""
    debug = bool(os.environ.get("REDELIVER_DEBUG"))
    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter("%(name)s: %(message)s" if debug else "warning: %(message)s", tracebacks=debug))
    handler.addFilter(lambda record: debug or record.name != "redeliver")
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("redeliver").addHandler(handler)
    logging.getLogger("redeliver").setLevel(logging.DEBUG if debug else logging.WARNING)
