"""One module a suite, each with a SUITE. They are listed without being imported, so that --help needs no torch."""

import pkgutil

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))
