"""Extract the program from a model's reply."""

import ast
import re
import textwrap

from tenfold.tasks.graders.answers import strip_reasoning
from tenfold.tasks.graders.code_pruning import DEFINITIONS, READS_INPUT, parse_program, remove_usage_examples

FENCE = re.compile(
    r"^([ \t]*)(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)(^\1 {0,3}\2|(?<=[^\s`])\2[ \t]*$|\Z)", re.MULTILINE | re.DOTALL
)
DEFINITION = re.compile(r"(?:[ \t].*|(?:def|class|import|from|async) .*|[@#)].*|)")
WRITES_OUTPUT = re.compile(r"\bprint\b|\bstdout\b|\.write\b")
FAKES_INPUT = re.compile(r"\bstdin\s*=\s*(?:io\.)?StringIO|\bpatch\(|\bsubprocess\b")
FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)


def extract_code_blocks(reply: str, truncated: bool = False) -> list[str]:
    """Return the Python blocks, or else the unlabelled ones. Unless `truncated`, the last need not be closed."""
    text = re.sub(r"(?<=[^\s`])[ \t]*(```python[ \t]*\n)", r"\n\1", strip_reasoning(reply))
    blocks = [
        (language, textwrap.dedent(code) if indent else code)
        for indent, _, language, code, closing_fence in FENCE.findall(text)
        if closing_fence or not truncated
    ]
    python_blocks = [code for language, code in blocks if language.lower() in ("python", "python3", "py")]
    return python_blocks or [code for language, code in blocks if not language]


def has_definition(code: str, names: list[str]) -> bool:
    """Return whether `code` defines any of `names` as a function, a class or a global variable."""
    return any(
        re.search(rf"^[ \t]*(?:(?:async )?def|class)\s+{name}\b|^{name}\s*=", code, re.MULTILINE) for name in names
    )


def build_stub(starter_code: str) -> str:
    """Make `starter_code` valid Python by adding `pass` if it ends at a function's header."""
    code = starter_code.rstrip()
    return f"{code}\n    pass\n" if code.endswith(":") else f"{code}\n"


def _has_only_definitions(block: str) -> bool:
    return not block[:1].isspace() and all(map(DEFINITION.fullmatch, block.split("\n")))


def _rank_script(block: str) -> tuple[bool, ...]:
    """Rank a block by how much it resembles a program that reads standard input and prints a result."""
    reads_input = bool(READS_INPUT.search(block)) and not FAKES_INPUT.search(block)
    writes_output = bool(WRITES_OUTPUT.search(block))
    return parse_program(textwrap.dedent(block)) is not None, reads_input and writes_output, reads_input, writes_output


def _assemble_script(blocks: list[str]) -> str:
    """Join the last block that most resembles a program with the definitions before it, and the call that starts it."""
    index = max(reversed(range(len(blocks))), key=lambda index: _rank_script(blocks[index]))
    parts = [*filter(_has_only_definitions, blocks[:index]), textwrap.dedent(blocks[index])]
    tree = parse_program(parts[-1])
    if tree and all(isinstance(node, (*DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign)) for node in tree.body):
        parts += [block for block in blocks[index + 1 :] if not FAKES_INPUT.search(block) and parse_program(block)][:1]
    return "\n".join(parts)


def _assemble_definitions(blocks: list[str], names: list[str]) -> str:
    """Join the last block that defines each name with the blocks of helpers around it."""
    chosen: set[str] = set()
    for name in names:
        defining_blocks = [block for block in blocks if has_definition(block, [name])]
        chosen.update(defining_blocks[-1:])
    first = min(map(blocks.index, chosen))
    helpers = [block for block in blocks if _has_only_definitions(block) and not has_definition(block, names)]
    helpers = [block for block in helpers if parse_program(block)]
    # All helpers go first, so that a later variant of one cannot replace the one in the chosen block.
    later = [
        block for block in helpers if blocks.index(block) > first and not re.search("^(?:from|import) ", block, re.M)
    ]
    earlier = [block for block in helpers if blocks.index(block) < first]
    return "\n".join([*later, *earlier, *map(textwrap.dedent, sorted(chosen, key=blocks.index))])


def extract_program(reply: str, names: list[str] | None = None, starter_code: str = "", truncated: bool = False) -> str:
    """Return the program that defines `names`, or without names the one that reads standard input.

    A reply may complete the last function of the problem's `starter_code`, or redefine that function.
    A reply that was `truncated` has a program only in a closed block.
    """
    blocks = extract_code_blocks(reply, truncated) or ([] if truncated else [strip_reasoning(reply)])
    if not blocks:
        return ""
    if names and any(has_definition(block, names) for block in blocks):
        code = remove_usage_examples(_assemble_definitions(blocks, names), names)
        if not starter_code:
            return code
        future_imports = "".join(FUTURE.findall(code))
        return f"{future_imports}{build_stub(starter_code)}\n{FUTURE.sub('', code)}"
    if starter_code:
        body = ([block for block in blocks if block.lstrip("\n")[:1].isspace()] or blocks)[-1]
        return remove_usage_examples(starter_code + body, names or [])
    return _assemble_script(blocks)
