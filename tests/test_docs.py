import re
from pathlib import Path

import pytest
from ascend_runner import ops

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
C_FILE = re.compile(r"^```c\n(// (\S+)\n.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in C_FILE.findall(page.read_text()):
        Path(name).write_text(source)
    exec(compile("\n".join(EXAMPLE.findall(page.read_text())), page.name, "exec"), {})


def test_every_operator_is_listed():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/graphs.md").read_text())
    assert set(ops.__all__) <= set(listed)
