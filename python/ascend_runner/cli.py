"""The `ascend-runner` command. Results go to standard output, and messages to standard error."""

import json
import os
import sys
from contextlib import nullcontext
from dataclasses import asdict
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


@commands.command()
@click.argument("model")
@click.option("--prompt", required=True, help="The text to continue. No chat template is applied.")
@click.option("--max-new-tokens", type=click.IntRange(min=0), default=32, show_default=True)
@click.option(
    "--dtype",
    type=click.Choice(ar.models.DTYPES, case_sensitive=False),
    default="float32",
    show_default=True,
)
@click.option("--device", default="cpu", show_default=True)
@click.option("--capture/--no-capture", default=True, help="Replay recorded launches on an NPU.")
@click.option(
    "--reuse-executors/--no-reuse-executors", default=True, help="Keep aclnn executors on an NPU."
)
@click.option("--dump", type=click.Path(), metavar="DIR", help="Dump every operator.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end.")
def generate(
    model: str,
    prompt: str,
    max_new_tokens: int,
    dtype: str,
    device: str,
    dump: str | None,
    as_json: bool,
    **runner_options: bool,
) -> None:
    """Continue a text greedily with a Llama-family MODEL: a Hugging Face name or a folder."""
    on_text = None if as_json else lambda text: click.echo(text, nl=False, color=True)
    with nullcontext() if dump is None else ar.dump(dump) as dumped:
        result = ar.generate(
            model,
            prompt,
            max_new_tokens,
            dtype=dtype,
            device=device,
            on_text=on_text,
            **runner_options,
        )
        if not as_json:
            click.echo()
    if as_json:
        fields = ("prompt_ids", "token_ids", "text", "stop_reason")
        click.echo(json.dumps({name: getattr(result, name) for name in fields}))
    click.echo(f"{len(result.token_ids)} tokens in {result.seconds:.2f} s on {device}", err=True)
    if dumped:
        size = f"{dumped.bytes / 1e6:.1f} MB"
        click.echo(
            f"dumped {dumped.tensors} tensors of {dumped.runs} steps ({size}) into {dump}", err=True
        )


@commands.command()
@click.option("--device", default="npu:0", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(device: str, as_json: bool) -> int:
    """Diagnose the CANN installation, and test each operator against the CPU device."""
    diagnosis = ar.doctor(device)
    click.echo(json.dumps(asdict(diagnosis)) if as_json else diagnosis.report())
    verdicts = {check.verdict for check in diagnosis.checks}
    if verdicts & {"differs", "failed"}:
        return FAULT_FOUND
    return NOT_DONE if diagnosis.problem or "refused" in verdicts else 0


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
            click.echo(f"error: {line}", err=True)
        status = NOT_DONE
    sys.exit(status)
