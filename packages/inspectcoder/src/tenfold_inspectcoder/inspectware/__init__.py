"""InspectWare: a stateful debugger session in the sandbox. It needs no model."""

from tenfold.sandbox.programs.script import Script
from tenfold_inspectcoder.inspectware.session import DebuggerResponse, Session, State

__all__ = ["DebuggerResponse", "Script", "Session", "State"]
