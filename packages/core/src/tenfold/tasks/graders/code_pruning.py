"""Remove the usage examples and test calls that surround the requested function in a reply."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
MAX_STATEMENTS = 2000
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0|\bfileinput\b")
RUNS_PROGRAM = re.compile(r"\b(?:print|_?exit|quit|main|testmod|show|argv|parse_args|sleep|timeit)\b")


def parse_program(source: str) -> ast.Module | None:
    """Return the syntax tree of `source`, or None if it is not Python. Nothing is executed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except PARSE_ERRORS:
        return None


@dataclass(eq=False)
class _Statement:
    node: ast.stmt
    source: str
    bound: set[str]  # the global names that it assigns, also from inside its functions
    used: set[str]  # the global names that it reads, also from inside its functions


def _walk_scopes(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _walk_scopes(child)


def _analyze_statement(node: ast.stmt) -> _Statement:
    source = ast.unparse(node)
    symbols = list(_walk_scopes(symtable.symtable(source, "<reply>", "exec")))
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return _Statement(node, source, bound, {symbol.get_name() for symbol in symbols if symbol.is_referenced()})


def _expand_names(names: set[str], statements: list[_Statement]) -> set[str]:
    """Add the globals that the functions and classes among `names` touch, directly or not."""
    definitions = [statement for statement in statements if isinstance(statement.node, DEFINITIONS)]
    while True:
        reached = [statement for statement in definitions if statement.node.name in names]  # type: ignore[attr-defined]
        expanded = names.union(*(statement.used | statement.bound for statement in reached))
        if expanded == names:
            return names
        names = expanded


def _find_unneeded_statements(statements: list[_Statement], targets: set[str]) -> list[_Statement]:
    """Return the statements that `targets` do not need. Those above the first target stay, unless they read input."""
    first = next((index for index, statement in enumerate(statements) if statement.bound & targets), len(statements))
    kept = [statement for statement in statements[:first] if not _is_reading_input(statement)] + statements[first:][:1]
    imports = [statement for statement in statements if isinstance(statement.node, ast.Import | ast.ImportFrom)]
    imported = {name for statement in imports for name in statement.bound}
    functions = {statement.node.name for statement in statements if isinstance(statement.node, DEFINITIONS)}
    needed = set(targets)

    def is_needed(statement: _Statement) -> bool:
        node, reached = statement.node, _expand_names(statement.used, statements)
        if isinstance(node, ast.ImportFrom) and statement.bound & targets:
            return False  # a usage example that imports the solution
        if isinstance(node, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
            return bool(statement.bound & needed) or statement.source.endswith("*")
        if isinstance(node, ast.Assert) or _is_reading_input(statement) or "__name__" in statement.used:
            return False
        if statement.bound & targets or _is_member_assignment(node, needed):
            return True
        if reached & targets:  # it calls the solution, which only the initialization of a global may need
            defined = set(vars(builtins)).union(*(other.bound for other in kept))
            return bool(statement.bound & needed - defined)
        is_configuration = (
            isinstance(node, ast.Expr)
            and statement.used & imported
            and statement.used <= imported | needed | set(vars(builtins))
        )
        touches_state = (reached - imported - functions - set(vars(builtins))) & needed
        return bool(
            statement.bound & needed
            or ((touches_state or is_configuration) and not RUNS_PROGRAM.search(statement.source))
        )

    while True:
        executed = [statement for statement in kept if not isinstance(statement.node, DEFINITIONS)]
        needed = _expand_names(needed.union(*(statement.used for statement in executed)), statements)
        added = [statement for statement in statements[first:] if statement not in kept and is_needed(statement)]
        if not added:
            return [statement for statement in statements if statement not in kept]
        kept += added


def _is_reading_input(statement: _Statement) -> bool:
    calls = [node for node in ast.walk(statement.node) if isinstance(node, ast.Call)]
    return not isinstance(statement.node, DEFINITIONS) and any(
        READS_INPUT.search(ast.unparse(call.func)) for call in calls
    )


def _is_member_assignment(node: ast.stmt, names: set[str]) -> bool:
    targets = node.targets if isinstance(node, ast.Assign) else []
    return any(
        re.split(r"[.\[]", ast.unparse(target))[0] in names and not isinstance(target, ast.Name) for target in targets
    )


def _cut_unparsable_tail(source: str) -> str:
    """Drop a console transcript, prose or an unfinished example that follows the last definition."""
    definitions = list(re.finditer(r"^(?:def|class|async) ", source, re.MULTILINE))
    starts = re.compile(r"^[^\s#)]", re.MULTILINE).finditer(
        source, definitions[-1].end() if definitions else len(source)
    )
    heads = (source[: start.start()] for start in reversed(list(starts)[:20]))
    return next((head for head in heads if parse_program(head)), source)


def remove_usage_examples(source: str, names: Collection[str]) -> str:
    """Blank the top-level statements that the definitions of `names` do not need. No other line moves."""
    if not (tree := parse_program(source)):
        tree = parse_program(source := _cut_unparsable_tail(source))
    if not tree or len(tree.body) > MAX_STATEMENTS:
        return source
    try:
        with warnings.catch_warnings(action="ignore"):
            unneeded = _find_unneeded_statements([_analyze_statement(node) for node in tree.body], set(names))
    except PARSE_ERRORS:
        return source
    if not unneeded:
        return source
    unneeded_nodes = {statement.node for statement in unneeded}
    kept_lines = {line for node in tree.body if node not in unneeded_nodes for line in _get_lines(node)}
    blank_lines = {line for node in unneeded_nodes for line in _get_lines(node)} - kept_lines
    lines = re.split(r"\r\n|\r|\n", source)
    return "\n".join("" if line_number in blank_lines else line for line_number, line in enumerate(lines, 1))


def _get_lines(node: ast.stmt) -> range:
    start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return range(start, (node.end_lineno or start) + 1)
