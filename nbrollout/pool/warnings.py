"""The warnings that a pool gives once in the notebook: about its data, and about calls that may surprise."""

from collections.abc import Mapping

from nbrollout.errors import warn


class PoolWarnings:
    """Remembers which warnings a pool has given."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self.local_calls: set[str] = set()
        """Methods that `call` ran with arguments, and that may have changed the envs in a way that no copy gets."""

    def warn_once(self, texts: Mapping[str, str]) -> None:
        """`texts` maps topics to warnings. Only the first warning on each topic is given."""
        for topic, text in texts.items():
            if topic not in self._warned:
                self._warned.add(topic)
                warn(text)

    def before_episodes(self) -> None:
        for name in sorted(self.local_calls):
            text = (
                f"pool.call ran {name} only in collect's envs, since it didn't just change their settings. "
                f"If it changes the task, use pool.call_everywhere({name!r}, ...), so that episodes get it too."
            )
            self.warn_once({f"call {name}": text})
