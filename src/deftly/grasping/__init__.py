"""6-DoF grasps for a parallel gripper, by diffusion on SO(3)×R³. Requires the extra `grasping`."""

from deftly.errors import require_extra

for _module in ("numba", "scipy", "trimesh"):
    require_extra(_module, "grasping")

from deftly.grasping.completer_training import train_completer as train_completer  # noqa: E402
from deftly.grasping.completion import Completer as Completer  # noqa: E402
from deftly.grasping.grasper import Grasper as Grasper  # noqa: E402
from deftly.grasping.grasper import Grasps as Grasps  # noqa: E402
from deftly.grasping.gripper import Gripper as Gripper  # noqa: E402
from deftly.grasping.training import train_grasper as train_grasper  # noqa: E402
