"""Collision-free, time-parameterized trajectories for a serial arm. Requires the extra `planning`."""

from deftly.errors import require_extra

for _module in ("numba", "scipy", "trimesh", "yaml"):
    require_extra(_module, "planning")

from deftly.planning.moveit import load_problem as load_problem  # noqa: E402
from deftly.planning.picking import Pick as Pick  # noqa: E402
from deftly.planning.picking import plan_pick as plan_pick  # noqa: E402
from deftly.planning.planner import Plan as Plan  # noqa: E402
from deftly.planning.planner import Planner as Planner  # noqa: E402
from deftly.planning.refinement import Cost as Cost  # noqa: E402
from deftly.planning.refinement import upright as upright  # noqa: E402
from deftly.planning.scenes import Pose as Pose  # noqa: E402
from deftly.planning.scenes import Problem as Problem  # noqa: E402
from deftly.planning.scenes import box as box  # noqa: E402
from deftly.planning.scenes import cloud as cloud  # noqa: E402
from deftly.planning.scenes import cylinder as cylinder  # noqa: E402
from deftly.planning.scenes import sphere as sphere  # noqa: E402
from deftly.planning.training import train_planner as train_planner  # noqa: E402
from deftly.planning.urdf import load_robot as load_robot  # noqa: E402
