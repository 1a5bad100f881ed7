"""A brute-force solver on bitmasks with one bit per assignment of roles. The operators are the public dataset's."""

from functools import cache, reduce
from operator import and_, or_
from typing import Any

Statement = tuple[Any, ...]  # (KNIGHT or KNAVE, a person's index), or (a connective, *statements)
Roles = tuple[bool, ...]  # true for a knight

KNIGHT, KNAVE = "telling-truth", "lying"


@cache
def _compute_knight_masks(person_count: int) -> list[int]:
    """Return, for each person, the bitmask of the assignments in which that person is a knight."""
    return [
        sum(1 << assignment for assignment in range(2**person_count) if assignment >> person & 1)
        for person in range(person_count)
    ]


def _evaluate_statement(statement: Statement, knight_masks: list[int]) -> int:
    """Return the bitmask of the assignments under which `statement` is true."""
    form, *operands = statement
    if form in (KNIGHT, KNAVE):
        return knight_masks[operands[0]] if form == KNIGHT else ~knight_masks[operands[0]]
    values = [_evaluate_statement(operand, knight_masks) for operand in operands]
    match form, values:
        case "not", [value]:
            return ~value
        case "and", _:
            return reduce(and_, values)
        case "or", _:
            return reduce(or_, values)
        case "->", [condition, consequence]:
            return ~condition | consequence
        case "<=>", [left, right]:
            return ~(left ^ right)
    raise ValueError(f"unknown form of statement {form!r}")


def find_solutions(statements: tuple[Statement, ...]) -> list[Roles]:
    """Return the assignments under which a person's statement is true if and only if that person is a knight."""
    person_count = len(statements)
    knight_masks = _compute_knight_masks(person_count)
    consistent_mask = ~0
    for knight_mask, statement in zip(knight_masks, statements, strict=True):
        consistent_mask &= ~(knight_mask ^ _evaluate_statement(statement, knight_masks))
    assignments = [assignment for assignment in range(2**person_count) if consistent_mask >> assignment & 1]
    return [tuple(bool(assignment >> person & 1) for person in range(person_count)) for assignment in assignments]
