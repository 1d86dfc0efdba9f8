"""Pairing two dumps, and what is concluded from them."""

import json
import shutil

import ascend_runner as ar
import numpy as np
import pytest
from foreign import CSV_HEAD, binfile, chain, ge_file, reference, tree, write
from helpers import cli

X = np.linspace(0.5, 2, 24, dtype="float32").reshape(4, 6)
STEPS = [("Exp", np.exp), ("Sqrt", np.sqrt), ("Sqrt", np.sqrt), ("Tanh", np.tanh)]
WRONG = [*STEPS[:2], ("Sqrt", np.cbrt), STEPS[3]]


@pytest.fixture
def golden(tmp_path):
    return tree(tmp_path / "金 a", chain(X, STEPS))


@pytest.fixture
def target(tmp_path):
    return tree(tmp_path / "b", chain(X, STEPS), "5_77")


def others(comparison):
    return [(x.op, x.verdict) for x in comparison.tensors if x.verdict != "match"]


def test_any_level_of_one_tree_pairs_with_any_of_another(golden, target):
    for a in golden, *golden.parents[:4]:
        for b in target, *target.parents[:4]:
            comparison = ar.compare(a, b)
            assert (comparison.status, comparison.counts["match"]) == (0, 8)
    assert ar.compare(golden / "1_Sqrt", target / "1_Sqrt").counts["match"] == 2


def test_renamed_folders(golden, target, tmp_path):
    comparison = ar.compare(
        golden.rename(tmp_path / "good"), target.parent.rename(tmp_path / "new")
    )
    assert (comparison.status, comparison.counts["match"]) == (0, 8)


def test_the_first_divergence_is_in_order_of_execution(tmp_path):
    steps = [("Neg", np.negative)] * 12
    wrong = [*steps[:2], ("Neg", np.square), *steps[3:10], ("Neg", np.square), steps[11]]
    comparison = ar.compare(
        tree(tmp_path / "a", chain(X, steps)), tree(tmp_path / "b", chain(X, wrong))
    )
    assert (comparison.first_divergence, comparison.gradual) == ("0/2_Neg", False)


def test_differing_inputs_blame_no_operator(golden, tmp_path):
    target = tree(tmp_path / "b", chain(X + 1, STEPS))
    assert [(x.kind, x.op) for x in ar.compare(golden, target).causes] == [("input", "0/0_Exp")]
    comparison = ar.compare(golden, target, strict=True)
    assert (comparison.first_divergence, comparison.status) == (None, 1)
    assert "enters at 0/0_Exp" in comparison.summary()


def test_gradual_growth_is_called_that(tmp_path):
    drifts = [2e-5, 2e-5, 2e-5, 2e-5, 4e-5, 1e-2, 1e-5]
    exact = chain(X, [("Mul", np.copy)] * len(drifts))
    drifting = chain(X, [("Mul", lambda x, by=by: x * np.float32(1 + by)) for by in drifts])
    comparison = ar.compare(tree(tmp_path / "a", exact), tree(tmp_path / "b", drifting), True)
    assert (comparison.gradual, comparison.largest_growth) == (True, "0/5_Mul")
    assert "gradually" in comparison.summary()
    assert "grows most at 0/5_Mul" in comparison.summary()


def test_port_names_do_not_matter(golden, target):
    for path in list(target.rglob("*.bin")):
        path.rename(path.with_stem(f"{path.stem}_output"))
    assert ar.compare(golden, target).status == 0


@pytest.mark.parametrize("at", range(5))
def test_an_inserted_operator_shifts_nothing(golden, tmp_path, at):
    longer = tree(tmp_path / "b", chain(X, [*STEPS[:at], ("Cast", np.copy), *STEPS[at:]]))
    for sides in (golden, longer), (longer, golden):
        assert ar.compare(*sides).status == 0
        comparison = ar.compare(*sides, strict=True)
        assert others(comparison) == [(f"0/{at}_Cast", "unpaired")] * 2
        assert (comparison.status, comparison.counts["match"]) == (1, 8)


@pytest.mark.parametrize("at", range(1, 4))
def test_an_inserted_operator_of_its_neighbours_type(golden, tmp_path, at):
    longer = tree(tmp_path / "b", chain(X, [*STEPS[:at], ("Sqrt", np.copy), *STEPS[at:]]))
    assert others(ar.compare(golden, longer)) == [(f"0/{at}_Sqrt", "unpaired")] * 2


