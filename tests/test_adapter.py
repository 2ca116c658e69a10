"""`train/trl` is the only package that knows the insides of TRL, transformers, accelerate and PEFT."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest

import vouchrl

PACKAGE = Path(vouchrl.__file__).parent
ADAPTER = PACKAGE / "train/trl"
LIBRARIES = ("accelerate", "peft", "transformers", "trl")
PRIVATE = r"_[A-Za-z]\w*"
# The libraries happen to use these names too. They belong to Python, to torch's modules, to in-toto and to our worker.
OF_OTHERS = {
    "_asdict", "_exit", "_fields", "_getframe", "_replace", "_forward_hooks", "_forward_pre_hooks", "_type", "_grader",
}  # fmt: skip


@functools.cache
def private_names():
    """Every private name in the libraries' source, apart from that of single models."""
    folders = [Path(importlib.util.find_spec(library).origin).parent for library in LIBRARIES]
    files = [file for folder in folders for file in folder.rglob("*.py") if file.parent.parent.name != "models"]
    return {name for file in files for name in re.findall(rf"\b{PRIVATE}", file.read_text())} - OF_OTHERS


def named_in(source):
    """The libraries' private names that `source` uses. A class's own names count if it extends a library's class."""
    tree, names = ast.parse(source), set()
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    paths = {
        alias.asname or alias.name: f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
        for node in imports
        for alias in node.names
    }
    theirs = {name: path for name, path in paths.items() if path[0] in LIBRARIES}
    names.update(*theirs.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names.add(node.attr)
        elif isinstance(node, ast.Constant | ast.keyword):  # as in getattr(x, "_name") and patched(x, _name=1)
            names.add(node.arg if isinstance(node, ast.keyword) else node.value)
        elif isinstance(node, ast.ClassDef) and any(ast.unparse(b).partition(".")[0] in theirs for b in node.bases):
            bases = [functools.reduce(getattr, path[1:], __import__(path[0])) for path in base_paths(node, theirs)]
            names.update(set(re.findall(PRIVATE, ast.unparse(node))) & {name for base in bases for name in dir(base)})
    return names & private_names()


def base_paths(node, theirs):
    dotted = (ast.unparse(base).split(".") for base in node.bases)
    return [theirs[first] + rest for first, *rest in dotted if first in theirs]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("trainer._step += 1", {"_step"}),
        ("getattr(config, '_commit_hash')", {"_commit_hash"}),
        ("patched(trainer, _buffered_inputs=None)", {"_buffered_inputs"}),
        ("from trl.trainer.base_trainer import _BaseTrainer as Base", {"_BaseTrainer"}),
        ("import trl\nclass Mine(trl.GRPOTrainer):\n  def _generate(self): ...", {"_generate"}),
        ("class Mine:\n  def _generate(self): return self._step", set()),
    ],
)
def test_the_scan_sees_each_way_to_name_a_private_member(source, expected):
    assert named_in(source) == expected


def test_no_file_outside_the_adapter_names_a_private_member():
    files = [file for file in PACKAGE.rglob("*.py") if ADAPTER not in file.parents]
    assert len(files) > 100 and {str(file): names for file in files if (names := named_in(file.read_text()))} == {}


def test_there_is_one_subclass_of_a_trainer():
    classes = [
        (file.relative_to(PACKAGE).as_posix(), node.name)
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef) and any(ast.unparse(base).endswith("Trainer") for base in node.bases)
    ]
    assert classes == [("train/trl/trainer.py", "GRPOTrainer")]
