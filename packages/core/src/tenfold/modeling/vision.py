"""The image side of a vision-language model. It is frozen, so each image is encoded once and cached."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tenfold.modeling.device import to_device
from tenfold.types.images import MAX_IMAGE_TOKENS, ImageProcessor, decode_image, get_first_token_id
from tenfold.types.model import ModelFiles

CACHE_BYTES = 2**30


def is_multimodal(config: Any) -> bool:
    """Return whether a transformers `config` has a vision tower, even one that `supports_images` does not cover."""
    return getattr(config, "vision_config", None) is not None and config.get_text_config() is not config


def get_encoder_modules(hf_model: Any) -> list[torch.nn.Module]:
    """Return a multimodal model's submodules other than the text decoder: its towers and projectors."""
    if not is_multimodal(hf_model.config) or hf_model.get_decoder() is hf_model.base_model:
        return []
    return [module for module in hf_model.base_model.children() if module is not hf_model.get_decoder()]


class VisionEncoder:
    """Computes the input embeddings and positions of sequences that contain images."""

    # Features and grid by image. The cache is per process, because a policy and its copies have the same encoder.
    _cache: ClassVar[OrderedDict[tuple, tuple[Tensor, Tensor | None]]] = OrderedDict()

    def __init__(self, hf_model: Any, files: ModelFiles) -> None:
        self.hf_model, self.image_processor, self.source = hf_model, ImageProcessor(files), files.base
        self.images_by_id: dict[int, str] = {}
        self.uses_mrope = hasattr(hf_model.base_model, "get_rope_index")

    def set_images(self, images: Iterable[str]) -> None:
        """Set the images that the following passes may refer to."""
        self.images_by_id = {get_first_token_id(image): image for image in set(images)}

    @torch.no_grad()
    def _encode_image(self, image_id: int) -> tuple[Tensor, Tensor | None]:
        """Images are encoded one at a time, so that the result does not depend on the batch."""
        weight = self.hf_model.get_input_embeddings().weight
        if (key := (self.source, weight.dtype, weight.device, image_id)) not in self._cache:
            inputs = self.image_processor.preprocess(decode_image(self.images_by_id[image_id]))
            inputs = {name: tensor.to(weight.device) for name, tensor in inputs.items()}
            features = self.hf_model.base_model.get_image_features(**inputs, return_dict=True).pooler_output[0]
            self._cache[key] = features, inputs.get("image_grid_thw")
            while len(self._cache) > 1 and sum(cached.nbytes for cached, _ in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(key)
        return self._cache[key]

    def embed_tokens(self, token_ids: np.ndarray, device: torch.device) -> Tensor:
        """Return the embeddings of text tokens and of image tokens, which have negative ids."""
        embeddings = self.hf_model.get_input_embeddings()(to_device(token_ids.clip(min=0), device))
        if not (is_image := token_ids < 0).any():
            return embeddings
        image_hashes, offsets = np.divmod(-1 - token_ids[is_image], MAX_IMAGE_TOKENS)
        distinct_hashes, image_indices = np.unique(image_hashes, return_inverse=True)
        features = [self._encode_image(-1 - int(image_hash) * MAX_IMAGE_TOKENS)[0] for image_hash in distinct_hashes]
        feature_rows = to_device(np.cumsum([0, *map(len, features)])[image_indices] + offsets, device)
        indices = tuple(to_device(np.stack(is_image.nonzero()), device))
        return embeddings.index_put(indices, torch.cat(features)[feature_rows].to(embeddings.dtype))

    def compute_mrope_positions(self, sequence: list[int]) -> np.ndarray:
        """Return [3, tokens] positions, in which image tokens have a row and a column."""
        token_ids = torch.tensor([sequence])
        grids = [self._encode_image(token)[1] for token in sequence if token in self.images_by_id]
        grid = torch.cat([grid.cpu() for grid in grids if grid is not None]) if grids else None
        return self.hf_model.base_model.get_rope_index(token_ids, (token_ids < 0).int(), grid)[0][:, 0].numpy()
