"""The one way in which an import runs a program: for the output of a `$(…)`, with the kernel letting it only read."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import resource
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from launcher.config.envfile import MAX_FILE_BYTES

TIMEOUT = 10
# Every other system call fails, so there is no writing, renaming, signalling, connecting or leaving the process group.
_ALLOWED = """
read readv pread64 write writev lseek close close_range dup dup2 dup3 pipe pipe2 fadvise64 getdents getdents64
stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getcwd chdir fchdir
brk mmap munmap mremap mprotect madvise futex rseq set_tid_address set_robust_list arch_prctl getrandom umask
execve clone clone3 fork vfork wait4 waitid exit exit_group rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack
poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 nanosleep clock_nanosleep
getpid getppid gettid getpgrp getuid geteuid getgid getegid getresuid getresgid getgroups getrlimit getrusage uname
sysinfo times time gettimeofday clock_gettime clock_getres sched_getaffinity sched_yield
bind getsockname setsockopt getsockopt sendto sendmsg recvfrom recvmsg
"""
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# The numbers are from seccomp.h.
_ALLOW, _REFUSE, _AT_MOST, _EQUAL, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | errno.EACCES, 3, 4, 7
_CAPABILITY_VERSION = 0x20080522
# Calls that pass only with certain arguments, each as (position, comparison, operand, operand).
_RESTRICTED = [
    ("open", [(1, _MASKED_EQUAL, _WRITING, 0)]),
    ("openat", [(2, _MASKED_EQUAL, _WRITING, 0)]),
    ("prlimit64", [(2, _EQUAL, 0, 0)]),
    ("fcntl", [(1, _AT_MOST, fcntl.F_SETFL, 0)]),
    ("fcntl", [(1, _EQUAL, fcntl.F_DUPFD_CLOEXEC, 0)]),
    # `hostname -I` and `ip addr` ask the kernel this way. Without capabilities, asking is all that it is good for.
    ("socket", [(0, _EQUAL, socket.AF_NETLINK, 0), (2, _EQUAL, socket.NETLINK_ROUTE, 0)]),
]


class _Comparison(ctypes.Structure):
    _fields_ = (("position", ctypes.c_uint), ("kind", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


@functools.cache
def _filter() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_REFUSE))
    for name, conditions in (*((name, []) for name in _ALLOWED.split()), *_RESTRICTED):
        tests = [_Comparison(*condition) for condition in conditions]
        number = library.seccomp_syscall_resolve_name(name.encode())
        # A rule that cannot be added, such as for a call that this processor lacks, leaves that call refused.
        library.seccomp_rule_add_array(rules, _ALLOW, number, len(tests), (_Comparison * len(tests))(*tests))
    return library, rules


def _confine(library: ctypes.CDLL, rules: ctypes.c_void_p) -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    if library.capset(header, nothing) or library.seccomp_load(rules):
        raise OSError("cannot confine")


def run(argv: Sequence[str], stdin: str, folder: str, env: Mapping[str, str]) -> tuple[int, str] | None:
    """Return its exit status and output, or None if it complained, did not end, or could not be confined."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaints:
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=output, stderr=complaints, cwd=folder, env=env,
                start_new_session=True, preexec_fn=functools.partial(_confine, *_filter()),
            )  # fmt: skip
        except (OSError, subprocess.SubprocessError):
            return None
        with process:
            try:
                process.communicate(stdin.encode(), TIMEOUT)
            except subprocess.TimeoutExpired:
                return None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode < 0 or (process.returncode and complaints.tell()):
            return None
        output.seek(0)
        return process.returncode, output.read().decode(errors="replace")
