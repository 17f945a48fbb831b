"""Tell from its Python stack which phase of a solve made a call."""

import re
from collections.abc import Iterable

from harness.launches import Call

PHASES = SCAN, PANEL, BLOCK_ROW, UPDATE, PREPARE, REFINE = (
    "scan", "panel", "block row", "update", "prepare", "refine",
)  # fmt: skip
# Patterns for a frame's "path:function". The first that any frame matches decides, so that the block rows
# and updates inside a panel belong to the panel.
_RULES = {
    REFINE: r"/refinement/|/steps\.py:(refine|verify)$",
    PANEL: r":\S*factor_(panel|top)$",
    BLOCK_ROW: r":\S*(finish_block_row|_RightLooking\.divide)$",
    UPDATE: r"/(blocked|windowed|right_looking)\.py:",
    PREPARE: r":\w*Factors\.",
    SCAN: r"/(scaling|survey)\.py:",
}


def is_within(call: Call, pattern: str) -> bool:
    frames = (f"{code.co_filename}:{code.co_qualname}" for code in call.stack)
    return any(re.search(pattern, frame) for frame in frames if "/tcsolve/" in frame)


def phases(calls: Iterable[Call]) -> dict[Call, str]:
    """A call that no rule claims stays in the phase of the one before."""
    found, phase, by_stack = {}, SCAN, {}
    for call in calls:
        key = tuple(map(id, call.stack))
        if key not in by_stack:
            by_stack[key] = next((name for name, rule in _RULES.items() if is_within(call, rule)), None)
        phase = found[call] = by_stack[key] or phase
    return found
