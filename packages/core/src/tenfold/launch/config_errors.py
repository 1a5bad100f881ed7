"""Restates the errors of Hydra and OmegaConf for users."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from tenfold.launch.compose import get_install_hint
from tenfold.utils.config_keys import describe_unknown_key
from tenfold.utils.errors import TenfoldError
from tenfold.utils.redaction import redact


@contextmanager
def translate_config_errors() -> Iterator[None]:
    """Raise `TenfoldError` in place of a config library's error, whose advice suits only its own developers."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        translated = TenfoldError(redact(_describe_error(error)))
        for note in getattr(error, "__notes__", []):
            translated.add_note(note)
        raise translated from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        group = "scale" if group.startswith("experiment/") else group  # an experiment has a file for each scale
        hint = get_install_hint(name) if group == "experiment" else ""
        return f"There is no {group} '{name}'. Choose from: {', '.join(error.options)}.{hint}"
    cause = error.__cause__ or error
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        description = describe_unknown_key(str(cause.full_key), map(str, cause.parent_node or ()))
        override = re.search(r"override '(.+?)'", str(error))
        return description.replace(f"'{cause.full_key}'", f"'{override[1]}'", 1) if override else description
    message = str(error).partition("Config search path")[0].strip()
    if isinstance(cause, OmegaConfBaseException):
        detail = f"{cause.full_key}: {str(cause).splitlines()[0]}"
        return detail if cause is error else f"{message}\n{detail}"
    return message
