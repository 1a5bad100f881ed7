"""Losses other than the clipped objective of `rl.loss`, and the terms that they share."""