def test_steps_pair_by_number_and_devices_in_order(tmp_path):
    for root, processes in ("a", ["2_900", "10_100"]), ("b", ["0_7", "1_3"]):
        for rank, process in enumerate(processes):
            for step in [0, 2, 10] if root == "a" else [2, 10]:
                steps = WRONG if (root, rank, step) == ("b", 1, 10) else STEPS
                tree(tmp_path / root, chain(X / (1 + rank + step), steps), process, step)
    comparison = ar.compare(tmp_path / "a", tmp_path / "b")
    assert comparison.first_divergence == "1_3/10/2_Sqrt"
    assert comparison.counts == {"match": 29, "differs": 3, "unpaired": 16, "unchecked": 0}


def test_a_mapping_pairs_other_names(golden, target, tmp_path):
    (target / "0_Exp").rename(target / "0_指数")
    assert ar.compare(golden, target).counts["unpaired"] == 4
    assert cli("compare", golden, target, "--map", "Exp=指数").returncode == 0
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / "map.json").write_text('{\r\n"0_Exp": "0_指数"}', encoding)
        assert cli("compare", golden, target, "--map", tmp_path / "map.json").returncode == 0
    with pytest.raises(ar.Error, match="Epx"):
        ar.compare(golden, target, mapping={"Epx": "指数"})
    with pytest.raises(ar.Error, match="Nope"):
        ar.compare(golden, target, mapping={"Exp": "Nope"})


def test_the_folders_are_the_truth(golden, tmp_path):
    target = tree(tmp_path / "b", chain(X, WRONG))
    for folder in golden, target:
        row = "0_1,0,Exp,Exp,0,input,0,float,nd,4x6,2,0.5,1.25,6.5,/gone/0_Exp/before/intensor0.bin"
        (folder / "statistic.csv").write_text(f"{CSV_HEAD}{row}\n")
    comparison = ar.compare(golden, target)
    assert (comparison.first_divergence, len(comparison.tensors)) == ("0/2_Sqrt", 8)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_statistics_stand_in_for_data(tmp_path, start, newline):
    def statistics(name, x):
        figures = ",".join(f"{y:f}" for y in (x.max(), x.min(), x.mean(), np.linalg.norm(x)))
        text = f"{start}{CSV_HEAD}0_1,0,Exp,Exp,0,output,0,float,nd,4x6,{figures},N/A\n"
        write(tmp_path / name / "0_1/0/statistic.csv", text.replace("\n", newline).encode())
        return tmp_path / name

    full = tree(tmp_path / "full", {"0_Exp": ([], [X])})
    assert ar.compare(statistics("a", X), statistics("b", X)).status == 0
    assert ar.compare(full, tmp_path / "a").status == 0
    assert ar.compare(full, statistics("c", X * 1.01)).status == 1


def test_references_and_links_are_followed(tmp_path):
    def linked(name, y):
        operators = {"0_Layer/0_Exp": ([X], [y]), "0_Layer/1_Sqrt": ([], [X])}
        folder = tree(tmp_path / name, operators) / "0_Layer"
        write(folder / "1_Sqrt/before/intensor0.bin", reference(y, "0_0_outtensor0.bin"))
        (folder / "after").mkdir()
        (folder / "after/outtensor0.bin").symlink_to("../0_Exp/after/outtensor0.bin")
        return tmp_path / name

    comparison = ar.compare(linked("a", X), linked("b", X + 1))
    assert comparison.counts == {"match": 2, "differs": 3, "unpaired": 0, "unchecked": 0}


def test_files_without_data_are_unchecked(tmp_path):
    stubs = [binfile(X, data=False), reference(X, "0_outtensor1.bin")]
    full = tree(tmp_path / "a", {"0_Exp": ([X], [X, X])})
    comparison = ar.compare(full, tree(tmp_path / "b", {"0_Exp": ([X], stubs)}))
    assert (comparison.status, comparison.counts["unchecked"]) == (2, 2)
    assert "2 unchecked" in comparison.summary()
    empty = tree(tmp_path / "c", {"0_Exp": ([], stubs)})
    assert ar.compare(empty, empty).status == 2


