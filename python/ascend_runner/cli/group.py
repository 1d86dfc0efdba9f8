"""What all commands share: their group, and the exit statuses."""

import click

import ascend_runner as ar

FAULT_FOUND = 1
NOT_DONE = 2
INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ar.__version__, prog_name="ascend-runner")
def commands() -> None:
    """Run operator graphs for Huawei Ascend NPUs, and find the operator that went wrong."""
