"""Write docs/api.md from the docstrings, or with --check say whether it is up to date."""

import inspect
import re
import sys
import textwrap
from functools import reduce
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

import tcsolve

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
OPENING = """# API

What this page lists is the public interface. Every other module is private.
`make api` writes the page from the docstrings."""
SECTIONS = {
    "Solving": "solve solve_with_report lstsq lstsq_with_report",
    "Matrices that are formulas": "from_function",
    "Reusing factors": "factorize load Solver lu_factor lu_solve cho_factor cho_solve",
    "Reports": "Report Attempt Status",
    "Errors and warnings": "SingularMatrixError NotPositiveDefiniteError ConvergenceError "
    "DeviceUnavailableError ScalingWarning",
    "Distributed matrices": "mpi",
    "Studies": "study gallery plots",
}
LISTS = "Parameters", "Attributes", "Returns", "Raises", "Warns"
WIDTH = 110


def prose(lines):
    """The docstrings differ from Markdown only in their double backquotes."""
    return "\n".join(lines).strip().replace("``", "`")


def items(entries, indent=""):
    for name, kind, description in entries:
        if name.startswith("**") and re.match(r"\w+ : ", "".join(description[:1])):  # a list of keywords
            yield f"{indent}- `{name}`"
            yield from items(
                NumpyDocString("\n".join(["Parameters", "-" * 10, *description]))["Parameters"], "  "
            )
        else:
            label = f"`{name}`, *{kind}*" if name and kind else f"`{name or kind}`"
            text = textwrap.indent(prose(description), "  ").lstrip()
            yield textwrap.indent(f"- {label}: {text}".removesuffix(": "), indent)


def signature(name, function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    call = name + str(found.replace(parameters=bare, return_annotation=found.empty))
    call = re.sub(r"<class '(\w+)'>", r"\1", call)
    return f"```text\n{textwrap.fill(call, WIDTH, subsequent_indent=' ' * 4)}\n```"


def described(value):
    parts = NumpyDocString(inspect.getdoc(value))
    yield prose([*parts["Summary"], "", *parts["Extended Summary"]])
    for title in LISTS:
        if parts[title]:
            yield f"**{title}**"
            yield "\n".join(items(parts[title]))
    yield prose(parts["Notes"])
    if parts["Examples"]:
        yield "```pycon\n{}\n```".format("\n".join(parts["Examples"]))


def members(name, kind):
    public = {key: value for key, value in vars(kind).items() if key[0] != "_" or key == "__matmul__"}
    facts = [(key, "", [value.__doc__]) for key, value in public.items() if isinstance(value, property)]
    if issubclass(kind, str):
        facts += [(status.name, f'"{status}"', [status.advice]) for status in kind]
    if facts:
        yield "**Members**"
        yield "\n".join(items(facts))
    for key, value in public.items():
        if inspect.isfunction(value):
            yield f"#### `{name}.{key}`"
            yield signature(key, value)
            yield from described(value)


def entry(name):
    value = reduce(getattr, name.split("."), tcsolve)
    yield f"### `tcsolve.{name}`"
    if inspect.isfunction(value):
        yield signature(value.__name__, value)
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"A subclass of `{value.__base__.__name__}`."
    yield from described(value)
    if inspect.isclass(value):
        yield from members(value.__name__, value)
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from entry(f"{name}.{member}")


def page():
    blocks = [OPENING]
    for title, names in SECTIONS.items():
        blocks += [f"## {title}", *(block for name in names.split() for block in entry(name))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md differs from the docstrings; run make api")
