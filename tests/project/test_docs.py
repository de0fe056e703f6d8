"""The docs' code samples run, and their links lead somewhere.

The `python` blocks of a page share one namespace. A block opened with `python cuda` needs a GPU. All run
inside a one-rank process group, for the samples that pass `group=`.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
PAGES = {str(p.relative_to(ROOT)): p for p in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
SAMPLE = re.compile(r"^```python( cuda)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if SAMPLE.search(path.read_text())])
def test_samples_run(page, device, one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = PAGES[page].read_text(), {"__name__": "sample"}
    if "import transformers" in text:
        pytest.importorskip("transformers")
    for sample in SAMPLE.finditer(text):
        if device == "cuda" or not sample[1]:
            lines_above = "\n" * text.count("\n", 0, sample.start(2))
            exec(compile(lines_above + sample[2], PAGES[page], "exec"), namespace)


@pytest.mark.slow
def test_the_api_page_is_current():
    page = runpy.run_path(ROOT / "scripts" / "update_api.py")["page"]()
    assert PAGES["docs/api.md"].read_text() == page, "run scripts/update_api.py"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
