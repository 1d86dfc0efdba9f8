"""The commands that look at dumps, compare them and replay them."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import ascend_runner as ar

from ..conversion import read_tensors
from ..reports import text
from .group import FAULT_FOUND, NOT_DONE, commands


@contextmanager
def _progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    def report(done: int, total: int) -> None:
        state = f"{min(done / total, 1):.0%}" if total else "reading headers"
        click.echo(f"\r{label}: {state}\x1b[K", err=True, nl=False)

    try:
        yield report if sys.stderr.isatty() else None
    finally:
        if sys.stderr.isatty():
            click.echo("\r\x1b[K", err=True, nl=False)


def _header(tensor: ar.StoredTensor) -> dict[str, Any]:
    names = ("dtype", "format", "shape", "logical_shape", "has_data")
    return {name: getattr(tensor, name) for name in names}


def _parse_shape(_: click.Context, __: click.Parameter, given: str | None) -> list[int] | None:
    if given is None:
        return None
    lengths = given.strip(" ()[]").lower().replace("x", " ").replace(",", " ").split()
    if not all(length.isdecimal() for length in lengths):
        raise click.BadParameter(f"given {given!r}, expected such as 20,35")
    return [int(length) for length in lengths]


_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_shape_option = click.option(
    "--shape", callback=_parse_shape, metavar="M,N", help="A blocked tensor's logical shape."
)
_tensor_option = click.option("--tensor", metavar="NAME", help="One of several, such as output.0.")


@commands.command()
@click.argument("path", metavar="DUMP", type=click.Path())
@click.option("--name", metavar="TEXT", help="Only paths that contain this. * is a wildcard.")
@click.option("--first-nan", is_flag=True, help="Only the first tensor with a NaN or an infinity.")
@click.option("--table", is_flag=True, help="A full path on each line, in place of the tree.")
@_json_option
def ls(path: str, name: str | None, first_nan: bool, table: bool, as_json: bool) -> int:
    """List the tensors of DUMP in order of execution, with their shapes and statistics."""
    dump = ar.open_dump(path)
    tensors = dump.tensors if name is None else dump.find(name)
    if not tensors:
        types = ", ".join(sorted({node.type for node in dump.nodes})[:30])
        raise ar.Error(f"no path in {path} contains {name!r}; it has {types}")
    with _progress("reading") as progress:
        listed = list(zip(tensors, dump.statistics(tensors, progress), strict=True))
    problems = list(dict.fromkeys([*dump.problems, *(x.error for _, x in listed if x.error)]))
    if first_nan:
        written = [row for row in listed if not row[0].name.startswith("before/outtensor")]
        if not any(x.nans is not None or x.norm is not None for _, x in written):
            problems.append("no tensor has data or statistics to look for NaN in")
        listed = [row for row in written if not row[1].is_finite][:1]
    if as_json:
        rows = [
            {"op": x.op, "name": x.name, **({} if x.error else _header(x.stored)), **vars(figures)}
            for x, figures in listed
        ]
        click.echo(
            json.dumps({"tensors": text.strict(rows), "problems": problems, "notes": dump.notes})
        )
    elif not listed:
        click.echo("No NaN or infinity was found.")
    else:
        click.echo("\n".join(text.table(listed) if table or first_nan else text.tree(dump, listed)))
    for kind, lines in ("note", dump.notes), ("error", problems):
        for line in lines:
            click.echo(f"{kind}: {text.printable(line)}", err=True)
    return FAULT_FOUND if first_nan and listed else NOT_DONE if problems else 0


def _values(tensor: ar.StoredTensor, shape: list[int] | None) -> Any:
    if not tensor.has_data:
        return None
    is_known = shape is not None or (tensor.logical_shape is not None and not tensor.is_opaque)
    return tensor.logical(shape) if is_known else tensor.array


@commands.command()
@click.argument("file", type=click.Path())
@_tensor_option
@_shape_option
@click.option("--all", "full", is_flag=True, help="Print every value.")
@_json_option
def show(file: str, tensor: str | None, shape: list[int] | None, full: bool, as_json: bool) -> None:
    """Print the header, statistics, values and histogram of each tensor in FILE."""
    described = []
    with tempfile.TemporaryDirectory() as folder:
        for name, found in read_tensors(file, tensor).items():
            if shape is not None and isinstance(found, ar.StoredTensor) and found.has_data:
                found = found.logical(shape)
            if not isinstance(found, ar.StoredTensor):
                ar.save(Path(folder, "array.bin"), found)
                found = ar.load(Path(folder, "array.bin"))
            values = _values(found, shape)
            if not as_json:
                click.echo("\n".join(text.described(name, found, values, full)))
                continue
            facts = {"name": name, **_header(found), "attributes": found.attributes}
            if values is not None:
                facts["values"] = values.ravel()[: None if full else 200].tolist()
                facts["histogram"] = [] if found.is_opaque else text.histogram(values)
            described.append(facts | vars(found.statistics))
    if as_json:
        click.echo(json.dumps({"tensors": text.strict(described)}))


@commands.command()
@click.argument("source", type=click.Path())
@click.argument("target", type=click.Path())
@_tensor_option
@_shape_option
@click.option("--format", metavar="NAME", help="Lay a .bin file out so, as in FRACTAL_NZ.")
@click.option("--stored", is_flag=True, help="Keep a blocked layout, or an unknown type's bytes.")
def convert(source: str, target: str, **options: Any) -> None:
    """Convert SOURCE to a .bin, .npy or .safetensors TARGET. SOURCE may be a GE file too."""
    names = ar.convert(source, target, **options)
    click.echo(text.printable(f"wrote {', '.join(names)} to {target}"), err=True)


def _report(
    result: ar.Comparison | ar.Replay, as_json: bool, csv: str | None, html: str | None
) -> int:
    if as_json:
        result.write_json(sys.stdout)
        sys.stdout.flush()
        for problem in result.problems:
            click.echo(f"error: {text.printable(problem)}", err=True)
    else:
        click.echo(result.summary())
    status = result.status
    for path, write in (csv, result.write_csv), (html, result.write_html):
        try:
            if path is not None:
                write(path)
        except ar.Error as error:
            click.echo(f"error: {error}", err=True)
            status = status or NOT_DONE
    return status


def _parse_mapping(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    mapping = {}
    for item in given:
        if "=" in item and not Path(item).is_file():
            golden, target = item.split("=", 1)
            mapping[golden.strip()] = target.strip()
            continue
        try:
            loaded = json.loads(Path(item).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise click.BadParameter(
                f"{item} is neither GOLDEN=TARGET nor a JSON file: {error}"
            ) from None
        if not isinstance(loaded, dict):
            raise click.BadParameter(f"{item} holds a {type(loaded).__name__}, expected an object")
        mapping |= loaded
    return mapping


@commands.command()
@click.argument("golden", type=click.Path())
@click.argument("target", type=click.Path())
@click.option(
    "--map",
    "mapping",
    multiple=True,
    callback=_parse_mapping,
    metavar="GOLDEN=TARGET",
    help="Pair two names or paths that differ. A JSON file of such pairs will do too.",
)
@click.option("--rtol", type=float, help="The relative tolerance of floats.  [default: by dtype]")
@click.option("--atol", type=float, help="The absolute one.  [default: rtol times the mean size]")
@click.option("--csv", type=click.Path(), metavar="FILE", help="Write a row for every tensor.")
@click.option("--html", type=click.Path(), metavar="FILE", help="Write a page to explore.")
@_json_option
def compare(
    golden: str, target: str, csv: str | None, html: str | None, as_json: bool, **options: Any
) -> int:
    """Pair and compare two dumps or files, and name the first operator that diverges.

    The status is 1 if anything differs or is unpaired; else 2 if something could not be read or
    nothing was compared; else 0.
    """
    with _progress("comparing") as progress:
        comparison = ar.compare(golden, target, progress=progress, **options)
    return _report(comparison, as_json, csv, html)


@commands.command()
@click.argument("path", metavar="DUMP", type=click.Path())
@click.option("--emit", type=click.Path(), metavar="DIR", help="Write a reproducer.")
@click.option("--op", metavar="PATH", help="The operator for --emit.  [default: the first wrong]")
@click.option("--csv", type=click.Path(), metavar="FILE", help="Write a row for every output.")
@click.option("--html", type=click.Path(), metavar="FILE", help="Write a page to explore.")
@_json_option
def replay(
    path: str, emit: str | None, op: str | None, csv: str | None, html: str | None, as_json: bool
) -> int:
    """Recompute each operator of DUMP from its own recorded inputs, and name those that are wrong.

    The status is 1 if one is wrong; else 2 if nothing could be checked or the dump is not whole;
    else 0.
    """
    if op is not None and emit is None:
        raise click.UsageError("--op needs --emit DIR")
    with _progress("replaying") as progress:
        result = ar.replay(path, progress=progress)
    status = _report(result, as_json, csv, html)
    if emit is not None and (op or result.first_wrong) is None:
        click.echo(
            "no reproducer was written, since no operator is wrong; --op names one", err=True
        )
    elif emit is not None:
        try:
            result.reproducer(op).save(emit)
            click.echo(text.printable(f"wrote {Path(emit, 'reproduce.py')}"), err=True)
        except ar.Error as error:
            click.echo(f"error: {text.printable(str(error))}", err=True)
            status = status or NOT_DONE
    return status
