"""The commands that run models."""

from __future__ import annotations

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import ascend_runner as ar

from .._dumps.output_files import check_apart
from .._dumps.tensor_files import check_output, located, read_inputs, write_outputs
from .._frontends.onnx import read_model
from .dump_options import dump_as_asked, dump_options
from .group import FAULT_FOUND, NOT_DONE, commands

_optimize_option = click.option(
    "--optimize/--no-optimize", default=True, help="Fold and fuse, or run the graph as written."
)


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
@_optimize_option
@click.option("--capture/--no-capture", default=True, help="Replay recorded launches on an NPU.")
@click.option(
    "--reuse-executors/--no-reuse-executors", default=True, help="Keep aclnn executors on an NPU."
)
@dump_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object at the end.")
def generate(
    model: str,
    prompt: str,
    max_new_tokens: int,
    dtype: str,
    device: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue a text greedily with a Llama-family MODEL: a Hugging Face name or a folder."""
    on_text = None if as_json else lambda text: click.echo(text, nl=False, color=True)
    with dump_as_asked(options) as dumped:
        result = ar.generate(
            model,
            prompt,
            max_new_tokens,
            dtype=dtype,
            device=device,
            on_text=on_text,
            **options,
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
            f"dumped {dumped.tensors} tensors of {dumped.runs} steps ({size}) into {dumped.path}",
            err=True,
        )


def _parse_dims(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    pairs = [item.rpartition("=")[::2] for item in given]
    if not all(name and length.strip().isdecimal() for name, length in pairs):
        raise click.BadParameter(f"given {', '.join(given)}, expected such as batch=4")
    return {name.strip(): int(length) for name, length in pairs}


_dim_option = click.option(
    "--dim", multiple=True, callback=_parse_dims, metavar="NAME=N", help="A dynamic length."
)


def _dim_names(graph: ar.Graph) -> list[str]:
    return list(
        {x: 0 for value in graph.inputs.values() for x in value.shape if isinstance(x, str)}
    )


def _check_dims(names: list[str], given: dict[str, int]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ar.Error(f"given the dimension {unknown[0]!r}, expected one of {names}")


@commands.command()
@click.argument("model", type=click.Path())
@click.argument("inputs", nargs=-1, metavar="[NAME=]FILE...")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Save the outputs."
)
@_dim_option
@click.option("--device", default="cpu", show_default=True)
@_optimize_option
@dump_options
@click.option("--profile", type=click.Path(), metavar="FILE", help="Write a trace for Perfetto.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def run(
    model: str,
    inputs: tuple[str, ...],
    output: Path | None,
    dim: dict[str, int],
    device: str,
    optimize: bool,
    profile: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run an ONNX MODEL on .npy, .npz, .safetensors or .bin files. -o writes any of those.

    A .npz or .safetensors file gives its arrays by name. Another file gives the input NAME, or the
    input that it is named after, or the model's only input. A .bin file with no header takes its
    dtype and shape from the model, and from --dim.
    """
    graph, data_files = read_model(model)
    _check_dims(_dim_names(graph), dim)
    files = [path for _, path in located(inputs, list(graph.inputs))]
    check_apart([output, profile], [model, *data_files, *files])
    if output is not None:
        check_output(output, graph._output_names)
    arrays, runner = (
        read_inputs(inputs, graph.inputs, dim),
        ar.Runner(graph, device, optimize=optimize),
    )
    with (
        dump_as_asked(options) as dumped,
        nullcontext() if profile is None else ar.profile(profile) as profiled,
    ):
        results = runner(arrays)
    if output is not None:
        write_outputs(output, results)
    if as_json:
        facts = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in results.items()}
        click.echo(json.dumps({"outputs": facts}))
    else:
        for name, array in results.items():
            click.echo(f"{name}: {array.dtype}{list(array.shape)}")
            if output is None:
                click.echo(array)
    if profiled:
        click.echo(profiled.table(), err=as_json)
    if dumped:
        click.echo(f"dumped {dumped.tensors} tensors into {dumped.path}", err=True)


def _lengths(names: list[str], given: dict[str, int]) -> dict[str, int]:
    _check_dims(names, given)
    for name in names:
        if name not in given:
            click.echo(f"planning for {name}=1; --dim sets it", err=True)
    return dict.fromkeys(names, 1) | given


@commands.command()
@click.argument("model")
@click.argument("inputs", nargs=-1, metavar="[NAME=]FILE...")
@_dim_option
@click.option("--device", default="cpu", show_default=True)
@_optimize_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(
    model: str,
    inputs: tuple[str, ...],
    dim: dict[str, int],
    device: str,
    optimize: bool,
    as_json: bool,
) -> None:
    """Show the tasks, memory and host synchronisations of MODEL, and run nothing.

    MODEL is an ONNX file, planned for --dim or for files as `run` takes them, or a decoder as
    `generate` takes it, planned for --dim tokens=N.
    """
    is_onnx = Path(model).is_file() or model.lower().endswith(".onnx")
    if inputs and not is_onnx:
        raise click.UsageError("input files go with an ONNX model")
    if not is_onnx:
        tokens = _lengths(["tokens"], dim)["tokens"]
        planned = ar.Decoder(model, device=device, optimize=optimize).plan(tokens)
    elif inputs:
        graph = ar.from_onnx(model)
        _check_dims(_dim_names(graph), dim)
        planned = ar.Runner(graph, device, optimize=optimize).setup(
            read_inputs(inputs, graph.inputs, dim)
        )
    else:
        graph = ar.from_onnx(model)
        declared: dict[str, Any] = {name: value.shape for name, value in graph.inputs.items()}
        lengths = _lengths(_dim_names(graph), dim)
        shapes = {name: [lengths.get(x, x) for x in shape] for name, shape in declared.items()}
        planned = ar.Runner(graph, device, optimize=optimize).setup(shapes)
    if not as_json:
        click.echo(planned.explain())
        return
    fields = "stream_sizes stream_offsets intermediate_size tiling_size workspace_size host_syncs"
    tasks = [{"path": x.path, "stream": x.stream, "info": x.info} for x in planned.tasks]
    click.echo(json.dumps({**{x: getattr(planned, x) for x in fields.split()}, "tasks": tasks}))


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
