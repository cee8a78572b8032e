"""Until _load.py has the new name."""

from ._describe import restorer_for

Restorer = restorer_for
