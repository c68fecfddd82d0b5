"""Samples several chunks, and executes the one that a critic values most."""

from collections.abc import Sequence

from torch import Tensor

from deftly.policies.base import Observation, PolicyModel
from deftly.policies.candidates import select_best
from deftly.policies.critics import Critic
from deftly.policies.denoising import Guide, correct_actions, repeat_batch
from deftly.policies.diffuser import DiffuserPolicy
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.wrapper_configs import BestOfNConfig


def build_q_function(policy: DiffusionPolicy) -> Critic:
    """Return a critic of the features and the executed part of a chunk, which thus counts as one action."""
    return Critic(policy.feature_dim + policy.spec.n_executed * policy.features.generated_dim)


def get_executed_chunk(policy: DiffusionPolicy, chunk: Tensor, state: Tensor) -> Tensor:
    """Return the executed steps of a normalized `chunk`, clamped as the robot would receive them."""
    return policy.encode_actions(policy.decode_actions(chunk, state), state)[:, : policy.spec.n_executed]


class BestOfNPolicy(PolicyModel):
    """Its noise is ``(candidates, B, ...)``. A Diffuser has its own value model; any other base gets a Q-function."""

    no_density_reason = "selecting the best of several samples has no closed-form density"

    def __init__(self, config: BestOfNConfig) -> None:
        super().__init__(config)
        base = config.base.build_module()
        assert isinstance(base, DiffusionPolicy)
        self.base = base
        self.critic = None if isinstance(base, DiffuserPolicy) else build_q_function(base)
        self.candidate_count = config.candidates

    def score_candidates(self, features: Tensor, samples: Tensor, state: Tensor) -> Tensor:
        """Return the value ``(B,)`` of each of `samples`."""
        if isinstance(self.base, DiffuserPolicy):
            return self.base.score_plans(features, samples)
        assert self.critic is not None
        return self.critic(features, get_executed_chunk(self.base, samples, state)).amin(0)

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        count = self.candidate_count
        inputs = self.base.prepare_inputs(observation)
        features = self.base.encode_inputs(inputs)
        repeated_features = repeat_batch(features, count)
        repeated_state = repeat_batch(inputs.state, count)
        problem = self.base.build_problem(repeated_features, repeated_state)
        samples = problem.sample(noise.flatten(0, 1), [guide.repeat_batch(count) for guide in guides])
        scores = self.score_candidates(repeated_features, samples, repeated_state)
        best = select_best(samples.unflatten(0, (count, -1)), scores.unflatten(0, (count, -1)), guides)
        codec = self.base.build_codec(features, inputs.state)
        return correct_actions(codec.decode(best), codec, guides)
