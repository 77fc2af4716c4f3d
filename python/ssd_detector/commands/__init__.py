"""One module per command, each with a dataclass ``Options`` and ``run(options) -> exit status``."""
