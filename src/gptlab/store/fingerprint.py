"""Hashes of the code that decides a run's result, gptlab's and the user's, and their comparison.

They hash the syntax tree, and are the same on every Python version. They exclude comments,
docstrings, formatting, and definitions in a user's file that the run does not reach.
"""

import ast
import copy
import functools
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gptlab.config.parsing import find_targets
from gptlab.errors import GptlabError
from gptlab.store.files import get_cache_directory, write_json
from gptlab.store.snapshot import MAX_INPUT_BYTES, Snapshot, find_snapshot_spec, to_snapshot_name

PACKAGE = Path(__file__).parent.parent
TRAINING_PACKAGES = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
TRAINING_PACKAGES -= {"analysis", "conf", "config", "reporting", "store", "sweeps", "tracking"}
EXCLUDED_PATHS = ("execution/launchers/", "execution/display.py")
VERSIONED = ("__main__", "gptlab", "lightning", "numpy", "torch")
"""Their versions are recorded instead, as is Python's."""
PURE_DECORATORS = re.compile(r"dataclass|functools\.|torch\.(no_grad|inference_mode|compile|jit\.)")

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def hash_code_files(config: Mapping[str, Any]) -> dict[str, str]:
    """Return hashes of gptlab's training code and of the custom code that `config` reaches."""
    return hash_package_code() | hash_custom_code(config)


@functools.cache
def hash_package_code() -> dict[str, str]:
    """Return a hash for each of gptlab's source files that can affect a result.

    Parsing them takes half a second, so the hashes are cached on disk under the files' bytes.
    """
    paths = [path for name in TRAINING_PACKAGES for path in (PACKAGE / name).rglob("*.py")]
    names = (p.relative_to(PACKAGE).as_posix() for p in sorted([*paths, PACKAGE / "seeds.py"]))
    sources = {n: (PACKAGE / n).read_bytes() for n in names if not n.startswith(EXCLUDED_PATHS)}
    key = _hash_texts(Path(__file__).read_bytes(), *sources, *sources.values())
    cache_path = get_cache_directory() / ".gptlab-code-hashes.json"
    with suppress(OSError, ValueError, KeyError):
        return json.loads(cache_path.read_bytes())[key]
    trees = {f"gptlab/{name}": _parse_source(source) for name, source in sources.items()}
    hashes = {name: _hash_texts(_unparse_statement(tree)) for name, tree in trees.items()}
    with suppress(GptlabError, OSError):  # a read-only cache
        write_json(cache_path, {key: hashes})
    return hashes


def hash_custom_code(config: Mapping[str, Any]) -> dict[str, str]:
    """Return a hash of each reached definition, as `file.py:Name`, and of the rest of its file."""
    return _hash_reached_code(*_find_reachable_code(config), _unparse_statement)


def capture_snapshot(
    config: Mapping[str, Any], code: Iterable[str], commit: str | None
) -> Snapshot:
    """Return the user's modules that `config` imports, and the small `file:` inputs in `code`."""
    modules = [module for module in _read_modules(config).values() if not module.is_library]
    files = {to_snapshot_name(module.path): module.content for module in modules}
    inputs = (Path(name.removeprefix("file:")) for name in code if name.startswith("file:"))
    for path in (path for path in inputs if path.is_file() or not path.exists()):  # not a pipe
        with suppress(OSError), path.open("rb") as file:
            if len(content := file.read(MAX_INPUT_BYTES + 1)) <= MAX_INPUT_BYTES:
                files.setdefault(to_snapshot_name(path), content)
    return Snapshot(files, commit)


def has_library_code(config: Mapping[str, Any]) -> bool:
    """Return whether the custom code of `config` imports an installed library not in VERSIONED."""
    return any(module.is_library for module in _read_modules(config).values())


