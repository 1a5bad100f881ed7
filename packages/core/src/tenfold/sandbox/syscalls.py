"""The seccomp filter. It is an allowlist, so the system calls of a newer kernel are denied until they are added."""

import ctypes
import errno
import fcntl
import os
import socket
import tempfile
import termios

ALLOWED_CALLS = """
    read write readv writev pread64 pwrite64 preadv pwritev lseek close close_range dup dup2 dup3 pipe pipe2 creat
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    ftruncate fsync fdatasync umask sendfile copy_file_range fadvise64 flock
    mmap munmap mremap mprotect madvise msync brk membarrier futex set_robust_list set_tid_address rseq arch_prctl
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_sigpending sigaltstack restart_syscall
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times alarm pause setitimer getitimer
    getpid getppid gettid getpgrp getuid geteuid getgid getegid getgroups getresuid getresgid getrusage getrlimit
    uname sysinfo getrandom getcpu sched_yield sched_getaffinity sched_get_priority_max sched_get_priority_min
    execve wait4 waitid exit exit_group
"""
# Landlock does not restrict these calls. They return success without any effect, because file copying needs them.
IGNORED_CALLS = (
    "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes utimensat listxattr llistxattr flistxattr"
)
SPAWN_CALLS = ("clone", "fork", "vfork")
SIGNAL_CALLS = ("kill", "tkill", "tgkill")
FILE_CONTROLS = "F_DUPFD F_DUPFD_CLOEXEC F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW"

ALLOW, NOTIFY_SUPERVISOR, RETURN_ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
MASKED_EQUAL, UINT32_MASK = 7, 2**32 - 1


class _Condition(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


class SeccompFilter:
    """The BPF program, compiled once by libseccomp, which knows each architecture's system call numbers."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libseccomp.so.2")
        self.library.seccomp_init.restype = ctypes.c_void_p
        self.context = ctypes.c_void_p(self.library.seccomp_init(RETURN_ERRNO | errno.ENOSYS))
        for names, action in [
            (ALLOWED_CALLS.split(), ALLOW),
            (IGNORED_CALLS.split(), RETURN_ERRNO),
            (SPAWN_CALLS + SIGNAL_CALLS, NOTIFY_SUPERVISOR),
        ]:
            for name in names:
                self._add_rule(name, action)
        self._add_rule("socket", RETURN_ERRNO | errno.EACCES)
        self._add_rule("socketpair", ALLOW, (1, 0xF, socket.SOCK_STREAM))  # a datagram could be sent to any path
        self._add_rule("prlimit64", ALLOW, (0, UINT32_MASK, 0))  # its own limits only
        for name in FILE_CONTROLS.split():  # not F_SETOWN, which signals another process
            self._add_rule("fcntl", ALLOW, (1, UINT32_MASK, getattr(fcntl, name)))
        for name in ("TCGETS", "TIOCGWINSZ", "FIONREAD", "FIONBIO", "FIOCLEX", "FIONCLEX"):
            self._add_rule("ioctl", ALLOW, (1, UINT32_MASK, getattr(termios, name)))
        for name, flags_index in [("open", 1), ("openat", 2)]:  # before Linux 6.2, Landlock lets a reader truncate
            for mask, value in [(os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)]:
                self._add_rule(name, ALLOW, (flags_index, mask, value))
        with tempfile.TemporaryFile() as file:
            _check_result(self.library.seccomp_export_bpf(self.context, file.fileno()))
            file.seek(0)
            self.program = file.read()

    def get_syscall_number(self, name: str) -> int:
        """Return the number of the system call `name`, which is negative if this architecture lacks it."""
        return self.library.seccomp_syscall_resolve_name(name.encode())

    def _add_rule(self, name: str, action: int, *conditions: tuple[int, int, int]) -> None:
        """Apply `action` to the call `name` if `arguments[index] & mask == value` for each of `conditions`."""
        if (syscall_number := self.get_syscall_number(name)) >= 0:
            structures = [_Condition(index, MASKED_EQUAL, mask, value) for index, mask, value in conditions]
            array = (_Condition * len(structures))(*structures)
            _check_result(
                self.library.seccomp_rule_add_array(self.context, action, syscall_number, len(conditions), array)
            )


def _check_result(result: int) -> None:
    if result:
        raise OSError(-result, f"libseccomp: {os.strerror(-result)}")
