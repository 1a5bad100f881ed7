"""Confinement on macOS, through Seatbelt. A program there cannot start processes, and has no memory limit."""

import ctypes
import json
import os

from tenfold.sandbox import paths

PROFILE = """
(version 1)
(deny default)
(allow signal (target self))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.") (sysctl-name-prefix "kern.os"))
(allow file-read-metadata)
(allow file-read* file-map-executable {readable})
(allow file-read* file-write* (subpath {scratch}) (literal "/dev/null"))
"""


def _quote_path(path: object) -> str:
    return json.dumps(str(path), ensure_ascii=False)


class Confinement:
    """A Seatbelt profile, prepared in the server and applied in each child."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("/usr/lib/libSystem.dylib")
        self.readable_filters = " ".join(f"(subpath {_quote_path(path)})" for path in paths.list_readable_paths())

    def enter(self, scratch_directory: str, streams: list[int]) -> list[int]:
        """Confine this process irreversibly. Seatbelt needs no supervisor, so no descriptor is returned."""
        profile = PROFILE.format(
            readable=self.readable_filters, scratch=_quote_path(os.path.realpath(scratch_directory))
        )
        error = ctypes.c_char_p()
        if self.library.sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(error)):
            raise OSError(f"Seatbelt refused the profile: {error.value!r}")
        return []
