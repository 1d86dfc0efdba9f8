"""What all commands share: their group, and the exit statuses."""

import os
import sys
from typing import Any

import click

import ascend_runner as ar

FAULT_FOUND = 1
NOT_DONE = 2
INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # click would exit with 1, which here means that a fault was found.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return NOT_DONE


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ar.__version__, prog_name="ascend-runner")
def commands() -> None:
    """Run operator graphs for Huawei Ascend NPUs, and find the operator that went wrong."""