DAMAGE = {
    "cut in its data": lambda data: data[:-1],
    "cut in its header": lambda data: data[:30],
    "empty": lambda data: b"",
    "too many elements": lambda data: data.replace(b"dims=4,6", b"dims=4,600000000000"),
    "a wrong dtype": lambda data: data.replace(b"dtype=0", b"dtype=x"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_the_rest_are_compared(golden, target, damage):
    path = target / "1_Sqrt/after/outtensor0.bin"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(ar.Error) as cause:
        ar.load(path)
    result = cli("compare", golden, target, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["tensor_counts"]["match"]) == (2, 7)
    assert report["problems"] == [str(cause.value)]
    assert str(path) in result.stderr
    write(target / "3_Tanh/after/outtensor0.bin", X)
    assert ar.compare(golden, target).status == 1


def test_nothing_to_compare_is_not_a_match(golden, tmp_path):
    (tmp_path / "empty").mkdir()
    for other in "empty", "missing":
        result = cli("compare", tmp_path / other, tmp_path / other)
        assert result.returncode == 2
        assert "Traceback" not in result.stderr
        assert cli("compare", golden, tmp_path / other).returncode != 0


def test_a_loop_of_links_ends(golden, target):
    (target / "1_Sqrt/0_Loop").symlink_to(target)
    assert ar.compare(golden, target).counts["match"] == 8


def test_ge_folders_pair_by_operator(tmp_path):
    def folder(name, steps, start):
        for time, (op, (inputs, outputs)) in enumerate(chain(X, steps).items(), start):
            path = tmp_path / name / f"2026{start}/0/net/1/0/{op[2:]}.n{op[0]}.{time}.5.{time}"
            write(path, ge_file(f"n{op[0]}", time, inputs, outputs))
        return path

    last = folder("a", STEPS, 98)
    folder("b", WRONG, 500)
    (last.parent / "mapping.csv").write_text(f"8712346,{last.name}\r\n")
    last.rename(last.with_name("8712346"))
    assert [op.type for op in ar.open_dump(tmp_path / "a")] == [name for name, _ in STEPS]
    comparison = ar.compare(tmp_path / "a", tmp_path / "b")
    assert "Sqrt.n2" in comparison.first_divergence
    assert comparison.counts == {"match": 5, "differs": 3, "unpaired": 0, "unchecked": 0}


def test_our_own_dumps_of_two_devices_match(tmp_path, device, rng):
    g = ar.Graph("Block")
    with g.scope("Mlp"):
        g.output("y", ar.ops.silu(g.input("x", (4, 6), "float32") @ g.constant("w", X.T)))
    for name, on in ("a", "cpu"), ("b", device):
        with ar.dump(tmp_path / name):
            ar.Runner(g, device=on, optimize=False)(x=X)
    comparison = ar.compare(tmp_path / "a", tmp_path / "b")
    assert (comparison.status, len(comparison.tensors)) == (
        0,
        len(list(tmp_path.glob("a/**/*.bin"))),
    )
    shutil.rmtree(next(tmp_path.glob("b/**/1_ActivationOperation")))
    assert ar.compare(tmp_path / "a", tmp_path / "b").counts["unpaired"] == 2


def test_no_tensor_is_passed_over_in_silence(golden, target, tmp_path):
    for side, x in ("g", X), ("t", X + 5):
        write(tmp_path / side / "in.bin", X)
        np.save(tmp_path / side / "out.npy", x)
        np.savez(tmp_path / f"{side}.npz", **{"._a": x, "kernel_tilingdata": x, "b/c": x})
        for name in "12345678", "Add.a.1.1.7 (1)":
            write(tmp_path / f"ge_{side}" / name, ge_file(name, 7, [], [x]))
    assert ar.compare(tmp_path / "g", tmp_path / "t").first_divergence == "out.npy"
    assert ar.compare(tmp_path / "g.npz", tmp_path / "t.npz").counts["differs"] == 3
    assert ar.compare(tmp_path / "ge_g", tmp_path / "ge_t").counts["differs"] == 2
    (target / "9_Gone").symlink_to("nowhere")
    (golden / "statistic.csv").write_text(CSV_HEAD.replace(",", "|"))
    comparison = ar.compare(golden, target)
    assert (comparison.status, len(comparison.problems)) == (2, 2)


def test_folders_pair_by_name_or_in_natural_order(tmp_path):
    for root, names in ("a", "xyz"), ("b", "yz"):
        for name in names:
            write(tmp_path / root / name / "Add.a.1.1.7", ge_file("a", 7, [], [X + ord(name)]))
    counts = ar.compare(tmp_path / "a", tmp_path / "b").counts
    assert counts == {"match": 2, "differs": 0, "unpaired": 1, "unchecked": 0}
    for root, names in ("c", ["rank2", "rank10"]), ("d", ["2_5", "10_6"]):
        for rank, name in enumerate(names):
            tree(tmp_path / root, chain(X + rank, STEPS), name)
    assert ar.compare(tmp_path / "c", tmp_path / "d").status == 0


@pytest.mark.parametrize("line", ["123456789 Add.a.1.1.7", "1.23457E+08,Add.a.1.1.7"])
def test_a_mangled_list_of_long_names_is_named(tmp_path, line):
    write(tmp_path / "123456789", ge_file("a", 7, [], [X]))
    (tmp_path / "mapping.csv").write_text(line)
    assert "mapping.csv" in ar.open_dump(tmp_path).problems[0]
