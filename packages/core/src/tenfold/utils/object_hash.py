"""Hashes a Python object by its content: its data, its code, and the globals and closure variables of that code."""

import hashlib
import pickle
import secrets
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

# Attributes that Python generates, which hold line numbers, caches or addresses.
IGNORED_ATTRIBUTES = {"_abc_impl", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__classdictcell__"}
KEPT_DUNDER_DATA = {"__doc__"}


def hash_object(value: Any) -> tuple[str, set[CodeType]]:
    """Return a hash of `value`, and the code objects of the user's functions that it refers to.

    Code in installed libraries counts by its name. If `value` refers to something that cannot be pickled, such as a
    lock or a connection, the hash is random, so that no earlier result is mistaken for its own.
    """
    digest = hashlib.sha256()
    pickler = _ContentPickler(SimpleNamespace(write=digest.update))
    try:
        pickler.dump(value)
    except Exception:
        digest.update(secrets.token_bytes())
    return digest.hexdigest()[:16], pickler.code_objects


class _ContentPickler(pickle.Pickler):
    """Pickles the user's functions, classes and modules by value. Its output is only hashed, never loaded."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.code_objects: set[CodeType] = set()
        self._attribute_names: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):  # their order differs between processes
            return sorted(hash_object(element)[0] for element in value)
        if type(value) is str:  # the memo would make the output depend on which equal strings are one object
            return value
        return None

    def reducer_override(self, value: Any) -> Any:
        state = self._get_state(value)
        # The state is pickled after the object is memoized, so recursive references terminate.
        return NotImplemented if state is None else (dict, (), state)

    def _get_state(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, FunctionType):
            return self._get_function_state(value)
        if isinstance(value, ModuleType):
            is_library = _is_library_module(value.__name__)
            return [value.__name__, {} if is_library else _select_attributes(vars(value))]
        if isinstance(value, type) and not _is_library_module(value.__module__):
            return value.__qualname__, value.__bases__, _select_attributes(vars(value))
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return [value.func]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # such as functools.cache
            return type(value).__qualname__, value.__wrapped__
        return None

    def _get_function_state(self, function: FunctionType) -> Any:
        code = function.__code__
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if _is_library_module(function.__globals__.get("__name__")):  # a library's closure may hold the user's settings
            return function.__module__, function.__qualname__, closure
        self.code_objects.add(code)
        names = sorted(set(_iterate_names(code)))
        global_values = {name: function.__globals__[name] for name in names if name in function.__globals__}
        # A module that the function imports in its body is not among its globals.
        modules = [sys.modules[name] for name in names if name in sys.modules and not _is_library_module(name)]
        return code, function.__defaults__, function.__kwdefaults__, vars(function), closure, global_values, modules


def _select_attributes(attributes: Any) -> dict[str, Any]:
    """Keep a class's or a module's data and functions, without what Python generates."""

    def is_relevant(name: str, value: Any) -> bool:
        if name in IGNORED_ATTRIBUTES or type(value).__name__ == "member_descriptor":
            return False
        is_dunder = name.startswith("__")
        return not is_dunder or name in KEPT_DUNDER_DATA or (isinstance(value, FunctionType) and "annotate" not in name)

    return {name: value for name, value in attributes.items() if is_relevant(name, value)}


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _is_library_module(name: str | None) -> bool:
    """Return whether a module is built in, installed, or part of the core, whose source every fingerprint includes."""
    module = sys.modules.get(name or "")
    if name == "__main__" or module is None:
        return False
    attributes = vars(module)  # `getattr` would make a lazy module import its contents
    location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    return not location or location.startswith(_get_library_directories()) or str(name).partition(".")[0] == "tenfold"


@cache
def _get_library_directories() -> tuple[str, ...]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{Path(directory)}/" for directory in directories)
