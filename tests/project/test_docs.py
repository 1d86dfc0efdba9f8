import re
from pathlib import Path

import ascend_runner as ar
import pytest
from ascend_runner import ops
from ascend_runner.cli import commands

ROOT = Path(__file__).parents[2]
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


def test_every_name_and_command_is_in_the_reference():
    page = (ROOT / "docs/reference.md").read_text()
    assert {*ar.__all__, *commands.list_commands(None)} - set(re.findall(r"`(\w+)", page)) == {
        "__version__"
    }


def test_links_lead_somewhere():
    for page in PAGES:
        for name, heading in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / name).exists(), (page, name)
            title = heading and re.compile(f"^#+ {heading.replace('-', '.')}$", re.I | re.M)
            assert not title or title.search((page.parent / name).read_text()), (page, heading)
