"""Our GE files, read by the protobuf package from the format's table of fields."""

import ascend_runner as ar
import ml_dtypes
import numpy as np
import pytest
from ascend_runner import ops
from custom_kernels import expected_rows, positives
from google.protobuf import descriptor_pb2, message_factory
from helpers import graph_of

FIELDS = {
    "Shape": "1 *uint64 dim",
    "Input": "1 int32 data_type, 2 int32 format, 3 Shape shape, 5 uint64 size, 6 Shape original",
    "Output": "1 int32 data_type, 2 int32 format, 3 Shape shape, 6 uint64 size, 7 Shape original",
    "Data": "1 string version, 2 uint64 time, 3 *Output output, 4 *Input input, 6 string op_name",
}
DTYPES = {1: "float32", 2: "float16", 7: "int32", 8: "int64", 11: "bool", 27: ml_dtypes.bfloat16}


@pytest.fixture(scope="module")
def read():
    file = descriptor_pb2.FileDescriptorProto(name="dump.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in FIELDS.items():
        message = file.message_type.add(name=name)
        for number, spelt, field_name in map(str.split, fields.split(",")):
            kind = spelt.lstrip("*")
            field = message.field.add(name=field_name, number=int(number))
            field.label = kinds.LABEL_OPTIONAL if kind == spelt else kinds.LABEL_REPEATED
            if kind in FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    data = message_factory.GetMessages([file])["Data"]

    def arrays_of(path):
        content = path.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        header, arrays = data.FromString(content[8:end]), []
        assert (header.version, header.time) == ("2.0", int(path.suffix[1:]))
        assert path.name.split(".")[1] == header.op_name
        for port in [*header.input, *header.output]:
            payload, end = content[end : end + port.size], end + port.size
            assert (port.format, port.original.dim) == (2, port.shape.dim)
            arrays.append(np.frombuffer(payload, DTYPES[port.data_type]).reshape(port.shape.dim))
        assert end == len(content)
        return arrays

    return arrays_of


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (700, 1000)])
def test_each_step_has_its_operators_files(tmp_path, read, device, rng, dtype, shape):
    x, y = rng.integers(-9, 9, (2, *shape)).astype(dtype)
    runner = ar.Runner(graph_of(lambda a, b: a + b, x, y), device)
    with ar.dump(tmp_path, format="ge", staging_bytes=1 << 20) as dump:
        runner(x0=x, x1=y), runner(x0=y, x1=y)
    assert (dump.runs, dump.tensors) == (2, 6)
    for step, first in enumerate([x, y]):
        (path,) = tmp_path.glob(f"20*/0/*/{step}/Add.*")
        for found, wanted in zip(read(path), [first, y, first + y], strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert ar.compare(tmp_path, tmp_path).status == 0


def test_shapes_that_come_from_data(tmp_path, read, device, library, rng):
    x, g = rng.integers(-9, 9, 500, "int32"), ar.Graph("../G")
    g.output("y", positives(library, bounded=False)(g.input("x", 500, "int32"))[0] * 2)
    with ar.dump(tmp_path / "d", format="ge"):
        ar.Runner(g, device)(x=x)
    (path,) = tmp_path.glob("d/*/0/*/0/Positives.*")
    np.testing.assert_equal(read(path)[:2], [x, expected_rows(x)])
    dump = ar.open_dump(tmp_path / "d")
    assert dump.problems == []
    np.testing.assert_equal(dump[-1].outputs[0].array, expected_rows(x) * 2)


@pytest.mark.parametrize(("ports", "wanted"), [("inputs", [3]), ("outputs", [-3])])
def test_selection_applies(tmp_path, read, device, ports, wanted):
    runner = ar.Runner(graph_of(lambda x: ops.relu(-x), np.float32(3)), device)
    with ar.dump(tmp_path, format="ge", names="Elewise", steps=1, ports=ports):
        runner(x0=1), runner(x0=3)
    (path,) = tmp_path.glob("*/0/*/*/*")
    assert (path.parent.name, read(path)) == ("1", wanted)
    with pytest.raises(ar.Error, match="no tensor"), ar.dump(tmp_path, format="ge", children=False):
        runner(x0=1)


def test_a_failed_operator_has_no_file_and_its_step_is_marked(tmp_path, device):
    x = np.ones(3, "float32")
    runner = ar.Runner(graph_of(lambda x, i: (-x)[i], x, np.array([0])), device)
    with ar.dump(tmp_path, format="ge"), pytest.raises(ar.Error, match="index 9"):
        runner(x0=x, x1=[9])
    dump = ar.open_dump(tmp_path)
    assert [op.type for op in dump] == ["Neg"]
    assert "a run failed" in dump.problems[0]


def test_an_inserted_operator_shifts_no_pair(tmp_path):
    x = np.float32([1, 2, 3])
    for name, function in ("a", lambda x: (x + 2) * 3 - 1), ("b", lambda x: (x * 1 + 2) * 3 - 1):
        with ar.dump(tmp_path / name, format="ge"):
            ar.Runner(graph_of(function, x), optimize=False)(x0=x)
    counts = ar.compare(tmp_path / "a", tmp_path / "b").counts
    assert counts == {"match": 9, "differs": 0, "unpaired": 3, "unchecked": 0}
