"""Refuses a subclass of a policy whose own methods the workers would not run."""

from nbrollout.policy.heads.definition import built_in_class

_NOT_CALLED = ("__call__", "distribution", "log_prob", "entropy", "value", "action_values", "get_flat", "set_flat")
"""Workers, saved policies and exports have their own form of each of these, made from the network and the settings."""


def refuse_overrides(policy: object) -> None:
    built_in = built_in_class(policy)
    for name in _NOT_CALLED:
        stock = _defined_in(built_in, name)
        is_replaced = name in vars(policy) or _defined_in(type(policy), name) is not stock
        if is_replaced and (stock is not None or name == "__call__"):
            raise TypeError(
                f"This {type(policy).__name__} replaces {name}, which workers and saved policies would ignore: they "
                f"run nbr.{built_in.__name__}'s own arithmetic. Put the change in the network; or, to choose actions "
                "with your own code, give the pool a function, such as lambda observations: policy(observations)."
            )


def _defined_in(cls: type, name: str) -> object:
    return next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), None)
