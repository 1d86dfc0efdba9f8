"""The `ascend-runner` command. Results go to standard output, and messages to standard error."""

import sys

import click

import ascend_runner as ar

from ..reports.text import printable
from . import dumps, running
from .group import INTERRUPTED, NOT_DONE, commands

__all__ = ["dumps", "main", "running"]


def main() -> None:
    try:
        status = commands.main(prog_name="ascend-runner", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = NOT_DONE
    except click.Abort:
        status = INTERRUPTED
    except (ar.Error, OSError, UnicodeError, MemoryError) as error:
        for line in (str(error) or type(error).__name__, *getattr(error, "__notes__", ())):
            click.echo("error: " + "\n".join(map(printable, line.split("\n"))), err=True)
        status = NOT_DONE
    sys.exit(status)
