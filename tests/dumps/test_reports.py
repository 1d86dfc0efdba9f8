"""The JSON, the CSV file and the page, which a real browser opens."""

import csv
import json
import os
import shutil

import ascend_runner as ar
import numpy as np
import pytest
from atb_dumps import dumped
from foreign import chain, tree, write
from helpers import cli
from selenium import webdriver
from selenium.webdriver.common.by import By

X = np.linspace(0.5, 2, 24, dtype="float32").reshape(4, 6)
MARKUP = "<script>document.title=1<!--<img src=x onerror=alert(1)>"


def spoil_last_column(x):
    return x + (np.arange(6) == 5).astype("float32")


@pytest.fixture
def dumps(tmp_path):
    for root, function in ("a", np.copy), ("b", spoil_last_column):
        operators = chain(X, [("Exp", np.exp), (MARKUP, function), ("Neg", np.negative)])
        tree(tmp_path / root, {f"0_Layer/{name}": x for name, x in operators.items()})
    return tmp_path / "a", tmp_path / "b"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in "headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1280,900":
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
    return browser.execute_script(script, selector)


def test_json_is_strict(tmp_path):
    paths = write(tmp_path / "a.bin", X), write(tmp_path / "b.bin", X * np.float32("nan"))
    report = json.loads(cli("compare", *paths, "--json").stdout, parse_constant=pytest.fail)
    assert (report["status"], report["tensors"][0]["worst_target"]) == (1, "nan")


def test_names_stay_text_in_the_csv_file(tmp_path):
    names = ["=cmd()", "+1", "@x", '-a,"b"']
    for root in "ab":
        for name in names:
            write(tmp_path / root / f"{name}.bin", -X)
    assert (
        cli("compare", tmp_path / "a", tmp_path / "b", "--csv", tmp_path / "r.csv").returncode == 0
    )
    with (tmp_path / "r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["name"] for row in rows} == {f"'{name}.bin" for name in names}
    assert {float(row["max_absolute_error"]) for row in rows} == {0}


def test_a_report_that_cannot_be_written_fails(dumps, tmp_path):
    result = cli("compare", dumps[0], dumps[0], "--html", tmp_path / "missing/r.html")
    assert result.returncode == 2
    assert "cannot write" in result.stderr


def test_the_page(browser, dumps, tmp_path):
    assert cli("compare", *dumps, "--html", tmp_path / "r.html").returncode == 1
    browser.get((tmp_path / "r.html").as_uri())
    assert texts(browser, "h1") == [f"Cause: operator 0/0_Layer/1_{MARKUP}"]
    assert texts(browser, ".row .name") == ["0/0_Layer", "0_Exp", f"1_{MARKUP}", "2_Neg"]
    assert browser.title.endswith(str(dumps[0]))
    assert not browser.find_elements(By.TAG_NAME, "img")

    script = "return [...arguments[0].getContext('2d').getImageData(0, 0, 6, 4).data]"
    pixels = browser.execute_script(script, browser.find_element(By.CLASS_NAME, "heat"))
    red, _, blue, _ = np.reshape(pixels, (4, 6, 4)).transpose(2, 0, 1)
    np.testing.assert_equal(red > blue, np.broadcast_to(np.arange(6) == 5, (4, 6)))

    plot = browser.find_element(By.ID, "plot")
    webdriver.ActionChains(browser).move_to_element_with_offset(plot, 400, 0).click().perform()
    assert texts(browser, "#detail h2") == ["0/0_Layer/2_Neg"]
    browser.find_element(By.ID, "faults").click()
    assert "0_Exp" not in texts(browser, ".row .name")
    browser.find_element(By.CLASS_NAME, "toggle").click()
    assert texts(browser, ".row .name") == ["0/0_Layer"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_a_page_of_100_000_rows_draws_only_those_in_view(browser, tmp_path):
    head = "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,"
    for root, last in ("a", 1), ("b", 2):
        lines = [f"{head}Shape,Max,Min,Mean,Norm,Tensor Path"]
        for op in range(100_000):
            figures = ",".join([str(last if op == 99_999 else 1)] * 4)
            name, ids = "Model/Layer/Add", f"0_{op // 100}_{op % 100}"
            lines.append(f"0_1,0,{name},Add,{ids},output,0,float,nd,1,{figures},N/A")
        write(tmp_path / root / "0_1/0/statistic.csv", "\n".join(lines).encode())
    comparison = ar.compare(tmp_path / "a", tmp_path / "b")
    assert comparison.counts["match"] == 99_999
    comparison.write_html(tmp_path / "r.html")
    browser.get((tmp_path / "r.html").as_uri())
    assert texts(browser, "#detail h2") == ["0/0_Model/999_Layer/99_Add"]
    browser.find_element(By.ID, "filter").send_keys("/500_")
    assert texts(browser, ".row .name")[:3] == ["0/0_Model", "500_Layer", "0_Add"]
    assert len(texts(browser, ".row")) < 60


def test_the_page_of_a_replay(browser, tmp_path):
    operators = [("Elewise", {"elewiseType": 5}, [X], [y]) for y in (-X, spoil_last_column(-X))]
    _, culprit, _ = dumped(tmp_path / "d", *operators, (MARKUP, {}, [X], [X]))
    ar.replay(tmp_path / "d").write_html(tmp_path / "r.html")
    browser.get((tmp_path / "r.html").as_uri())
    assert texts(browser, "#headline") == [f"First wrong operator: {culprit}"]
    assert texts(browser, "#rows .verdict") == ["wrong", "ok", "wrong", "unchecked"]
    assert texts(browser, "#detail h2") == [culprit]
    assert "column 5" in texts(browser, "#detail section")[0]
    assert len(texts(browser, "canvas.heat")) == 1
    assert browser.get_log("browser") == []
