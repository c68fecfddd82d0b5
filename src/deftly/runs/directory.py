"""The run directory: one format for every kind of model. Needs no torch.

Every file is written atomically, and a run is finished exactly when its weights exist.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deftly.errors import require
from deftly.files import LOCK_FILENAME, StrPath, compute_file_digest, lock_directory, read_json, write_json
from deftly.runs.manifest import FINGERPRINT as FINGERPRINT
from deftly.runs.manifest import FORMAT_VERSION, find_differences, to_json_value, validate_manifest
from deftly.runs.migrations import V1_FILE_NAMES, migrate_manifest


class RunDirectory:
    """The paths of a run's files, and access to its manifest."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "run.json"
        self.config = self.path / "config.json"
        self.weights = self.path / "weights.safetensors"
        self.checkpoint = self.path / "checkpoint" / "state.safetensors"
        self.graphs = self.path / "compiled"
        self.sources = self.path / "sources"
        self.metrics = self.path / "metrics.json"
        self.events = self.path / "tensorboard" / "events.out.tfevents.deftly"
        self.samples = self.path / "samples.json"
        self.evaluations = self.path / "evaluations"
        self.comparison = self.path / "comparison.json"
        self.tuning = self.path / "tuning.json"
        self.preview = self.path / "inputs.png"
        self.plans = self.path / "plans.png"
        self.report = self.path / "report.html"
        self.demonstrations = self.path / "demonstrations"

    @property
    def dataset_statistics(self) -> Path:
        return self._find_file("dataset_statistics.json")

    @property
    def online_training(self) -> Path:
        return self._find_file("online_training")

    def _find_file(self, name: str) -> Path:
        """Return the path of `name`, or of its version 1 name if that exists."""
        v1_path = self.path / V1_FILE_NAMES[name]
        return v1_path if v1_path.exists() else self.path / name

    @property
    def is_finished(self) -> bool:
        return self.weights.exists()

    def read_manifest(self) -> dict[str, Any]:
        """Return run.json in the current format: `version`, `kind`, `config` (the inputs) and `model`."""
        require(self.manifest.is_file(), f"{self.path} is not a deftly run: it has no run.json.")
        return validate_manifest(migrate_manifest(read_json(self.manifest), self.manifest), self.manifest)

    def write_manifest(self, kind: str, config: Any, model: Any) -> None:
        manifest = {"version": FORMAT_VERSION, "kind": kind, "config": config, "model": model}
        write_json(self.manifest, to_json_value(manifest))

    def read_finished_model(self, kind: str) -> Any:
        """Return the manifest's `model`. Raises `InputError` unless this is a finished run of `kind`."""
        manifest = self.read_manifest()
        require(manifest["kind"] == kind, f"{self.path} holds a {manifest['kind']}, not a {kind}.")
        require(self.is_finished, f"{self.path} has not finished training. Repeat its command to resume it.")
        return manifest["model"]

    def compute_weights_digest(self) -> str:
        return compute_file_digest(self.weights)

    def format_path(self, path: Path) -> str:
        """Return `path` as the manifest stores it: relative if inside the run, so that the run can be moved."""
        path = path.resolve()
        root = self.path.resolve()
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    def validate_config(self, kind: str, config: Any) -> None:
        """Raise `InputError` if the directory contains anything but the run that `config` describes."""
        if self.manifest.exists():
            manifest = self.read_manifest()
            stored = {"kind": manifest["kind"], **manifest["config"]}
            differences = "; ".join(find_differences(stored, {"kind": kind, **to_json_value(config)}))
            require(not differences, f"{self.path} holds a different run ({differences}). Choose another --out.")
        self.validate_available()

    def validate_available(self) -> None:
        """Raise `InputError` if the directory has files that are not part of a run."""
        own_prefixes = (LOCK_FILENAME, self.demonstrations.name, f".{self.manifest.name}.")
        if self.path.exists() and not self.manifest.exists():
            require(
                self.path.is_dir() and all(entry.name.startswith(own_prefixes) for entry in self.path.iterdir()),
                f"{self.path} exists and is not a deftly run. Choose another --out.",
            )

    @contextmanager
    def lock(self, kind: str, config: Any, model: Any) -> Iterator[None]:
        """Create or reopen the run, and hold its lock for the duration of the context."""
        self.validate_config(kind, config)
        lock = lock_directory(self.path)
        try:
            self.validate_config(kind, config)  # another process may have held the lock since the first check
            if not self.manifest.exists():
                self.write_manifest(kind, config, model)
            yield
        finally:
            lock.release()
