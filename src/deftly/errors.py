"""Re-exports the runtime's exceptions and checks for every layer, and adds the check for optional dependencies."""

import importlib.util

from deftly_runtime.errors import DeftlyError as DeftlyError
from deftly_runtime.errors import InputError as InputError
from deftly_runtime.errors import NonFiniteError as NonFiniteError
from deftly_runtime.errors import escape_control_characters as escape_control_characters
from deftly_runtime.errors import require as require
from deftly_runtime.errors import require_choice as require_choice
from deftly_runtime.errors import require_range as require_range

NO_DEPS_PACKAGES = {
    "pusht": "gym-pusht pymunk==6.11.1",
    "ogbench": "ogbench dm-control==1.0.41",
    "robosuite": "robosuite",
    "so101": "so101-nexus",
}
"""For each extra, the simulator packages whose declared dependencies pip cannot install."""


def require_extra(module: str, extra: str) -> None:
    """Raise `InputError`, with the command that installs `extra`, unless `module` is installed."""
    command = f"pip install '.[{extra}]'"
    if extra in NO_DEPS_PACKAGES:
        command += f" && pip install --no-deps {NO_DEPS_PACKAGES[extra]}"
    require(importlib.util.find_spec(module), f"This needs the extra {extra!r}. In deftly's checkout, run: {command}")