def find_changed_code(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return the custom code, traces and external inputs that have two different hashes.

    A name on one side only belongs to another arm, or comes with an edit of the code that uses it.
    """
    names = (name for name in current if name in stored and not name.startswith("gptlab/"))
    return [name for name in names if stored[name] != current[name]]


def find_edited_code(stored: Mapping[str, str], config: Mapping[str, Any]) -> list[str]:
    """Return the custom code of `config` whose files no longer match the hashes in `stored`."""
    modules, reached = _find_reachable_code(config)
    format_1 = {n: _hash_texts(m.content.replace(b"\r\n", b"\n")) for n, m in modules.items()}
    format_2 = _hash_reached_code(modules, reached, ast.unparse)  # as 0.2.0 hashed on Python 3.11
    changed = find_changed_code(stored, hash_custom_code(config))
    return [name for name in changed if stored[name] not in (format_1.get(name), format_2[name])]


def _hash_reached_code(
    modules: "dict[str, _Module]", reached: set[str], unparse: Callable[[ast.AST], str]
) -> dict[str, str]:
    hashes = {
        name: _hash_texts(*map(unparse, module.statements)) for name, module in modules.items()
    }
    for name, module in modules.items():
        for defined in sorted(module.definitions.keys() & reached):
            hashes[f"{name}:{defined}"] = _hash_texts(*map(unparse, module.definitions[defined]))
    return hashes


def _unparse_statement(statement: ast.AST) -> str:
    """Return `ast.unparse(statement)`, with f-strings quoted alike on every Python version.

    Versions differ in whether the quotes inside an f-string's fields decide its outer quotes.
    Replacing them with control characters, which `ast.unparse` never emits, rules that out.
    The fields are rewritten in place.
    """
    for node in reversed(list(ast.walk(statement))):  # inner fields first
        if isinstance(node, ast.FormattedValue):
            field = ast.unparse(node)[1:-1].translate(str.maketrans("'\"", "\0\1"))
            node.value, node.conversion, node.format_spec = ast.Name(field), -1, None
    return ast.unparse(statement).translate(str.maketrans("\0\1", "'\""))


@dataclass
class _Module:
    path: Path
    content: bytes
    definitions: dict[str, list[ast.stmt]]
    """Classes, functions, constants and imports, which act only where their name is used."""
    statements: list[ast.stmt]
    """All other top-level statements."""

    @property
    def is_library(self) -> bool:
        return "site-packages" in self.path.parts

    @classmethod
    def from_source(cls, path: Path, content: bytes) -> "_Module":
        module = cls(path, content, {}, [])
        for statement in _parse_source(content).body:
            if isinstance(statement, Definition) and not _has_registering_decorator(statement):
                module.definitions.setdefault(statement.name, []).append(statement)
            elif constant := _get_constant_name(statement):
                module.definitions.setdefault(constant, []).append(statement)
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    single = copy.copy(statement)
                    single.names = [alias]
                    name = alias.asname or alias.name.partition(".")[0]
                    module.definitions.setdefault(name, []).append(single)
            elif not isinstance(statement, ast.If) or "__main__" not in ast.unparse(statement.test):
                module.statements.append(statement)
        return module


def _has_registering_decorator(definition: Definition) -> bool:
    """Return whether a decorator may add `definition` to a registry, so that it is used unnamed."""
    return not all(PURE_DECORATORS.match(ast.unparse(each)) for each in definition.decorator_list)


def _get_constant_name(statement: ast.stmt) -> str | None:
    """Return the name that `statement` assigns, if it has no side effect."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            if not any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(statement)):
                return name
    return None


def _read_modules(config: Mapping[str, Any]) -> dict[str, _Module]:
    """Return the modules that the targets of `config` import, but not what a library imports."""
    pending, modules = [target.rpartition(".")[0] for target in find_targets(config)], {}
    while pending:
        for name, path, content in _find_local_modules(pending.pop()):
            if name not in modules:
                modules[name] = module = _Module.from_source(path, content)
                pending += [] if module.is_library else _list_imports(content, name)
    return modules


def _find_reachable_code(config: Mapping[str, Any]) -> tuple[dict[str, _Module], set[str]]:
    """Return the files that the targets of `config` import, and the names that they reach."""
    modules = _read_modules(config)
    names = {"*", *(part for target in find_targets(config) for part in target.split("."))}
    names.update(name for module in modules.values() for name in _list_names(module.statements))
    reached: set[str] = set()
    while new := names - reached:
        reached |= new
        if new & {"getattr", "globals", "eval"}:  # these can reach anything
            names.update(name for module in modules.values() for name in module.definitions)
        for module in modules.values():
            for name in new & module.definitions.keys():
                names.update(_list_names(module.definitions[name]))
    return modules, reached


def _list_names(statements: list[ast.stmt]) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                yield name


def _find_local_modules(module: str) -> Iterator[tuple[str, Path, bytes]]:
    """Yield the files that importing `module` would run, without running them."""
    parts, directories = module.split("."), None
    if parts[0] in sys.stdlib_module_names or parts[0] in VERSIONED:
        return
    for depth, part in enumerate(parts, 1):
        served: Any = find_snapshot_spec(part, directories)
        spec = served or (
            PathFinder.find_spec(part, directories) if directories else find_spec(part)
        )
        if spec is None:
            return
        directories = list(spec.submodule_search_locations or ())
        if spec.origin and spec.origin.endswith(".py"):
            suffix = "/__init__.py" if directories else ".py"
            content = served.loader.content if served else Path(spec.origin).read_bytes()
            yield "/".join(parts[:depth]) + suffix, Path(spec.origin), content
        if not directories:
            return


def _list_imports(content: bytes, name: str) -> list[str]:
    modules = []
    for node in ast.walk(_parse_source(content)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = name.split("/")[: -node.level] if node.level else []
            modules += [".".join([*base, *filter(None, [node.module]), a.name]) for a in node.names]
    return modules


def _parse_source(content: bytes) -> ast.Module:
    """Return the syntax tree of `content`, without docstrings."""
    try:
        tree = ast.parse(content)
    except SyntaxError:
        return ast.Module([], [])  # the import reports it, with its line
    bodies: list[Any] = [tree]
    for node in bodies:
        docstrings = [s for s in node.body if type(s) is ast.Expr and type(s.value) is ast.Constant]
        node.body = [statement for statement in node.body if statement not in docstrings]
        bodies += [statement for statement in node.body if isinstance(statement, Definition)]
    return tree


def _hash_texts(*texts: str | bytes) -> str:
    content = b"\n".join(text.encode() if isinstance(text, str) else text for text in texts)
    return hashlib.sha256(content).hexdigest()[:16]
