"""Distills any policy into one that samples in one step."""

from dataclasses import replace
from typing import TYPE_CHECKING

from deftly.algorithms.config import DistillConfig
from deftly.algorithms.run_writer import RunWriter
from deftly.algorithms.training_plan import relabel_actions, resolve_diffusion
from deftly.data.formats import DataSource
from deftly.data.selectors import Selector
from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.errors import require
from deftly.features.config import FeatureConfig, HorizonConfig, HorizonSpec, InputConfig, SensorConfig
from deftly.features.demonstrations import Demonstrations
from deftly.features.resolution import resolve_features
from deftly.features.sensors import resolve_sensors
from deftly.features.statistics import compute_dataset_statistics
from deftly.files import require_outside
from deftly.inference.provenance import SelectedData, describe_source, select_policy_data
from deftly.inference.source import PolicySource
from deftly.models.backbones.config import NetworkConfig
from deftly.options import flatten_options
from deftly.policies.config import DiffusionPolicyConfig, PolicyConfig, ResolvedPolicyConfig
from deftly.policies.external_configs import LeRobotPolicyConfig
from deftly.training.config import TrainingConfig
from deftly.transforms.feature_spec import FeatureSpec

if TYPE_CHECKING:
    from deftly.features.windows import DemonstrationWindows
    from deftly.training.interfaces import Algorithm

TEACHER_SAMPLES = 30_000
SLOW_TEACHER_SAMPLES = 4000


def distill_policy(source: PolicySource, data: DataSource | None, config: DistillConfig, writer: RunWriter) -> None:
    """Start, resume or complete the student's run. The teacher is only read."""
    run = writer.run
    require_outside(run.path, [source.path], "the teacher")
    method = config.distillation.method
    teacher = source.policy
    follows_ode = isinstance(teacher, DiffusionPolicyConfig) and _has_ode(teacher)
    if isinstance(teacher, DiffusionPolicyConfig) and follows_ode:
        require(
            config.distillation.teacher_samples is None, "--teacher-samples is for a teacher that has no single ODE."
        )
        if teacher.sampling_plan.is_stochastic:  # a student can imitate only a function of the first noise
            teacher = teacher.with_options({"sampler": "euler", "eta": 0})
            source = source.with_policy(teacher)
        student = _configure_ode_student(teacher, method)
        plan = teacher.sampling_plan
        note = f"Distilled ({method}) from {plan.steps} {plan.sampler} steps to one."
    else:
        _validate_sample_teacher(teacher, method)
        note = "Distilled to one step, from the teacher's samples."
    selected = select_policy_data(
        source.path, source.run, source.config, data, "Distilling needs the teacher's", "--data"
    )
    require_outside(run.path, selected.dataset.paths, "the dataset")
    features = teacher.get_features()
    demos = selected.demos
    if selected.inputs is not None:  # with the copies that the task's symmetries give
        demos = resolve_features(selected.dataset, demos, selected.inputs, features.sensors)[1]
    if follows_ode:
        demos = relabel_actions(demos, student)
    else:
        student = _configure_sample_student(source, selected)
    default_batch_size = (
        selected.batch_size or 64 if features.has_visual_sensors else TrainingConfig().get_steps_and_batch_size()[1]
    )
    training = config.training.with_defaults(TrainingConfig().get_steps_and_batch_size()[0], default_batch_size)

    def write_weights(model: ResolvedPolicyConfig) -> None:
        from deftly.models.initialization import seed_initialization

        with seed_initialization(training.seed):
            if follows_ode:
                algorithm, dataset = _build_ode_distillation(source, model.policy, demos)
            else:
                algorithm, dataset = _build_sample_distillation(source, model.policy, demos, config)
        writer.fit_algorithm(algorithm, dataset, training)

    manifest_config = {"command": "distill", "options": flatten_options(replace(config, training=training))}
    manifest_config |= (
        describe_source(source.compute_digest(), teacher, teacher.get_options()) | selected.manifest_entries
    )
    data_paths = tuple(map(run.format_path, selected.dataset.paths)) if selected.inputs else ()
    episode_hashes = tuple(dict.fromkeys([*source.config.episode_hashes, *selected.demos.compute_episode_hashes()]))
    model = replace(source.config, policy=student, notes=(*source.config.notes, note), data_paths=data_paths)
    writer.complete_run(
        manifest_config,
        model if selected.inputs or not source.config.episode_hashes else replace(model, episode_hashes=episode_hashes),
        write_weights,
        lambda model: (
            source.load_statistics() or compute_dataset_statistics(selected.demos, model.policy.get_features())
        ),
        demos=selected.demos,
        notes=[note],
    )


