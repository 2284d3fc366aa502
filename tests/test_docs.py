"""What the docs claim, and the examples in them."""

import re

import pytest
import torch
from fly_torch._frontend.translate.expr import RULES
from support.kernels import run_python
from support.paths import ROOT
from support.targets import check, random_bits

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OP_ROWS = re.findall(
    r"^\| ([\w ]+) \| (`.*?) \|.*\| `(.*)` \|$", (ROOT / "docs/ops.md").read_text(), re.MULTILINE
)
# Their examples spend long on imports, and other tests make the same calls.
SLOW = ("diffusers.md", "finetuning.md")
EXAMPLES = [
    pytest.param(
        code, id=f"{page.name}-{position}", marks=pytest.mark.long if page.name in SLOW else ()
    )
    for page in PAGES
    for position, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


def test_the_table_lists_exactly_the_supported_ops():
    listed = [name for _, names, _ in OP_ROWS for name in re.findall(r"`(.*?)`", names)]
    # These are never a kernel by themselves, and later sections describe them.
    assert sorted([*listed, "_attend", "_narrow_product", "topk.default"]) == sorted(RULES)


@pytest.mark.parametrize("example", [pytest.param(row[2], id=row[0]) for row in OP_ROWS])
def test_an_ops_example_is_one_kernel(example):
    check(eval(f"lambda a, b: {example}", {"torch": torch}), random_bits(6, 8), random_bits(6, 8))


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_checks_its_result(code, tmp_path):
    assert "assert" in code
    (tmp_path / "example.py").write_text(code)
    run_python(f"import runpy; runpy.run_path('{tmp_path}/example.py', run_name='__main__')")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\(([^)#]+)", prose):
        assert (page.parent / target).exists(), target
