"""The light runtime's public names, which `deftly` exports too."""

from deftly_runtime import Controller as Controller
from deftly_runtime import Guard as Guard
from deftly_runtime import Policy as Policy
from deftly_runtime import Trials as Trials
from deftly_runtime import connect as connect
from deftly_runtime import dry_run as dry_run
