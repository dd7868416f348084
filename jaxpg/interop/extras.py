"""Checking that the optional PyTorch and ONNX packages are installed."""

import importlib.util

from jaxpg.errors import UserError

_PACKAGES_BY_EXTRA = {"torch": ("torch",), "onnx": ("torch", "onnx", "onnxscript")}


def require_extra(extra: str, feature: str) -> None:
    """Raise a `UserError` that names `feature` unless the packages of `extra`, "torch" or "onnx", are installed."""
    if missing_packages := [name for name in _PACKAGES_BY_EXTRA[extra] if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"{feature} needs {' and '.join(missing_packages)}. Install the extra: pip install '.[{extra}]' in jaxpg's"
            " source directory."
        )
