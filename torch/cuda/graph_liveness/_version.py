# pyproject.toml and the scripts that build a patched torch read this line too.
__version__ = "0.2.0"
