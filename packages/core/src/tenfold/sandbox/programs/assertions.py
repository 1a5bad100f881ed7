"""Inside the sandbox: run a program in one process, and its assertions in another that receives only plain data."""

from __future__ import annotations

import builtins
import signal
import socket
from contextlib import closing
from typing import Any

from tenfold.sandbox.channel import Channel
from tenfold.sandbox.programs import values
from tenfold.sandbox.programs.script import create_module_namespace, format_traceback, install_prelude, run_source

OPERATIONS: dict[str, Any] = {
    "call": lambda target, arguments, options: target(*arguments, **options),
    "get": getattr,
    "set": setattr,
    "bool": bool,
    "list": list,
    "len": len,
    "item": lambda target, key: target[key],
}
MAX_SHOWN_CHARACTERS = 300


def serve_program(channel: Channel, peer: Channel, program: str, prelude: str, seconds: float) -> None:
    """Execute the test process's requests on `program`. An object that is not plain data is returned by id."""
    install_prelude(prelude)
    namespace = create_module_namespace("solution")
    objects_by_id: dict[int, Any] = {}

    def encode_reference(value: Any) -> Any:
        objects_by_id[id(value)] = value
        return {"reference": id(value)}

    def decode_reference(tag: str, payload: Any) -> Any:
        if tag == "reference":
            return objects_by_id[payload]
        if tag == "builtin":
            return getattr(builtins, payload)
        instance = object.__new__(namespace.get(payload[0]) or getattr(builtins, payload[0]))
        vars(instance).update(payload[1])
        return instance

    def load_exports(names: list[str]) -> dict[str, Any]:
        run_source(program, namespace)
        return {name: namespace[name] for name in names if name in namespace}

    while (request := peer.receive()) is not None:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            operation, *operands = values.decode_value(request, decode_reference)
            function = load_exports if operation == "load" else OPERATIONS[operation]
            reply = {"result": values.encode_value(function(*operands), encode_reference)}
            if operation == "call":
                arguments_after = values.encode_value(operands[1], encode_reference)
                if arguments_after != request[2]:  # the call changed its arguments in place
                    reply["arguments"] = arguments_after
        except Exception as error:
            error_type = next(base.__name__ for base in type(error).__mro__ if base.__module__ == "builtins")
            reply = {
                "error": error_type,
                "message": str(error)[:MAX_SHOWN_CHARACTERS],
                "trace": format_traceback(error),
            }
        peer.send(reply)


class ProgramLostError(BaseException):
    """The program exited, timed out or sent an invalid reply. A test's `except Exception` cannot catch this."""


class ProgramClient:
    """The test process's connection to `serve_program`."""

    def __init__(self, peer: Channel, wall_timeout_seconds: float) -> None:
        self.peer, self.wall_timeout_seconds = peer, wall_timeout_seconds
        self.proxies: dict[int, Remote] = {}
        self.failure: str | None = None  # "time" or "exit", once the program is lost
        self.last_result: Any = self  # of the latest call; `self` if there was none

    def send_request(self, *request: Any) -> Any:
        """Run an operation in the program's process, and return its result or raise its exception."""
        self.peer.send(values.encode_value(list(request), _encode_test_object))
        try:
            reply = self.peer.receive(self.wall_timeout_seconds)
            if "error" not in reply:
                result = values.decode_value(reply["result"], self._get_proxy)
                if "arguments" in reply:
                    _update_arguments(request[2], values.decode_value(reply["arguments"], self._get_proxy))
                self.last_result = result if request[0] == "call" else self.last_result
                return result
            error_type = getattr(builtins, reply["error"])
            error: Any = error_type.__new__(error_type) if issubclass(error_type, Exception) else Exception()
            error.args, error.trace = (str(reply["message"]),), str(reply["trace"])
        except TimeoutError:
            self.failure = "time"
        except Exception:
            self.failure = "exit"
        raise ProgramLostError if self.failure else error

    def _get_proxy(self, tag: str, object_id: int) -> Remote:
        return self.proxies.setdefault(object_id, Remote(self, object_id))


class Remote:
    """A proxy for an object in the program's process. It compares by identity.

    The class name appears in TypeError messages that a model sees in failure reports.
    """

    def __init__(self, client: ProgramClient, object_id: int) -> None:
        vars(self).update(_send_request=client.send_request, _object_id=object_id)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._send_request("call", self, list(arguments), options)

    def __getattr__(self, name: str) -> Any:
        return self._send_request("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._send_request("set", self, name, value)

    def __bool__(self) -> bool:
        return self._send_request("bool", self) is True

    def __iter__(self) -> Any:
        return iter(self._send_request("list", self))

    def __len__(self) -> int:
        return self._send_request("len", self)

    def __getitem__(self, key: Any) -> Any:
        return self._send_request("item", self, key)

    def __repr__(self) -> str:
        return "<an object that is not plain data>"


def _encode_test_object(value: Any) -> Any:
    if isinstance(value, Remote):
        return {"reference": value._object_id}
    name = getattr(value, "__name__", "")
    if getattr(builtins, name, None) is value:  # such as `int` or `abs`
        return {"builtin": name}
    return {"object": [type(value).__name__, values.encode_value(vars(value), _encode_test_object)]}


def _update_arguments(arguments: list[Any], changed: list[Any]) -> None:
    """Apply the program's in-place changes to the test's mutable `arguments`."""
    for old, new in zip(arguments, changed, strict=True):
        if isinstance(old, list | dict | set) and type(old) is type(new):
            old.clear()
            if isinstance(old, list):
                old.extend(new)
            else:
                old.update(new)


def serve_checks(channel: Channel, prelude: str) -> None:
    """Test each program whose socket arrives on `channel`. No program code runs here, so the process is reusable."""
    install_prelude(prelude)
    channel.send("ready")
    while descriptors := socket.recv_fds(channel.connection, 1, 1)[1]:
        with closing(Channel(socket.socket(fileno=descriptors[0]))) as peer:
            verdict = _run_cases(peer, **channel.receive())
        channel.send(verdict)


def _run_cases(
    peer: Channel,
    helpers: str,
    setup: str,
    cases: list[str],
    exports: list[str],
    seconds: float,
    wall_timeout_seconds: float,
) -> dict[str, Any]:
    """Run `cases` until one fails. Return the number that passed, and the failure's traceback."""
    client = ProgramClient(peer, wall_timeout_seconds)
    namespace = create_module_namespace("tests")
    passed_count, trace = 0, None
    signal.setitimer(signal.ITIMER_PROF, seconds * (len(cases) + 1))
    try:
        run_source(helpers, namespace, "helpers.py")
        for name in exports:
            namespace.pop(name, None)
        exported = client.send_request("load", exports)
        namespace.update({name: exported[name] for name in exports if name in exported})
        run_source(setup, namespace, "setup.py")
        for case in cases:
            client.last_result = client
            run_source(case, namespace, "test.py")
            if client.failure:
                raise ProgramLostError
            passed_count += 1
    except ProgramLostError:
        trace = "The program ended before it returned a result."
    except Exception as error:
        trace = getattr(error, "trace", None) or format_traceback(error)
        if type(error) is AssertionError and not hasattr(error, "trace") and client.last_result is not client:
            trace += f"\nThe last call returned {repr(client.last_result)[:MAX_SHOWN_CHARACTERS]}"
    return {"passed": passed_count, "trace": trace, "timeout": client.failure == "time"}
