"""The allowed values of each of the learners' settings, which `Run.check` looks up in the notebook."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nbrollout import validation


def _positive(name: str, value: Any, most: float = float("inf")) -> None:
    if validation.number(name, value, least=0, most=most) == 0:
        raise ValueError(f"{name} must be more than 0.")


def _critics(name: str, value: Any) -> None:
    def fits(model: Any) -> bool:
        takes_one_input = hasattr(model, "inputs") and len(model.inputs) < 2
        return hasattr(model, "stateless_call") and model.built and not takes_one_input

    if not (isinstance(value, list | tuple) and value and all(map(fits, value))):
        raise TypeError(
            f"{name} must be a list of built Keras models from [observations, actions] to a value, such as "
            f"make_critic(pool, with_actions=True) gives; not {value!r:.80}."
        )


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: value is None or check(name, value)


_KINDS: dict[Callable[[str, Any], Any], str] = {
    validation.count: "generations total_steps episodes epochs batch_size minibatch_size buffer_size n_step "
    "cg_steps line_search_steps sequence_length",
    _optional(partial(validation.count, least=0)): "learning_starts",
    partial(validation.count, least=2, most=100_000): "population",
    _optional(validation.count): "max_steps",
    _positive: "init_std learning_rate clip_range max_grad_norm updates_per_step max_kl",
    partial(_positive, most=1): "elite_fraction tau exploration_fraction",
    partial(validation.number, least=0): "extra_std entropy_coef value_coef damping",
    partial(validation.number, least=0, most=1): "gamma lam initial_epsilon final_epsilon",
    _optional(validation.number): "target_entropy",
    _optional(_positive): "target_kl",
    _optional(_critics): "critics",
}
CHECKS = {name: check for check, names in _KINDS.items() for name in names.split()}
