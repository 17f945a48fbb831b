"""Lazy imports of pandas and Matplotlib, which come with the optional extra 'plots'."""

import importlib
from typing import Any


def load_extra(module: str) -> Any:
    """Import pandas or a module of Matplotlib, and name the extra to install if the import fails."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"studies and plots need {module.partition('.')[0]}, which cannot be imported ({error}): "
            "install tcsolve's extra 'plots'"
        ) from error
