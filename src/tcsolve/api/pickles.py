"""The names under which pickles of format 1 look for classes and functions that have since moved."""

import sys
from types import ModuleType
from typing import Any

from tcsolve import api
from tcsolve.api import pairs, reuse, solving


class _Discarded:
    """Stands for a record that is made again when the matrix is factored."""

    def __new__(cls, *fields: Any) -> Any:
        return None


def register_earlier_names() -> None:
    records = ModuleType("tcsolve.driver.problem")
    vars(records).update(Problem=_Discarded, ScipyCall=_Discarded)
    moved = {"factored": pairs, "pairs": pairs, "reuse": reuse, "driver.problem": records}
    sys.modules.update({f"tcsolve.{name}": module for name, module in moved.items()})
    pairs.Factored.__module__ = pairs.FactoredBatch.__module__ = "tcsolve.factored"  # for new pickles too
    for name in ("solve", "solve_with_report", "lstsq", "lstsq_with_report"):
        setattr(api, name, getattr(solving, name))
