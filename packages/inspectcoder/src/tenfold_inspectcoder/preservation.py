"""Detect a patch that deletes part of the user's file. Tests may cover little of a file, so they cannot show that."""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from tenfold.tasks.graders.code_pruning import DEFINITIONS, parse_program

COMMENT = re.compile(r"(?:^|\s)#(.*)$", re.MULTILINE)
ELISION = re.compile(r"\.\.\.|\b(?:unchanged|omitted|rest of|remains? the same|as before|existing code)\b", re.I)
MIN_STATEMENTS_FOR_SHRINKAGE = 4
MIN_DELETED_COMMENTS = 3


def _is_placeholder(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass) or ast.unparse(node).startswith("raise NotImplementedError")


def _list_members(scope: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.AST]]:
    """Yield a description of each definition, variable and other statement of a module or class, with its node."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, DEFINITIONS):
            yield prefix + node.name, node
            if ast.get_docstring(node):
                yield f"the docstring of {prefix}{node.name}", node.body[0]
            if node.decorator_list:
                yield f"the decorators of {prefix}{node.name}", node.decorator_list[0]
            if isinstance(node, ast.ClassDef):
                yield from _list_members(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.TypeAlias):
            for target in ast.walk(node):
                if isinstance(getattr(target, "ctx", None), ast.Store):
                    yield prefix + ast.unparse(target).partition("[")[0], node
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield f"the call of {ast.unparse(node.value.func)}", node
        elif isinstance(node, ast.If | ast.For | ast.While | ast.With | ast.Try | ast.Match):
            yield f"a top-level `{type(node).__name__.lower()}` block", node
            yield from _list_members(node, prefix)
        elif isinstance(node, ast.ExceptHandler):
            yield from _list_members(node, prefix)


def _count_statements(function: ast.AST) -> int:
    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt) and node is not function]
    return sum(not _is_placeholder(node) for node in statements)


def _list_imported_names(tree: ast.Module) -> set[str]:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}


def _list_deletions(old: ast.Module, new: ast.Module, failure: str) -> list[str]:
    old_members, new_members = list(_list_members(old)), list(_list_members(new))
    deleted = list(Counter(name for name, _ in old_members) - Counter(name for name, _ in new_members))
    if ast.get_docstring(old) and not ast.get_docstring(new):
        deleted.append("the module's docstring")
    # An import that the file never uses is there for its importers, unless it is what fails.
    used = {node.id for node in ast.walk(old) if isinstance(node, ast.Name)} | set(re.findall(r"\w+", failure))
    deleted += sorted(_list_imported_names(old) - _list_imported_names(new) - used)
    new_nodes = dict(new_members)
    for name, node in dict(old_members).items():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and name in new_nodes:
            before, after = _count_statements(node), _count_statements(new_nodes[name])
            # The function at fault may be rewritten more briefly. No other has a reason to shrink.
            is_shrunk = before >= MIN_STATEMENTS_FOR_SHRINKAGE and after < before / 2 and node.name not in failure
            if (before and not after) or is_shrunk:
                deleted.append(f"the body of {name}")
    return deleted


def describe_code_loss(patch: str, old: str, failure: str) -> str | None:
    """Return why `patch` may not replace `old`, or None. `failure` is the report of the failing test."""
    old_tree, new_tree = (parse_program(text.lstrip("\ufeff")) for text in (old, patch))
    if not new_tree:
        return "The patch is not valid Python, so it was not applied."
    if old_tree:
        deleted = _list_deletions(old_tree, new_tree, failure)
    else:  # a syntax error is the bug
        pattern = re.compile(r"^\s*(?:async def|def|class) +(\w+)|^(\w+) *(?::[^=\n]+)?=", re.MULTILINE)
        old_names, new_names = ({"".join(groups) for groups in pattern.findall(text)} for text in (old, patch))
        deleted = sorted(old_names - new_names)
    old_comments, new_comments = ({comment.strip() for comment in COMMENT.findall(text)} for text in (old, patch))
    if len(old_comments - new_comments) >= max(MIN_DELETED_COMMENTS, len(old_comments) / 2):
        deleted.append("the comments")
    if not deleted and any(ELISION.search(comment) for comment in new_comments - old_comments):
        deleted.append("the code that a comment stands for")
    return f"The patch left out {', '.join(deleted)}, so it was not applied." if deleted else None
