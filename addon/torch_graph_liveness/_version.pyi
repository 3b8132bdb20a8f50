# CMakeLists.txt installs graph_liveness/_version.py here too, since importing that package imports torch.
__version__: str
