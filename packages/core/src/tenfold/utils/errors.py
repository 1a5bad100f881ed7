"""Errors that the user can fix. The command prints each as one message, without a traceback."""


class TenfoldError(Exception):
    """The base class. The message names the cause and, if there is one, the config key to change."""


class WorkerLostError(TenfoldError):
    """A worker process or its node died. The run can resume from its last checkpoint."""


class OutageError(TenfoldError):
    """A judge or an endpoint has stopped responding. The run saves its progress and ends."""


class PersistentFailureError(OutageError):
    """A reward or an environment keeps failing, or scores nothing. A resumed run repeats the unscored work."""


class EnvironmentFailedError(TenfoldError):
    """An environment raised an exception or timed out, which is the `__cause__`."""


class CallTimeoutError(TenfoldError):
    """A call exceeded `task.timeout_seconds` or `reward.timeout_seconds`."""


class ResultCountError(TenfoldError):
    """A reward function did not return one value per completion."""


class RequestRejectedError(TenfoldError):
    """A sampler rejected one request, usually because it exceeds the context length."""


class ContentFilteredError(RequestRejectedError):
    """An endpoint's content filter blocked the prompt or the completion."""


class StoppedError(TenfoldError):
    """The run ended on a stop request, such as SIGTERM, and its progress is saved."""


def require(condition: object, message: str) -> None:
    """Raise `TenfoldError(message)` unless `condition` is true."""
    if not condition:
        raise TenfoldError(message)


def summarize_error(error: BaseException) -> str:
    """Return the first line of the error's message, or its class name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