def _has_ode(teacher: DiffusionPolicyConfig) -> bool:
    """Whether the teacher takes several steps through a Euclidean space, which a student can learn to jump over."""
    diffusion = teacher.diffusion
    return not (teacher.features.uses_so3 or diffusion.distilled or diffusion.process_spec.has_fixed_steps)


def _validate_sample_teacher(teacher: PolicyConfig, method: str) -> None:
    is_one_step = isinstance(teacher, DiffusionPolicyConfig) and teacher.sampling_plan.steps == 1
    require(not is_one_step, "This policy already samples in one step, so there is no step to remove.")
    require(
        method == "direct",
        f"The method {method} follows the ODE of a single diffusion model, which this policy is not. Use direct.",
    )


def _configure_ode_student(teacher: DiffusionPolicyConfig, method: str) -> DiffusionPolicyConfig:
    require(
        method == "direct" or (teacher.diffusion.has_score and not teacher.algorithm),
        f"The method {method} needs the score of the training data, which "
        f"{teacher.algorithm or teacher.diffusion.label} does not give. The only method is direct.",
    )
    # Predicted noise says nothing of the sample at the start of the path, which is all that a student uses.
    prediction = teacher.diffusion.get_prediction().replace("noise", "velocity")
    return replace(
        teacher,
        diffusion=replace(teacher.diffusion, prediction=prediction, distilled=method),
        sampling=SamplingConfig(noise_scale=teacher.sampling_plan.noise_scale),
    )


def _resolve_student_features(source: PolicySource, selected: SelectedData, horizons: HorizonSpec) -> FeatureSpec:
    """Return the teacher's features if deftly resolved them. Otherwise resolve them now, as `train` would."""
    features = source.policy.get_features()
    is_native = all(isinstance(leaf, DiffusionPolicyConfig) for leaf in source.policy.list_leaves())
    if not is_native or any(sensor.input_kind == "raw" for sensor in features.sensors):
        sensors = [sensor for sensor in features.sensors if not sensor.is_goal]
        selectors = [
            Selector(sensor.name, sensor.key, () if sensor.input_kind == "text" else sensor.shape) for sensor in sensors
        ]
        goals = [
            other.name for sensor in features.sensors if sensor.is_goal for other in sensors if other.key == sensor.key
        ]
        config = InputConfig(
            FeatureConfig(rate=features.rate),
            SensorConfig(goal=goals[0] if goals else None),
            HorizonConfig(horizons.n_obs),
        )
        resolved_sensors = resolve_sensors(selected.demos.source, selectors, config.sensors)
        features = resolve_features(selected.dataset, selected.demos, config, resolved_sensors)[0]
    return replace(features, actions=source.get_declared_actions(), kinds_declared=True, uses_so3=False)


def _configure_sample_student(source: PolicySource, selected: SelectedData) -> DiffusionPolicyConfig:
    spec = source.policy.get_spec()
    horizons = HorizonSpec(spec.n_obs, spec.horizon, spec.n_executed)
    features = _resolve_student_features(source, selected, horizons)
    network = NetworkConfig().resolve_network()
    diffusion = resolve_diffusion(DiffusionConfig(), network, spec.horizon * features.generated_dim)
    return DiffusionPolicyConfig(features, horizons, network, replace(diffusion, distilled="direct"), SamplingConfig())


def _build_ode_distillation(
    source: PolicySource, student: PolicyConfig, demos: Demonstrations
) -> tuple["Algorithm", "DemonstrationWindows"]:
    from deftly.algorithms.distillation import Distillation
    from deftly.features.windows import DemonstrationWindows

    spec = student.get_spec()
    algorithm = Distillation(student.build_module(), source.load_model(raw_inputs=False))  # type: ignore[arg-type]
    return algorithm, DemonstrationWindows(demos, student.get_features(), spec.n_obs, spec.horizon)


def _build_sample_distillation(
    source: PolicySource, student: PolicyConfig, demos: Demonstrations, config: DistillConfig
) -> tuple["Algorithm", "DemonstrationWindows"]:
    from deftly.algorithms.distillation import SampleDistillation
    from deftly.algorithms.teacher_samples import TeacherSampleDataset

    is_slow = student.get_features().has_visual_sensors or any(
        isinstance(leaf, LeRobotPolicyConfig) for leaf in source.policy.list_leaves()
    )
    sample_count = config.distillation.teacher_samples or (SLOW_TEACHER_SAMPLES if is_slow else TEACHER_SAMPLES)
    sample_count = min(
        sample_count, config.training.get_steps_and_batch_size()[0] * config.training.get_steps_and_batch_size()[1]
    )
    dataset = TeacherSampleDataset(demos, student.get_features(), source, sample_count, config.training.seed)
    algorithm = SampleDistillation(student.build_module())  # type: ignore[arg-type]
    algorithm.fit_statistics(dataset)
    return algorithm, dataset
