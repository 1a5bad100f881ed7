"""Random puzzles with exactly one solution."""

import random
from collections.abc import Iterator, Sequence
from enum import StrEnum

from tenfold.tasks.datasets.table import Record
from tenfold.utils.seeds import derive_seed
from tenfold_merf.demo.solver import KNAVE, KNIGHT, Statement, find_solutions

NAMES = "Ada Ben Cleo Dan Eva Finn Grace Hugo Iris Jack Kate Leo Mia Noah Olga Paul Rose Sam Tom Vera".split()  # noqa: SIM905
MAX_CONSECUTIVE_MISSES = 5000  # samples without a new puzzle, after which the puzzles count as exhausted


class Form(StrEnum):
    """The logical form of a statement. The values are the operator names in the public dataset."""

    atom = "atom"
    negation = "not"
    conjunction = "and"
    disjunction = "or"
    implication = "->"
    equivalence = "<=>"


TEMPLATES = {
    "not": "it is false that {}",
    "and": "{} and {} (both)",
    "or": "{} or {} (at least one)",
    "->": "if {} then {}",
    "<=>": "{} exactly when {}",
}


def _sample_statement(speaker: int, person_count: int, forms: Sequence[Form], rng: random.Random) -> Statement:
    atoms = [
        (role, person)
        for role in (KNIGHT, KNAVE)
        for person in range(person_count)
        if (role, person) != (KNAVE, speaker)
    ]
    form = rng.choice(forms)
    if form == Form.atom:
        return rng.choice(atoms)
    return (form.value, *rng.sample(atoms, 1 if form == Form.negation else 2))


def _format_statement(statement: Statement, names: Sequence[str]) -> str:
    form, *operands = statement
    if form in TEMPLATES:
        return TEMPLATES[form].format(*(_format_statement(operand, names) for operand in operands))
    return f"{names[operands[0]]} is a {'knight' if form == KNIGHT else 'knave'}"


def generate_unique_puzzles(person_count: int, forms: Sequence[Form]) -> Iterator[tuple[Statement, ...]]:
    """Yield distinct puzzles, each with one statement per person and one solution, in a fixed random order."""
    rng, seen, miss_count = random.Random(derive_seed("knights", person_count)), set(), 0
    while miss_count < MAX_CONSECUTIVE_MISSES:
        statements = tuple(_sample_statement(speaker, person_count, forms, rng) for speaker in range(person_count))
        miss_count += 1
        if statements not in seen and len(find_solutions(statements)) == 1:
            seen.add(statements)
            miss_count = 0
            yield statements


def build_record(statements: tuple[Statement, ...], naming_seed: int = 0) -> Record:
    """Return the puzzle with the public dataset's columns. `naming_seed` selects the people's names."""
    names = random.Random(derive_seed(statements, naming_seed)).sample(NAMES, len(statements))
    (roles,) = find_solutions(statements)
    lines = [
        f"{name} says: {_format_statement(statement, names)}."
        for name, statement in zip(names, statements, strict=True)
    ]
    role_texts = [_format_statement((KNIGHT if role else KNAVE, person), names) for person, role in enumerate(roles)]
    record = {"quiz": "\n".join(lines), "solution_text": ", ".join(role_texts), "statements": repr(statements)}
    return record | {"names": names, "solution": list(roles)}
