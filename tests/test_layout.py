"""Which part of the source may use which."""

import ast
import graphlib
import re

import pytest
from support.kernels import run_python
from support.paths import ROOT

PACKAGE = ROOT / "python/fly_torch"
# Each may import those before it. The modules beside them come first or last.
FOLDERS = [
    "_formats",
    "_frontend",
    "_ops",
    "_repack",
    "_nn",
    "_checkpoints",
    "_integrations",
    "_tools",
]
COMPILER = re.compile(
    r"functorch|sympy|torch\.fx\.experimental|torch\.utils\._sympy|torch\.(_C\.)?_(dynamo|inductor"
    r"|functorch|subclasses|guards|dispatch|decomp|export|higher_order_ops|prims|refs|logging)"
)


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def names_in(path):
    """All that a file imports, wherever it does, and the dotted names that it reads."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            # A module that is imported later, by name.
            texts = [each.value for each in node.args if isinstance(each, ast.Constant)]
            yield from (each for each in texts if each in MODULES)


def imports_of(module):
    for name in names_in(MODULES[module]):
        while name and name not in MODULES and name != "fly_torch._C":
            name = name.rpartition(".")[0]
        if name in MODULES and name != module:
            yield name


def folder_of(module):
    return [*module.split("."), "__init__"][1]


@pytest.mark.parametrize("depth", [2, 3, None], ids=["folders", "inner folders", "modules"])
def test_no_import_cycle(depth):
    def group(module):
        return ".".join(module.split(".")[:depth])

    order = graphlib.TopologicalSorter()
    for module in MODULES:
        order.add(group(module), *{group(each) for each in imports_of(module)} - {group(module)})
    assert len(list(order.static_order())) > len(FOLDERS)


def test_a_folder_imports_only_earlier_ones():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(FOLDERS)
    assert not [
        (module, other)
        for module in MODULES
        if folder_of(module) in FOLDERS
        for other in imports_of(module)
        if folder_of(other) in FOLDERS[FOLDERS.index(folder_of(module)) + 1 :]
    ]


def test_only_the_frontend_touches_torchs_private_compiler():
    uses = [(each, name) for each in MODULES for name in names_in(MODULES[each])]
    private = [(module, name) for module, name in uses if COMPILER.match(name)]
    assert private
    assert not [each for each in private if folder_of(each[0]) != "_frontend"]


def test_importing_the_package_loads_no_compiler():
    run_python("""
        import sys, fly_torch
        assert not {"torch._dynamo", "torch._inductor", "transformers"} & set(sys.modules)
        assert "fly_torch._integrations.vllm" not in sys.modules
    """)


def test_the_backend_includes_neither_torch_nor_python():
    sources = [each for each in (ROOT / "backend").rglob("*") if each.suffix in (".h", ".cpp")]
    foreign = re.compile(r'#\s*include\s*[<"](torch/|ATen/|c10/|pybind11/|Python\.h|.*csrc/)')
    assert sources
    assert not [each for each in sources if foreign.search(each.read_text())]


def test_no_test_file_imports_another():
    files = list((ROOT / "tests").rglob("*.py"))
    tests = [each.stem for each in files if each.stem.startswith("test_")]
    assert len(tests) == len(set(tests))
    assert not [
        (path, name) for path in files for name in names_in(path) if set(name.split(".")) & {*tests}
    ]


def test_the_tests_mirror_the_source():
    def folders(path):
        return {each.name.strip("_") for each in path.iterdir() if each.is_dir()} - {"pycache"}

    assert folders(ROOT / "tests/backend") <= folders(ROOT / "backend")
    assert folders(ROOT / "tests/python") - {"stored"} <= folders(PACKAGE)
