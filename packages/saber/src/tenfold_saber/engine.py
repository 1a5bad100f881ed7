"""A worker's diffusion decoding engine, behind the interface of the `torch` sampler."""

from collections.abc import Sequence
from itertools import batched, groupby
from typing import Any

from tenfold.inference.base import BaseEngine
from tenfold.modeling.device import explain_out_of_memory
from tenfold.types.sampling import Completion, Request
from tenfold_saber.decoder import Decoder
from tenfold_saber.decoding import DecodingResult, decode

MAX_LOGITS = {"cpu": 2**26, "cuda": 2**29}  # the logit count per forward pass, which bounds the batch size
MAX_ROWS = 128


class DiffusionEngine(BaseEngine):
    """Decodes all waiting requests to completion in each `step`."""

    model: Any

    def __init__(self, model: Any, max_rows: int | None) -> None:
        super().__init__(model)
        self.max_rows = max_rows
        self.waiting: dict[int, Request] = {}

    def set_decoder(self, decoder: Decoder) -> None:
        """Use `decoder` for later requests."""
        self.decoder = decoder

    def add_request(self, request_id: int, request: Request) -> None:
        self.waiting[request_id] = request

    def has_unfinished_requests(self) -> bool:
        return bool(self.waiting)

    def step(self) -> dict[int, Completion]:
        requests, self.waiting = dict(sorted(self.waiting.items())), {}
        results = zip(requests.items(), self.decode_requests(list(requests.values())), strict=True)
        return {request_id: _to_completion(request, decoded) for (request_id, request), decoded in results}

    @explain_out_of_memory("decoding", "Lower max_rows or sampling.max_tokens.")
    def decode_requests(self, requests: Sequence[Request], trace: bool = False) -> list[DecodingResult]:
        """Decode `requests` in batches of similar length, and return the results in the original order."""
        results: dict[int, DecodingResult] = {}
        lengths = [(request.params.max_tokens, len(request.prompt)) for request in requests]
        order = sorted(range(len(requests)), key=lengths.__getitem__)
        for params, indices in groupby(order, lambda index: requests[index].params):
            max_batch_size = MAX_LOGITS[self.model.device.type] // (params.max_tokens * self.model.head.vocab_size)
            for batch in batched(indices, self.max_rows or max(1, min(MAX_ROWS, max_batch_size))):  # noqa: B911
                prompts, seeds = [requests[index].prompt for index in batch], [requests[index].seed for index in batch]
                decoded = decode(
                    self.model.denoiser, prompts, params.max_tokens, self.decoder, params.temperature, seeds, trace
                )
                results |= dict(zip(batch, decoded, strict=True))
        return [results[index] for index in range(len(requests))]


def _to_completion(request: Request, decoded: DecodingResult) -> Completion:
    """Convert `decoded` to a completion that ends at its first end token."""
    end_indices = [index for index, token in enumerate(decoded.tokens) if token in request.params.end_ids]
    ids = decoded.tokens[: end_indices[0] + 1] if end_indices else decoded.tokens
    metrics = {"passes": float(decoded.passes), "remasked": float(decoded.remasked)}
    return Completion(ids, [], "end" if end_indices else "length", metrics=metrics)
