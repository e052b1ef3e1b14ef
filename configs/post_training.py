"""The knobs of DPO, GRPO and distillation. Each goes before a language model in a class's bases."""

from typing import Annotated, Any, ClassVar, Literal

import fiddle as fdl

from ..registry import get_model
from ..trainer.config.build import build
from ..trainer.config.knobs import Role
from ..trainer.config.values import Count, NonNegative, Positive, Range
from ..trainer.core.errors import UserError, unknown
from ..trainer.data.text import answers
from ..trainer.data.text.pairs import Pairs
from ..trainer.data.text.rollout_prompts import RolloutPrompts
from ..trainer.hub import assets, vocabulary
from ..trainer.job.companions import REWARD_MODEL
from ..trainer.loops import rewards
from ..trainer.tasks.distillation import Distillation
from ..trainer.tasks.policy_gradient import GroupPolicyGradient, SampledDistribution
from ..trainer.tasks.preference import DirectPreference
from .language_model import LanguageModel


class WithObjective(LanguageModel):
    """The loss is that of `objective`."""

    pretrained_kinds: ClassVar[tuple[str, ...]] = ("a decoder",)

    def objective(self) -> fdl.Config:
        """The config of a `meshloop.objectives.Objective`."""
        raise NotImplementedError

    def task(self) -> fdl.Config:
        self._require_unset("z_loss", "balance_loss_weight")
        return fdl.copy_with(super().task(), objective=self.objective())

    def _require_unset(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(LanguageModel, name):
                raise UserError(f"{name} has no effect in {self.qualified_name()}.")

    @property
    def _real_vocab_size(self) -> fdl.Config:
        return fdl.Config(vocabulary.real_size, self.tokenizer_config(), self._fitted_arch)


class Grouped(WithObjective):
    """Each row of data is one example. `batch_size` counts those, however they are packed."""

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        self._require_unset("token_dtype")
        config = super().text_dataset(name, knob, is_training)
        del config.vocab_size, config.token_dtype
        return config

    def datasets(self) -> list[fdl.Config]:
        """With nothing to train on, the pretrained model itself is evaluated."""
        training, *others = super().datasets()
        return others if others and not self.train_files else [training, *others]


class PreferenceTuning(Grouped):
    """DPO, on rows with a prompt, a chosen answer and a rejected one."""

    dpo_beta: Positive = 0.1
    """Scales the rewards. The higher it is, the nearer the model stays to its reference."""
    dpo_loss: Literal["sigmoid", "length_normalized", "ipo"] = "sigmoid"
    """The last two compare the mean log-probabilities of the answers' tokens, not the sums."""

    def objective(self) -> fdl.Config:
        return fdl.Config(DirectPreference, beta=self.dpo_beta, loss=self.dpo_loss)

    def task(self) -> fdl.Config:
        task = super().task()
        task.stores_reference = not task.learner.train_only
        return task

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        config = super().text_dataset(name, knob, is_training)
        fdl.update_callable(config, Pairs)
        return config


class RewardTuning(Grouped):
    """GRPO, on rows with a prompt. `reward` and each method `reward_NAME` reward an answer."""

    group_size: Annotated[int, Range(2, 1024)] = 8
    """Answers to each prompt, which are compared with each other."""
    kl_weight: NonNegative = 0.0
    """The weight of the divergence from the model that the job began with."""
    clip_low: Annotated[float, Range(0, 1)] = 0.2
    """A token is pushed down no further once its probability has fallen by this share."""
    clip_high: NonNegative = 0.2
    """A token is pushed up no further once its probability has risen by this share."""
    updates_per_rollout: Annotated[Count, Range(1, 64)] = 1
    """How many updates a step makes on its answers."""
    advantage_scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation of rewards the advantages are divided by."""
    loss_normalization: Literal["token", "sequence", "constant"] = "token"
    """A mean over tokens (DAPO), over answers' means (GRPO), or by `max_new_tokens` (Dr. GRPO)."""
    skip_truncated: bool = False
    """Leaves answers that `max_new_tokens` cut off out of the loss."""
    reward_weights: dict[str, float] = {}
    """By name: `main` for `reward`, NAME for `reward_NAME` and `model` for `reward_model`."""
    reward_model: Annotated[str | None, Role.FOLDER] = None
    """A sequence classifier with one output, which is a further reward."""

    method_prefixes: ClassVar[tuple[str, ...]] = ("reward_",)

    def reward(self, row: dict[str, Any], text: str) -> float | None:
        """None where it does not apply. By default, whether the answer matches `reference`."""
        if "reference" not in row:
            return None
        return float(answers.graded(text, row["reference"], self.answer_pattern)["exact_match"])

    def rewards(self) -> dict[str, rewards.Reward]:
        answers.check_pattern(self.answer_pattern, references=1)
        functions = {"main": self.reward} | {
            name.removeprefix("reward_"): getattr(self, name)
            for name in dir(type(self))
            if name.startswith("reward_") and callable(getattr(self, name))
        }
        named: dict[str, Any] = functions | ({rewards.MODEL: None} if self.reward_model else {})
        for name in self.reward_weights.keys() - named.keys():
            raise unknown("reward in reward_weights", name, named)
        return {n: rewards.Reward(f, self.reward_weights.get(n, 1.0)) for n, f in named.items()}

    def companions(self) -> dict[str, Any]:
        if not self.reward_model:
            return {}
        model: Any = get_model("hf.RewardModel")(pretrained=self.reward_model, dtype=self.dtype)
        if len(build(model.weights()).own_labels) != 1:
            raise UserError(
                f"reward_model must be a sequence classifier with one output, and "
                f"{self.reward_model} is not. hf.RewardModel trains one."
            )
        return {REWARD_MODEL: model}

    def objective(self) -> fdl.Config:
        cuts = ("temperature", "top_k", "top_p", "min_p", "banned_tokens")
        own = ("clip_low", "clip_high", "kl_weight", "advantage_scale", "loss_normalization")
        distribution = fdl.Config(
            SampledDistribution,
            vocab_size=self._real_vocab_size,
            **{name: getattr(self, name) for name in cuts},
        )
        return fdl.Config(
            GroupPolicyGradient,
            distribution=distribution,
            updates=self.updates_per_rollout,
            **{name: getattr(self, name) for name in own},
        )

    def text_dataset(self, name: str, knob: str, is_training: bool = False) -> fdl.Config:
        config = super().text_dataset(name, knob, is_training)
        fdl.update_callable(config, RolloutPrompts)
        config.group_size, config.max_new_tokens = self.group_size, self.max_new_tokens
        config.skips_truncated = self.skip_truncated
        is_default = type(self).reward is RewardTuning.reward
        config.needs_references = is_default and len(self.rewards()) == 1
        return config


class Distilling(WithObjective):
    """Learns the distribution that `teacher` gives each scored token."""

    teacher: Annotated[str | None, Role.RUN, Role.FOLDER] = None
    """A hub name or a folder, with a model that has the same vocabulary."""
    distill_temperature: Positive = 1.0
    """Divides the logits of both models."""
    distill_reverse_share: Annotated[float, Range(0, 1)] = 0.0
    """0 is the forward KL divergence, 1 the reverse, and 0.5 the Jensen-Shannon divergence."""
    text_loss_weight: Annotated[float, Range(0, 1)] = 0.0
    """The share of the loss that is cross-entropy with the text itself."""

    def objective(self) -> fdl.Config:
        return fdl.Config(
            Distillation,
            vocab_size=self._real_vocab_size,
            temperature=self.distill_temperature,
            reverse_share=self.distill_reverse_share,
            text_loss_weight=self.text_loss_weight,
        )

    def companions(self) -> dict[str, Any]:
        if not self.teacher:
            raise UserError("Name the teacher, as in --fdl.teacher=openai-community/gpt2.")
        teacher: Any = get_model("hf.Pretrained")(pretrained=self.teacher, dtype=self.dtype)
        if teacher._kind != "a decoder":
            raise UserError(
                f"The teacher must be a decoder, and {self.teacher} is {teacher._kind}."
            )
        tokenizers = build([self.tokenizer_config(), teacher.tokenizer_config()])
        ours, theirs = build([self._fitted_arch, teacher._fitted_arch])
        vocabulary.require_same(self.teacher, tokenizers, [ours.vocab_size, theirs.vocab_size])
        if not theirs.rope and assets.window_length(ours, self.seq_len) > theirs.context:
            raise UserError(f"The teacher has {theirs.context} positions. Lower seq_len to that.")
        return {"teacher": teacher}
