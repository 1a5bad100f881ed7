"""Reads WebShop's data files: products (raw, or as search index documents), attributes and instructions."""

import math
import random
import re
from pathlib import Path
from typing import Any

from tenfold.tasks.datasets.fields import Fields
from tenfold.tasks.datasets.table import read_mapping, read_table
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.seeds import derive_seed
from tenfold_oprl.webshop.catalog import Catalog, Instruction, Product

PRODUCT_FILES = ["items_shuffle_1000.json", "items_shuffle.json", "documents.jsonl"]
ATTRIBUTE_FILES = ["items_ins_v2_1000.json", "items_ins_v2.json"]
HUMAN_INSTRUCTION_FILE = "items_human_ins.json"
ASIN_LENGTH = 10
UNKNOWN_PRICE = 100.0
MAX_GOALS = 2_000_000


def read_catalog(path: Path, human_goals: bool) -> Catalog:
    """Read the catalog from `path`, which is WebShop's data directory or a product file in it."""
    file = _find_first_file(path, PRODUCT_FILES) if path.is_dir() else path
    rows = Fields.from_records(read_table(file, "task.path", []), "task.path", file)
    is_full_catalog = file.name == PRODUCT_FILES[1]
    attributes_file = _find_first_file(file.parent, ATTRIBUTE_FILES[::-1] if is_full_catalog else ATTRIBUTE_FILES)
    attributes = read_mapping(attributes_file, "task.path")
    human_instructions = {}
    if human_goals:
        human_instructions = read_mapping(_find_first_file(file.parent, [HUMAN_INSTRUCTION_FILE]), "task.path")
    products: dict[str, Product] = {}
    for row in rows:
        row = row.get_nested("product") if row.get_cell("product") else row
        if (asin := row.get_text("asin", default="nan")) == "nan" or len(asin) > ASIN_LENGTH:
            continue  # the published file has such invalid rows, which the original skips too
        product = _parse_product(row)
        entry = Fields(attributes.get(product.id, {}), f"task.path: {product.id} in {attributes_file}")
        product.attributes = entry.get_collection(list, "attributes", required=False)
        if human_goals:
            location = f"task.path: {product.id} in {HUMAN_INSTRUCTION_FILE}"
            instruction_rows = [Fields(record, location) for record in human_instructions.get(product.id, [])]
        else:
            instruction_rows = [entry]
        product.instructions = _parse_instructions(instruction_rows, has_options=human_goals)
        products.setdefault(product.id, product)  # the published files list some products twice
    goal_count = 0
    for product in products.values():
        variant_count = 1 if human_goals else math.prod(map(len, product.options.values()))
        goal_count += variant_count * len(product.instructions)
    require(goal_count, f"task.path: no product of {file} has an instruction.")
    require(
        goal_count <= MAX_GOALS,
        f"task.path: {goal_count:,} goals exceed the limit of {MAX_GOALS:,}. Set task.human_goals=true.",
    )
    return Catalog(list(products.values()))


def _parse_instructions(rows: list[Fields], has_options: bool) -> list[Instruction]:
    """Skip rows without attributes or without text, as the original does."""
    instructions = []
    for row in rows:
        attributes = row.get_collection(list, "instruction_attributes", required=False)
        if attributes and (text := row.get_text("instruction", default="")):
            options = row.get_collection(list, "instruction_options", required=False) if has_options else None
            instructions.append(Instruction(text, attributes, options))
    return instructions


def _find_first_file(directory: Path, names: list[str]) -> Path:
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise TenfoldError(f"task.path: {directory} contains none of {', '.join(names)}.")


def _parse_product(row: Fields) -> Product:
    asin, bullets = row.get_text("asin"), row.get_cell("small_description") or []
    texts = (row.get_text(name, default="") for name in ("name", "query", "product_category"))
    title, query, categories = texts
    product = Product(asin, title, query.lower(), categories, _sample_price(row.get_cell("pricing"), asin))
    product.description = row.get_text("full_description", default="")
    product.bullets = list(map(str, bullets)) if isinstance(bullets, list) else [str(bullets)]
    product.reviews = [
        _get_entry_text(entry, "body", row) for entry in row.get_collection(list, "Reviews", required=False)
    ]
    for name, entries in row.get_collection(dict, "customization_options", required=False).items():
        raw_values = [_get_entry_text(entry, "value", row) for entry in entries or ()]
        if normalized := list(dict.fromkeys(value.replace("/", " | ").lower() for value in raw_values if value)):
            product.options[name.lower()] = normalized
    return product


def _get_entry_text(entry: Any, name: str, row: Fields) -> str:
    return Fields(entry if isinstance(entry, dict) else {name: entry}, row.location).get_text(name, default="")


def _sample_price(pricing: Any, asin: str) -> float:
    """Return the listed price. For a price range, return a uniform sample that is seeded by `asin`."""
    amounts = re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", str(pricing or ""))
    bounds = [float(amount.replace(",", "")) for amount in amounts[:2]] or [UNKNOWN_PRICE]
    return round(random.Random(derive_seed("price", asin)).uniform(bounds[0], bounds[-1]), 2)
