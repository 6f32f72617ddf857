"""The store object, with the calls that only ask the master."""

import kvferry

from .._missing import RefusesLeftOut
from ..engine import _text
from ._codes import code_of, codes_of, log_first_error
from ._descriptors import Descriptor, ReplicaDescriptor
from ._put_sessions import PutSessions
from ._puts import Key, Keys
from ._ranges import Ranges
from ._segments import Segments
from ._tensors import Tensors


class MooncakeDistributedStore(Tensors, Ranges, PutSessions, Segments, RefusesLeftOut):
    """Failures are negative return values, and their causes are logged. Threads may share one."""

    def is_exist(self, key: Key, /) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Keys) -> list[int]:
        """A 1 holds for the master's lease."""
        return self._look_up(keys, leases=True)

    def probe_key(self, key: Key) -> int:
        return self.batch_probe_key([key])[0]

    def batch_probe_key(
        self, keys: Keys, policy: str = "none", candidate_size: int = 1
    ) -> list[int]:
        """Leases nothing, or with "LastHitOnly" the last whole run of `candidate_size` keys."""
        if policy not in ("none", "LastHitOnly") or candidate_size < 1:
            raise ValueError(
                'policy must be "none" or "LastHitOnly", and candidate_size at least 1'
            )
        answers = self._look_up(keys, leases=False)
        if policy == "LastHitOnly":
            for start in reversed(range(0, len(keys) - candidate_size + 1, candidate_size)):
                run, whole = slice(start, start + candidate_size), [1] * candidate_size
                if answers[run] == whole:
                    # A key may have gone since, so the answer that comes with the lease counts.
                    answers[run] = self._look_up(keys[run], leases=True)
                    if answers[run] == whole:
                        break
        return answers

    def _look_up(self, keys: Keys, leases: bool) -> list[int]:
        try:
            answers, has_failures = self._joined.store.look_up(keys, leases)
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)
        return codes_of(answers) if has_failures else answers

    def get_size(self, key: Key, /) -> int:
        try:
            [found] = self._joined.store.describe([key])
        except kvferry.Error as error:
            return code_of(error)
        return found[0] if isinstance(found, tuple) else codes_of([found])[0]

    def get_replica_desc(self, key: Key) -> list[ReplicaDescriptor]:
        return self.batch_get_replica_desc([key]).get(key, [])

    def batch_get_replica_desc(self, keys: Keys) -> dict[Key, list[ReplicaDescriptor]]:
        """Leaves out the keys that have no object."""
        try:
            objects = self._joined.store.describe(keys)
        except kvferry.Error as error:
            log_first_error([error])
            return {}
        return {
            key: [
                ReplicaDescriptor(None if start is None else Descriptor(found[0], start, at))
                for at, start in found[1]
            ]
            for key, found in zip(keys, objects, strict=True)
            if isinstance(found, tuple)
        }

    def remove(self, key: Key, force: bool = False) -> int:
        return self.batch_remove([key], force)[0]

    def batch_remove(self, keys: Keys, force: bool = False) -> list[int]:
        try:
            return codes_of(self._joined.store.remove(keys, bool(force)))
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)

    def batch_replica_clear(self, keys: Keys, segment_name: str = "") -> list[Key]:
        """Removes the replicas on one segment, or else all. Gives the keys that had some."""
        try:
            store, segment = self._joined.store, _text(segment_name)
            outcomes = (
                store.remove_replicas(keys, segment) if segment else store.remove(keys, False)
            )
        except kvferry.Error as error:
            log_first_error([error])
            return []
        return [key for key, code in zip(keys, codes_of(outcomes), strict=True) if code == 0]

    def remove_all(self, force: bool = False) -> int:
        """Gives the number removed."""
        return self._remove_matching(None, force)

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        return self._remove_matching(_text(regex_pattern), force)

    def _remove_matching(self, pattern: str | None, force: bool) -> int:
        try:
            return self._joined.store.remove_matching(pattern, bool(force))
        except kvferry.Error as error:
            return code_of(error)
