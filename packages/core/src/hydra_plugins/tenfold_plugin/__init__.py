"""Hydra finds plugins only in this namespace."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class PaperConfigs(SearchPathPlugin):
    """Adds each installed paper's config groups, and leaves other Hydra programs alone."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        import sys

        compose = sys.modules.get("tenfold.launch.compose")
        if compose and compose.is_tenfold_search_path(search_path):
            for directory in compose.find_config_directories()[1:]:
                search_path.append(directory.parent.name, f"file://{directory}")
