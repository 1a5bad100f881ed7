"""Times Saber on the laptop task, against the usual way: one token a step, one row at a time."""

import argparse
import tempfile
from pathlib import Path

from measuring import print_table, run_tenfold

VARIANTS = {"Saber": "", "one token a step, one row at a time": "decoder=schedule max_rows=1"}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = []
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, overrides) in enumerate(VARIANTS.items()):
            summary = run_tenfold(Path(directory, str(index)), f"experiment=saber compare=none {overrides}").summary
            solved = summary["score"] * summary["n"]
            table.append({"decoder": name, "solved": round(solved), "ms for each": 1000 * summary["seconds"] / solved})
    print_table([row | {"speed-up": table[-1]["ms for each"] / row["ms for each"]} for row in table])


if __name__ == "__main__":
    main()
