"""Records that the driver, the inference engine and the trainer exchange. They do not import torch."""
