"""Confinement on Linux: Landlock for files and seccomp for the rest. Neither needs root or user namespaces."""

import ctypes
import errno
import fcntl
import os
import signal
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenfold.sandbox import paths
from tenfold.sandbox.syscalls import SIGNAL_CALLS, SeccompFilter

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # on every architecture
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, MAKE_DEVICE, TRUNCATE = 1, 2, 4, 8, 64 | 2048, 2**14
RIGHTS_BY_VERSION = {1: 2**13 - 1, 2: 2**14 - 1, 3: 2**15 - 1}
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 36, 38
SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
CLONE_THREAD, CLONE_ESCAPES = 0x10000, 0x7E028080  # namespaces, and CLONE_PARENT
MAX_THREADS = 256

libc = ctypes.CDLL(None, use_errno=True)


def _call_libc(function: Any, *arguments: int | bytes | None) -> int:
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Confinement:
    """Landlock rules and a seccomp filter, prepared in the server and applied in each child."""

    def __init__(self) -> None:
        try:
            version = _call_libc(libc.syscall, CREATE_RULESET, None, 0, 1)
        except OSError as error:
            raise OSError(f"the kernel does not offer Landlock, which came with Linux 5.13: {error}") from error
        self.rights = RIGHTS_BY_VERSION[min(version, max(RIGHTS_BY_VERSION))]
        rights_by_path = {
            path: EXECUTE | READ_FILE | (READ_DIR if path.is_dir() else 0) for path in paths.list_readable_paths()
        }
        rights_by_path[Path(os.devnull)] = (READ_FILE | WRITE_FILE | TRUNCATE) & self.rights
        self.rights_by_descriptor = {os.open(path, os.O_PATH): rights for path, rights in rights_by_path.items()}
        self.filter = SeccompFilter()
        self.seccomp_syscall = self.filter.get_syscall_number("seccomp")
        self.clone_syscall = self.filter.get_syscall_number("clone")
        self.signal_syscalls = set(map(self.filter.get_syscall_number, SIGNAL_CALLS))
        self.bpf_buffer = ctypes.create_string_buffer(self.filter.program)
        _call_libc(libc.prctl, PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def enter(self, scratch_directory: str, streams: list[int]) -> list[int]:
        """Confine this process irreversibly, and return the descriptor of its seccomp notification listener."""
        _call_libc(libc.prctl, PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _call_libc(libc.prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        ruleset = _call_libc(libc.syscall, CREATE_RULESET, struct.pack("Q", self.rights), 8, 0)
        child_rights = {scratch_directory: self.rights & ~MAKE_DEVICE, "/proc/self/maps": READ_FILE}  # for scikit-learn
        stream_rights = (READ_FILE | WRITE_FILE | TRUNCATE) & self.rights  # as in open("/dev/stdin")
        child_rights |= {f"/proc/self/fd/{stream}": stream_rights for stream in streams}
        child_rights_by_descriptor = {os.open(path, os.O_PATH): rights for path, rights in child_rights.items()}
        for descriptor, rights in (self.rights_by_descriptor | child_rights_by_descriptor).items():
            _call_libc(libc.syscall, ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        _call_libc(libc.syscall, RESTRICT_SELF, ruleset, 0)
        _call_libc(libc.capset, struct.pack("Ii", 0x20080522, 0), bytes(24))  # drops every capability
        program = struct.pack("HP", len(self.filter.program) // 8, ctypes.addressof(self.bpf_buffer))
        return [_call_libc(libc.syscall, self.seccomp_syscall, 1, 8, program)]  # a filter, with a listener

    def handle_notification(
        self, listener: int, process_group: int, spawner_pids: list[int], max_processes: int
    ) -> None:
        """Allow or deny one spawn or signal call. Unlike RLIMIT_NPROC, `max_processes` also applies to root."""
        request = bytearray(80)
        with suppress(OSError):  # the caller has exited
            fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, request)
            notification_id, caller_pid, _, syscall_number, _, _, first_argument = struct.unpack_from(
                "=QIIiIQi", request
            )
            if syscall_number in self.signal_syscalls:
                error = 0 if _is_in_group(first_argument, process_group) else errno.EPERM
            else:
                flags = first_argument if syscall_number == self.clone_syscall else 0
                if flags & CLONE_THREAD:
                    is_over_limit = len(os.listdir(f"/proc/{caller_pid}/task")) >= MAX_THREADS  # noqa: PTH208
                else:
                    spawner_pids.append(caller_pid)
                    is_over_limit = len(spawner_pids) > max_processes
                limit_error = errno.EAGAIN if is_over_limit else 0
                error = errno.EPERM if flags & CLONE_ESCAPES else limit_error
            fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, struct.pack("=QqiI", notification_id, 0, -error, not error))


def _is_in_group(pid: int, process_group: int) -> bool:
    try:
        return pid in (0, -process_group) or (pid > 0 and os.getpgid(pid) == process_group)
    except ProcessLookupError:
        return False
