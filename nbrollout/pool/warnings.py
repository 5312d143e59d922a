"""The warnings that a pool gives once in the notebook: about its data, and about calls that may surprise."""

from collections.abc import Collection, Mapping

from nbrollout.errors import warn


class PoolWarnings:
    """Remembers which warnings a pool has given. `statistics_wrappers` is from `running_statistics.find_wrappers`."""

    def __init__(self, statistics_wrappers: Collection[tuple[str, bool]]) -> None:
        self._wrappers = statistics_wrappers
        self._warned: set[str] = set()
        self.plain_calls: set[str] = set()
        """The methods that `call` gave arguments to, and that `call_everywhere` has not called since."""

    def warn_once(self, texts: Mapping[str, str]) -> None:
        """`texts` maps topics to warnings. Only the first warning on each topic is given."""
        for topic, text in texts.items():
            if topic not in self._warned:
                self._warned.add(topic)
                warn(text)

    def before_episodes(self, *, ignores_deterministic: bool) -> None:
        """Warns of anything that would make `episodes` or `evaluate` differ from what the user expects."""
        if self._wrappers:
            self.warn_once({"statistics": " ".join(filter(None, map(self._about_statistics, (False, True))))})
        if names := sorted(name for name in self.plain_calls if f"call {name}" not in self._warned):
            self._warned.update(f"call {name}" for name in names)
            warn(
                f"pool.call ran {' and '.join(names)} only in collect's envs, and episodes and evaluate play on other "
                f"copies. If that changes the env, use pool.call_everywhere({names[0]!r}, ...)."
            )
        if ignores_deterministic:
            text = (
                "deterministic=True has no effect here: it takes a head's likeliest action, and this policy is a "
                "function or None. Use a head such as nbr.Categorical(net), or a function that doesn't sample."
            )
            self.warn_once({"deterministic": text})

    def _about_statistics(self, of_rewards: bool) -> str:
        names = " and ".join(sorted(name for name, for_rewards in self._wrappers if for_rewards == of_rewards))
        if of_rewards:
            effect = "returns are scaled, and can't be compared. Leave it out: ppo has scale_rewards=True for this."
        else:
            effect = (
                "an episode depends on those before it. Leave it out, and give the head normalize=nbr.RunningNorm()."
            )
        return names and f"{names} keeps statistics across resets, separately in each copy of the env, so {effect}"
