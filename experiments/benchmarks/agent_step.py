"""Times multi-turn and tree-search steps with shared prefixes, and on Tenfold's own plain padded path."""

import argparse
import tempfile
from pathlib import Path

from measuring import print_table, run_tenfold

# An entropy bonus keeps tied groups in the batch. With lr=0, both variants sample the same episodes.
COMMON = "train.steps=2 train.lr=0 loss.entropy=0.01 eval.every=0"
CASES = {
    "Sokoban, 4 x 8 episodes": "experiment=oprl advantage=outcome train.prompts=4 train.group_size=8",
    "RepoSearch-R1, 16 trees": "experiment=reposearch_r1",
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table = []
    for name, overrides in CASES.items():
        row: dict = {"step": name}
        with tempfile.TemporaryDirectory() as directory:
            for variant, share_prefixes in {"shared": True, "padded": False}.items():
                result = run_tenfold(
                    Path(directory, variant), f"{overrides} {COMMON} model.share_prefixes={share_prefixes}"
                )
                before, after = (metrics["cost/tokens"] for metrics in result.rows)
                row |= {f"{variant} s": result.get_warm_median("time/step"), f"{variant} tokens": after - before}
        table.append(row | {"speed-up": row["padded s"] / row["shared s"]})
    print_table(table)


if __name__ == "__main__":
    main()
