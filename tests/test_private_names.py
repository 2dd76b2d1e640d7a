"""Only `torch_internals` may use a private name of torch's."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import sparsegate

SOURCE = Path(sparsegate.__file__).parent
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
OF_MODULES = {*dir(torch.nn.Module()), "_is_replica", "_reset_parameters", "_checkpoint_wrapped_module"}
OF_OBJECTS = {
    *OF_MODULES,
    *dir(torch.Tensor),
    *dir(DeviceMesh),
    *dir(torch.optim.Optimizer),
    *dir(torch.autograd.graph.Node),
}


def private_names(source):
    """Those reached from an import of torch, and the members of torch's classes, whatever object they are asked of."""
    nodes, found, imported = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                found.update(path)
                imported.add(alias.asname or alias.name.partition(".")[0])
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in imported or (owner != "self" and node.attr in OF_OBJECTS):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in OF_OBJECTS:
            found.add(node.value)
        elif isinstance(node, ast.ClassDef) and node.bases:  # it may be a module
            members = (each for each in ast.walk(node) if isinstance(each, ast.Attribute | ast.FunctionDef))
            found |= OF_MODULES & {each.attr if isinstance(each, ast.Attribute) else each.name for each in members}
    return set(filter(PRIVATE.fullmatch, found))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\ntorch._C.thing(torch.__version__)", {"_C"}),
        ("import torch.distributed as dist\ndist.distributed_c10d._new()", {"_new"}),
        ("from torch.utils._pytree import tree_leaves", {"_pytree"}),
        ("from torch.utils.flop_counter import _FlopCounterMode", {"_FlopCounterMode"}),
        ("weight._version, getattr(module, '_buffers'), routing._replace()", {"_version", "_buffers"}),
        ("class Layer(Module):\n  def _apply(self): self._modules, self._ours", {"_apply", "_modules"}),
    ],
)
def test_the_search_finds_each_form(source, expected):
    assert private_names(source) == expected


def test_no_other_module_uses_a_private_name_of_torch():
    found = {
        file.relative_to(SOURCE).as_posix(): private_names(file.read_text("utf-8")) for file in SOURCE.rglob("*.py")
    }
    assert found.pop("torch_internals.py")
    assert {file: names for file, names in found.items() if names} == {}
