"""The paths that a confined program may read: Python, its libraries and the system's, but no user files."""

import site
import sys
import sysconfig
from pathlib import Path

SYSTEM_PATHS = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /usr/share /sys/devices/system/cpu
    /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us /sys/fs/cgroup/cpu/cpu.cfs_period_us
    /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/fonts /etc/ssl/certs /proc/cpuinfo /proc/meminfo
    /dev/random /dev/urandom /dev/zero /System/Library /Library/Fonts /opt/homebrew/Cellar /private/var/db/timezone
"""


def list_readable_paths() -> list[Path]:
    """Return the allowed paths that exist on this machine, with symbolic links resolved."""
    # Never an entire prefix: a virtual environment may be rooted in the project's directory.
    python_paths = [
        f"{prefix}/{name}" for prefix in {sys.prefix, sys.base_prefix} for name in ("bin", "lib", "pyvenv.cfg")
    ]
    libraries = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages()]
    libraries += filter(None, (sysconfig.get_config_var("TZPATH") or "").split(":"))  # for zoneinfo
    return sorted(
        {path.resolve() for path in map(Path, [*SYSTEM_PATHS.split(), *libraries, *python_paths]) if path.exists()}
    )
