"""Images in prompts. A message holds them under `images`, as PNG or JPEG files in base64.

In a prompt, each of an image's tokens is a negative id that names the image and the place in it. Prompts then share a
prefix only if they share its images, so trees and caches need to know nothing of them.
"""

import base64
import io
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from tenfold.types.model import ModelFiles
from tenfold.utils.errors import RequestRejectedError, require
from tenfold.utils.seeds import derive_seed

MAX_TOKENS = 2**14  # of one image
FAMILIES = {"idefics3": "Idefics3ImageProcessorPil", "qwen2_5_vl": "Qwen2VLImageProcessorPil"}  # and their processors
FRAME_NOTE = "frame"  # a note with this name is an image: what the last turn led to


def encode_image(picture: Any) -> str:
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def decode_image(image: str) -> Any:
    """Return the image upright and in RGB, with white behind any transparent pixels."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(image))))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def get_first_token_id(image: str) -> int:
    """The image's other tokens count down from this."""
    return -1 - derive_seed(image) // (2 * MAX_TOKENS) * MAX_TOKENS


def supports_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None and config.model_type in FAMILIES


class ImageProcessor:
    """Turns images into a model's pixels and tokens. An image is never split into tiles."""

    def __init__(self, files: ModelFiles) -> None:
        import transformers

        self.config, self.tokenizer = files.load_config(), files.load_tokenizer()
        require(
            supports_images(self.config),
            f"This task shows images, and {files.name} cannot take them. Set model.name to a SmolVLM or a Qwen2.5-VL.",
        )
        # The PIL back end needs no torchvision, and gives the same pixels everywhere.
        self.processor = getattr(transformers, FAMILIES[self.config.model_type]).from_pretrained(files.base)
        self.options = {"do_image_splitting": False} if hasattr(self.processor, "do_image_splitting") else {}
        self.token: int = self.config.image_token_id
        self.get_token_ids = lru_cache(maxsize=1024)(self._tokens)
        self._tokens_for = lru_cache(maxsize=64)(self._tokens_of_size)

    def pixels(self, picture: Any) -> dict[str, Any]:
        return dict(self.processor(images=[picture], return_tensors="pt", **self.options))

    def _tokens_of_size(self, size: tuple[int, int]) -> list[int]:
        from PIL import Image

        vision = self.config.vision_config
        if (grid := self.pixels(Image.new("RGB", size)).get("image_grid_thw")) is not None:
            return [self.token] * (int(grid.prod()) // vision.spatial_merge_size**2)
        edge, whole = self.tokenizer.convert_tokens_to_ids(["<fake_token_around_image>", "<global-img>"])
        count = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        return [edge, whole, *[self.token] * count, edge]

    def _tokens(self, image: str) -> list[int]:
        """What stands in a prompt where the chat template put one image token."""
        plain = self._tokens_for(decode_image(image).size)
        if len(plain) > MAX_TOKENS:
            raise RequestRejectedError(f"An image takes {len(plain)} tokens, and the limit is {MAX_TOKENS}.")
        own = iter(range(first := get_first_token_id(image), first - MAX_TOKENS, -1))
        return [next(own) if token == self.token else token for token in plain]

    def expand(self, ids: list[int], images: Sequence[str]) -> list[int]:
        require(ids.count(self.token) >= len(images), "The model's chat template does not show every image.")
        tokens: Iterator[list[int]] = map(
            self.get_token_ids, images
        )  # any later image token is one that the model wrote
        return [own for token in ids for own in (next(tokens, [token]) if token == self.token else [token])]

    def collapse(self, ids: list[int], images: Sequence[str]) -> list[int]:
        """Undoes `expand`, for an engine that expands a prompt itself."""
        for image in images:
            tokens, first = self.get_token_ids(image), get_first_token_id(image)
            start = ids.index(first) - tokens.index(first)
            ids = [*ids[:start], self.token, *ids[start + len(tokens) :]]
        return ids
