"""A generated catalog of 100 products, for `task=webshop` without `task.path`."""

import itertools
import random

from tenfold.utils.seeds import derive_seed
from tenfold_oprl.webshop.catalog import CATEGORY_SEPARATOR, Catalog, Instruction, Product

# Materials -> department -> product types.
PRODUCT_TYPES = {
    "wool cotton silk linen": {"Clothing": "scarf shirt hat sock glove robe", "Bedding": "blanket pillow"},
    "glass steel clay copper": {"Kitchen": "mug bowl jug plate teapot", "Decor": "vase lamp"},
    "oak pine metal bamboo": {"Furniture": "chair table shelf bench desk stool"},
    "leather canvas nylon denim": {"Luggage": "bag wallet backpack belt"},
}
COLORS = ["red", "blue", "green", "black", "white", "yellow", "pink", "brown"]


def generate_catalog() -> Catalog:
    """Return each product type in four materials, with three color options per product."""
    rng = random.Random(derive_seed("catalogue"))
    products: list[Product] = []
    for materials, departments in PRODUCT_TYPES.items():
        for department, product_types in departments.items():
            for product_type, material in itertools.product(product_types.split(), materials.split()):
                title = f"{material} {product_type}"
                product = Product(
                    id=f"T{len(products):04}",
                    title=title,
                    query=product_type,
                    categories=f"{department} {CATEGORY_SEPARATOR} {product_type}",
                    price=rng.randrange(500, 9000) / 100,
                    description=f"A plain {product_type} for every day.",
                    bullets=[f"Made of {material}"],
                    attributes=[material],
                    options={"color": rng.sample(COLORS, 3)},
                    instructions=[Instruction(title, [material])],
                )
                products.append(product)
    return Catalog(products)
