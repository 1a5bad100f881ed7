"""Generated Knights and Knaves puzzles, for runs without the public dataset."""
