"""Tells whether the code now at some names in torchvision is code that torchroi was tested against.

A *path* names a function as its caller finds it: "ops.poolers:LevelMapper.__call__" is a module of
torchvision and then the attributes to follow. A *fingerprint* is a hash of the functions now at
some paths. It changes with a user's patch, and with a torchvision whose code is different.
"""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any


def look_up(path: str) -> Any:
    """Returns what is at ``path`` now, or None."""
    module, attributes = path.split(":")
    value = sys.modules.get(f"torchvision.{module}")
    for name in attributes.split("."):
        value = getattr(value, name, None)
    return value


def fingerprint(paths: Iterable[str]) -> str | None:
    """Returns None if a path holds something that is not a function of torchvision's."""
    digest = hashlib.sha256()
    for path in paths:
        function = _torchvision_function(look_up(path))
        if function is None:
            return None
        defaults = function.__defaults__, function.__kwdefaults__
        digest.update(f"{_source_hash(function.__code__)}{defaults}".encode())
    return digest.hexdigest()[:16]


def is_patched(path: str) -> bool:
    """Whether something has been assigned over the function that torchvision has at ``path``."""
    value = look_up(path)
    function = _torchvision_function(value)
    if function is None:
        return value is not None
    return not path.endswith(function.__name__)


def _torchvision_function(value: object) -> FunctionType | None:
    # Goes by the globals, because functools.wraps copies the names of a function onto its patch.
    if not isinstance(value, FunctionType):
        return None
    home = value.__globals__.get("__name__", "")
    if home.startswith("torch.jit."):
        return _torchvision_function(getattr(value, "__wrapped__", None))
    return value if home.partition(".")[0] == "torchvision" else None


@functools.cache
def _source_hash(code: CodeType) -> str:
    """Ignores the docstring, comments and layout."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return "unreadable"
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition) is not None:
        del definition.body[0]
    return hashlib.sha256(repr(_as_lists(definition)).encode()).hexdigest()


def _as_lists(node: object) -> object:
    """A syntax tree in a form that all Pythons share, as bytecode, dump and unparse are not."""
    if isinstance(node, list):
        return [_as_lists(child) for child in node]
    if not isinstance(node, ast.AST):
        return node
    # Newer Pythons add fields, which are empty here.
    fields = [field for field in ast.iter_fields(node) if field[1] not in (None, [])]
    return [type(node).__name__, *([name, _as_lists(value)] for name, value in fields)]
