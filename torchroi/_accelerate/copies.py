"""Runs torchvision's own code with some of its globals exchanged.

torchvision's methods reach their ops through module globals, deep inside long bodies. Patching
those globals would change every model in the process, and rewriting the bodies would repeat them.
So a copy of the function gets a private copy of the globals, in which only the ops differ.
"""

from types import CodeType, FunctionType, ModuleType
from typing import Any

_latest_copies: dict[FunctionType, FunctionType] = {}


def with_globals(function: Any, **replacements: Any) -> FunctionType:
    """Returns a copy of ``function`` that sees ``replacements``, and other globals as they are now.

    The copy is the same object until one of them changes, so that compilers' caches stay valid.
    """
    namespace = function.__globals__ | replacements
    copy = _latest_copies.get(function)
    if copy is None or any(
        copy.__globals__.get(name) is not namespace.get(name)
        for name in names_read(function.__code__)
    ):
        copy = _latest_copies[function] = in_namespace(function, namespace)
    return copy


def in_namespace(function: Any, namespace: dict[str, Any]) -> FunctionType:
    """Returns a copy of ``function`` whose globals are a copy of ``namespace``."""
    # torch.compile caches by code object, and would look globals up in the module that is named.
    code = function.__code__.replace()
    namespace = {name: value for name, value in namespace.items() if name != "__name__"}
    copy = FunctionType(code, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__annotations__ = function.__annotations__
    copy.__module__ = __name__
    return copy


def names_read(code: CodeType) -> list[str]:
    """Every global that ``code`` reads, among the names of the attributes that it reads."""
    inner = (names_read(value) for value in code.co_consts if isinstance(value, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def box_ops_of(caller: ModuleType, **replacements: Any) -> ModuleType:
    """Returns a stand-in for ``caller.box_ops``, which reads any other name from it when asked."""
    stand_in = ModuleType("box_ops")
    vars(stand_in).update(replacements, __getattr__=lambda name: getattr(caller.box_ops, name))
    return stand_in
