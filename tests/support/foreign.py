"""Writes other tools' dumps from the formats' descriptions, with none of the product's code."""

import numpy as np

# AscendCL's numbers.
CODES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7,
    "uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "complex64": 16,
    "complex128": 17, "bfloat16": 27, "float8_e5m2": 35, "float8_e4m3fn": 36, "float8_e8m0fnu": 37,
}  # fmt: skip
FORMATS = {
    "NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "FRACTAL_NZ": 29, "NDC1HWC0": 32,
}  # fmt: skip
CSV_HEAD = (
    "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,"
    "Max,Min,Mean,Norm,Tensor Path\n"
)
GE_CODES = {"float32": 1, "float16": 2, "int8": 3}


def binfile(array, format="ND", *, data=True, **attributes):
    array = np.asarray(array)
    size = array.nbytes if data else 0
    lines = [
        "$Version=1.0",
        f"$Object.Count={int(data)}",
        f"$Object.Length={size}",
        f"format={FORMATS[format]}",
        f"dtype={CODES[array.dtype.name]}",
        f"dims={','.join(map(str, array.shape))}",
        *(f"{key}={value}" for key, value in attributes.items()),
        *[f"$Object.data=0,{size}"] * data,
        "$End=1\n",
    ]
    return "\n".join(lines).encode() + array.tobytes()[:size]


def reference(array, name):
    return binfile(array, data=False).replace(b"$End", f"data={name}\n$End".encode())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else binfile(content))
    return path


def tree(root, operators, process="0_1", step=0):
    """`operators` maps each folder to its inputs and outputs, as arrays or as files' bytes."""
    folder = root / "atb_dump_data/data" / process / str(step)
    for name, (inputs, outputs) in operators.items():
        for stem, tensors in ("before/intensor", inputs), ("after/outtensor", outputs):
            for index, tensor in enumerate(tensors):
                write(folder / name / f"{stem}{index}.bin", tensor)
    return folder


def add_index(step):
    """A `statistic.csv` that lists the step's files, with no figures."""
    dtypes, formats = ({str(code): name for name, code in x.items()} for x in (CODES, FORMATS))
    lines = [CSV_HEAD.strip()]
    for path in sorted(step.rglob("*.bin")):
        header = path.read_bytes().partition(b"$End")[0].decode()
        facts = dict(line.split("=") for line in header.splitlines())
        ids, names = zip(*(x.split("_", 1) for x in path.relative_to(step).parts[:-2]), strict=True)
        side, index = path.stem.split("tensor")
        place = ["0_1", step.name, "/".join(names), names[-1], "_".join(ids), f"{side}put", index]
        kind = [dtypes[facts["dtype"]], formats[facts["format"]], facts["dims"].replace(",", "x")]
        lines.append(",".join([*place, *kind, *["N/A"] * 4, str(path)]))
    (step / "statistic.csv").write_text("\n".join(lines) + "\n")


def chain(x, functions):
    """The operators of `tree` for named functions, each of which reads the one before."""
    operators = {}
    for index, (name, function) in enumerate(functions):
        operators[f"{index}_{name}"] = [x], [x := function(x)]
    return operators


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def ge_file(name, time, inputs, outputs):
    """Each tensor is an array, or a tuple of the stored array, its format and logical shape."""
    header, payload = _field(1, b"2.0") + _field(2, time) + _field(6, name.encode()), b""
    for number, size_field, tensors in (4, 5, inputs), (3, 6, outputs):
        for tensor in tensors:
            array, format, logical = tensor if isinstance(tensor, tuple) else (tensor, "ND", None)
            message = _field(1, GE_CODES[array.dtype.name]) + _field(2, FORMATS[format])
            message += _field(size_field, array.nbytes)
            for field, dims in (3, array.shape), (size_field + 1, logical):
                message += _field(field, _field(1, b"".join(map(_varint, dims)))) if dims else b""
            header, payload = header + _field(number, message), payload + array.tobytes()
    return len(header).to_bytes(8, "little") + header + payload
