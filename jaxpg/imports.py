"""Importing the user's code by name, and deferring or skipping slow imports of libraries."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

from jaxpg.errors import UserError, make_unknown_name_error, summarize_exception


@contextmanager
def search_working_directory(first: bool) -> Iterator[None]:
    """Adds the working directory to `sys.path` within the block, before all other entries if `first`, else after."""
    entry = os.getcwd()
    sys.path.insert(0 if first else len(sys.path), entry)
    try:
        yield
    finally:
        # An equal entry that was there before stays, as do the entries that imported code has added.
        if indices := [index for index, other in enumerate(sys.path) if other == entry]:
            del sys.path[indices[0 if first else -1]]


def import_reference(reference: str) -> Any:
    """Returns the object that "module:name" refers to, from the working directory or the installed packages.

    Raises:
        UserError: The module cannot be imported, or lacks the name.
    """
    module_name, _, name = reference.partition(":")
    module_name = module_name.removesuffix(".py")
    package_name = module_name.partition(".")[0]
    if package_name in sys.stdlib_module_names:
        raise UserError(f"{reference!r} names the standard library's module {module_name}. Rename your module.")
    try:
        with nullcontext() if package_name == __package__ else search_working_directory(first=True):
            module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(
            f"Could not import {module_name} from the working directory: {summarize_exception(error)}"
        ) from error
    if not hasattr(module, name):
        public_names = [attribute for attribute in vars(module) if not attribute.startswith("_")]
        raise make_unknown_name_error(f"name in {module_name}", name, public_names)
    return getattr(module, name)


@contextmanager
def defer_imports(*names: str) -> Iterator[None]:
    """Within the block, importing one of the modules `names` defers its execution until an attribute is accessed."""

    class LazyFinder:
        @staticmethod
        def find_spec(
            name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
        ) -> importlib.machinery.ModuleSpec | None:
            spec = importlib.machinery.PathFinder.find_spec(name, path) if name in names else None
            if spec and spec.loader:
                spec.loader = importlib.util.LazyLoader(spec.loader)
            return spec

    sys.meta_path.insert(0, LazyFinder)
    try:
        yield
    finally:
        sys.meta_path.remove(LazyFinder)


@cache
def import_without(name: str, *optional: str) -> ModuleType:
    """Returns a private copy of the module `name`, imported as if the modules `optional` were not installed.

    The copy is removed from `sys.modules`, so a later import of `name` is unaffected.
    """
    package = name.partition(".")[0]
    if package in sys.modules:
        return importlib.import_module(name)
    blocked_modules = [module for module in optional if module not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    finally:
        for module in [*blocked_modules, *(x for x in sys.modules if x.partition(".")[0] == package)]:
            del sys.modules[module]
