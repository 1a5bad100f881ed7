"""Saves and restores the trainable models of a training loop."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tenfold.distributed.base import ObjectHandle, gather_results
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.run import checkpoints
from tenfold.sampling.chat import ChatRenderer
from tenfold.utils.files import write_directory_atomically

if TYPE_CHECKING:
    from tenfold.modeling.background_write import BackgroundWrite

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.002, 0.5
# After an error in one rank, the others may be blocked in a collective and never answer a poll.
POLL_TIMEOUT_SECONDS = 30


class Checkpointer:
    """The checkpoints under `directory`. Each has a subdirectory for every one of `trainers`.

    They are written in the background, one at a time. As a context manager, it waits for the last one on exit.
    """

    def __init__(self, directory: Path, trainers: dict[str, TrainWorkerGroup]) -> None:
        self.directory, self.trainers = directory, trainers
        self.saved_step = 0  # of the latest checkpoint that is complete on disk
        self._pending_save: Future[None] | None = None
        self._has_run_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._has_run_failed = error_type is not None
        with suppress(*[Exception] if self._has_run_failed else []):  # the first error is the one to report
            self.wait_until_saved()

    def restore(self, on_damage: Callable[[str], None]) -> dict[str, Any]:
        """Load the latest intact checkpoint, if there is one. Set `saved_step`, and return the saved state."""
        checkpoint = checkpoints.find_latest_checkpoint(self.directory, on_damage)
        if checkpoint is None:
            return {}
        for name, trainer in self.trainers.items():
            trainer.load_checkpoint(checkpoint.path / name)
        self.saved_step = checkpoint.step
        return checkpoint.state

    def save(self, step: int, state: dict[str, Any]) -> None:
        """Start saving the weights, the optimizer states and the JSON data `state`, unless `step` is saved already.

        This waits for the previous checkpoint and for a snapshot. The caller may then change the weights and `state`.
        """
        self.wait_until_saved()
        if step == self.saved_step:
            return
        with ExitStack() as stack:
            directory = stack.enter_context(checkpoints.write_checkpoint(self.directory, step, state))
            writes = [
                write for name, trainer in self.trainers.items() for write in trainer.start_checkpoint(directory / name)
            ]
            result: Future[None] = Future()
            arguments = (step, writes, stack.pop_all(), result)
            threading.Thread(target=self._commit_checkpoint, args=arguments, name="checkpointer", daemon=True).start()
            self._pending_save = result

    def wait_until_saved(self) -> None:
        """Wait until the pending checkpoint, if any, is on disk. Raise the error of its write."""
        if pending_save := self._pending_save:
            wait([pending_save])
            self._pending_save = None
            pending_save.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a checkpoint that has failed, without waiting for one that is being written."""
        if self._pending_save and self._pending_save.done():
            self.wait_until_saved()

    def _commit_checkpoint(
        self, step: int, writes: list[ObjectHandle[BackgroundWrite]], transaction: ExitStack, result: Future[None]
    ) -> None:
        """Exit `transaction` after all `writes`: it commits the checkpoint, or discards it after an error."""
        try:
            with transaction:
                self._wait_for_writes(writes)
            self.saved_step = step
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    def _wait_for_writes(self, writes: list[ObjectHandle[BackgroundWrite]]) -> None:
        """Poll, because a call that blocks in a worker would delay the training calls behind it."""
        interval = MIN_POLL_SECONDS
        while not all(self._gather_replies([write.call(lambda write: write.is_finished) for write in writes])):
            time.sleep(interval)
            interval = min(1.5 * interval, MAX_POLL_SECONDS)
        self._gather_replies([write.call(lambda write: write.raise_if_failed) for write in writes])

    def _gather_replies[R](self, calls: list[Future[R]]) -> list[R]:
        """As `gather_results`, with a timeout once the run has failed."""
        while True:
            has_run_failed = self._has_run_failed
            done, pending = wait(calls, POLL_TIMEOUT_SECONDS, FIRST_EXCEPTION)
            if not pending or any(call.exception() for call in done):
                return gather_results(calls)
            if has_run_failed:
                raise TimeoutError(f"A worker did not report its checkpoint write within {POLL_TIMEOUT_SECONDS} s.")


def save_model(trainer: TrainWorkerGroup, renderer: ChatRenderer, path: Path) -> None:
    """Export the model with its tokenizer, so that `path` is a valid `model.name`."""
    with write_directory_atomically(path) as directory:
        trainer.export_model(directory)
        renderer.save_pretrained(directory)
