"""The `pytest11` entry point. The plugin is graph_liveness/pytest_plugin.py."""

import runpy
from pathlib import Path


# By its path, since importing its package would import torch into every pytest run.
_plugin = runpy.run_path(str(Path(__file__).parent / "graph_liveness/pytest_plugin.py"))
pytest_addoption = _plugin["pytest_addoption"]
pytest_configure = _plugin["pytest_configure"]
