"""Which part of the repository may depend on which, read from the source."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The parts of ssd_detector, lowest first. A part imports only from the rows before its own.
LAYERS = [
    {"errors"},
    {"atomic", "hardware"},
    {"model"},
    {"data"},
    {"metrics", "drawing"},
    {"analysis", "inference"},
    {"training"},
    {"tools"},
    {"cli", "__init__"},
    {"__main__"},
]
PROCESS_CHANGES = re.compile(
    r"gc\.(disable|enable|freeze|set_threshold)|os\.(environ\.(setdefault|update|pop|clear)|putenv|unsetenv|chdir|nice)"
    r"|signal\.signal|resource\.setrlimit|sys\.setrecursionlimit|torch\.set_(num_threads|default_\w+)|matplotlib\.use"
    r"|.*\.mallopt"
)


@cache
def modules(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


def names_used(tree):
    """Each dotted name that a module imports, or reaches through one that it imports, with its line."""
    aliases = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                aliases[alias.asname or root] = alias.name if alias.asname else root
                yield alias.name, node.lineno
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these tests"
            for alias in node.names:
                aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield f"{node.module}.{alias.name}", node.lineno
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            root, _, rest = text.partition(".")
            if root in aliases:
                yield f"{aliases[root]}.{rest}", node.lineno


def uses(folder, forbidden):
    """The places under ``folder`` where ``forbidden(path, the parts of a dotted name)`` holds."""
    return sorted(
        {
            f"{path}:{line}: {name}"
            for path, tree in modules(folder).items()
            for name, line in names_used(tree)
            if forbidden(path, name.split("."))
        }
    )


def expect_none(places):
    assert not places, "\n".join(places)


def process_changes(tree):
    yield from ((name, line) for name, line in names_used(tree) if PROCESS_CHANGES.fullmatch(name))
    for node in ast.walk(tree):
        assigned = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if (assigned and ast.unparse(node.value).endswith("environ")) or getattr(node, "attr", "") == "mallopt":
            yield ast.unparse(node), node.lineno


def test_the_detectors_parts_import_only_lower_ones():
    level = {part: index for index, parts in enumerate(LAYERS) for part in parts}
    assert {Path(path.parts[2]).stem for path in modules("python/ssd_detector")} == set(level)

    def upwards(path, name):
        own, other = Path(path.parts[2]).stem, [*name, "__init__"][1]
        return name[0] == "ssd_detector" and other != own and level.get(other, level["__init__"]) >= level[own]

    expect_none(uses("python/ssd_detector", upwards))


def test_the_detector_uses_only_the_public_names_of_ssd_ext():
    import ssd_ext

    public = {*ssd_ext.__all__, "reference"}

    def private(path, name):
        return name[0] == "_ssd_ext" or (name[0] == "ssd_ext" and len(name) > 1 and name[1] not in public)

    expect_none(uses("python/ssd_detector", private))


@pytest.mark.parametrize("folder", ["ssd_ext", "python/ssd_detector"])
def test_no_private_name_of_torch_is_used(folder):
    def private(path, name):
        return name[0] == "torch" and any(re.match("_[^_]", part) for part in name)

    expect_none(uses(folder, private))


@pytest.mark.parametrize(
    ("folder", "others"),
    [
        ("ssd_ext", {"ssd_detector", "benchmarks", "tests"}),
        ("python/ssd_detector", {"benchmarks", "tests"}),
        ("benchmarks", {"tests"}),
    ],
)
def test_the_packages_depend_on_each_other_one_way(folder, others):
    expect_none(uses(folder, lambda path, name: name[0] in others))


def test_only_the_command_line_changes_the_process():
    library = modules("ssd_ext") | modules("python/ssd_detector")
    changes = [
        f"{path}:{line}: {name}"
        for path, tree in library.items()
        if "cli" not in path.parts and path.name != "__main__.py"
        for name, line in process_changes(tree)
    ]
    expect_none(changes)


def test_names_are_seen_through_aliases():
    tree = ast.parse("import torch as t, os\nfrom gc import disable\nt._C.f()\nos.environ['A'] = os.environ['B']")
    assert ("torch._C.f", 3) in names_used(tree)
    assert list(process_changes(tree)) == [("gc.disable", 2), ("os.environ['A']", 4)]
