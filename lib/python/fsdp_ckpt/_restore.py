"""Pairing a state with a checkpoint, without changing anything yet.

Each step gives a Pair: what the C library is to fill and check, and the value that the state is
to have afterwards. Changes to the caller's objects wait in `actions` until the tensors are loaded.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ._checkpoint import StoredTensor, resolve
from ._describe import Survey, Within, is_container, is_stateful
from ._dtypes import storage_of
from ._errors import ArgumentError, MismatchError, UnsupportedError
from ._report import Finding
from ._selection import Selection
from ._stored import ABSENT, Elsewhere, Stored, unwrap
from ._tree import Held, Opaque, PerRank, is_value, items, join, leaves


class Pair(NamedTuple):
    wanted: Any
    """Held for a tensor, and None for a value, which the library only finds by name."""
    value: Any


def objects_in(value: Any) -> list[Opaque]:
    if isinstance(value, Opaque):
        return [value]
    return [found for _, child in items(value) for found in objects_in(child)]


def untrusted(name: str, found: Opaque) -> Finding:
    message = (
        f"'{name}' was not loaded: it holds a pickled {found.class_name}, and unpickling can run "
        "any code. If you trust the checkpoint, pass trust_pickle=True"
    )
    return Finding("untrusted", name, message)


def _like(own: Any, children: dict[Any, Any], stored: Any) -> Any:
    """A container of the stored kind, and of our own class if it has one: a Counter, say."""
    if isinstance(stored, Mapping):
        if not isinstance(own, dict) or type(own) is dict:
            return children
        made = copy.copy(own)
        made.clear()
        for key, child in children.items():
            made[key] = child
        return made
    values = list(children.values())
    if isinstance(stored, list):
        return values
    if len(getattr(own, "_fields", ())) == len(values) > 0:
        return type(own)(*values)
    return type(own)(values) if type(own).__name__ == "Size" else tuple(values)


class Restorer:
    def __init__(
        self,
        state: Any,
        stored: Stored,
        selection: Selection,
        *,
        strict: bool,
        cast: bool,
        trust_pickle: bool,
    ) -> None:
        self.survey, self.stored, self.selection = Survey(state), stored, selection
        self.strict, self.cast, self._trust_pickle = strict, cast, trust_pickle
        self.actions: list[Callable[[], object]] = []
        self.findings: list[Finding] = []
        self._new_tensors: dict[StoredTensor, Any] = {}
        if isinstance(state, dict) and not state:
            pair = self.adopt(stored.root, state, "")
            self.actions.append(partial(state.update, pair.value))
        else:
            pair = self.pair(state, stored.root, "", False)
        self.wanted: dict[Any, Any] = pair.wanted

    def pair(self, own: Any, stored: Any, name: str, lent: bool) -> Pair:
        """`lent` is true within an object's state_dict(), whose containers are not ours to change,
        and whose dicts of plain values may have other keys by now."""
        stored = unwrap(stored)
        scene = self.survey.scene
        if isinstance(stored, Elsewhere):
            return Pair({}, own)
        if isinstance(own, PerRank):
            inner = self.pair(own.value, stored, name, lent)
            self.actions.append(partial(setattr, own, "value", inner.value))
            return Pair(inner.wanted, own)
        if self.survey.is_tensor(own) and not (
            isinstance(stored, Opaque) and isinstance(own, np.ndarray)
        ):
            return self._pair_tensor(own, stored, name)
        if scene and (wanted := scene.restore(self, own, stored, name)) is not None:
            return Pair(wanted, own)
        if is_stateful(own):
            return self._pair_object(own, stored, name)
        if is_container(own) and own:
            if self._has_places(own) or (
                isinstance(own, Mapping) and (stored is ABSENT or not lent)
            ):
                return self._pair_container(own, stored, name, lent)
        if stored is ABSENT:
            return Pair(self._outline(own), own)
        return self.adopt(stored, own, name)

    def _has_places(self, node: Any) -> bool:
        """Whether anything in it is loaded in place."""
        if is_container(node):
            return any(self._has_places(child) for _, child in items(node))
        return isinstance(node, PerRank) or self.survey.is_tensor(node) or is_stateful(node)

    def _outline(self, value: Any) -> Any:
        if is_value(value, StoredTensor):
            return None
        return {key: self._outline(child) for key, child in items(value)}

    def _pair_tensor(self, own: Any, stored: Any, name: str) -> Pair:
        if isinstance(own, np.ndarray) and not own.flags.writeable:
            own = own.copy()
        held = self.survey.hold(own, name, Within())
        self.fit(held, stored, name)
        return Pair(held, own)

    def fit(self, held: Held, stored: Any, name: str) -> None:
        """The library checks the rest."""
        if not isinstance(stored, StoredTensor) or stored.dtype == held.dtype:
            return
        if not self.cast:
            raise MismatchError(
                f"'{name}' is {stored.dtype} in the checkpoint, but {held.dtype} in the state; "
                "to convert it, pass cast=True"
            )
        if isinstance(held.origin, np.ndarray) and storage_of(stored.dtype) != stored.dtype:
            raise UnsupportedError(f"'{name}' is {stored.dtype}, which NumPy cannot cast from")
        held.dtype = stored.dtype

    def pair_children(self, own: Any, stored: Any, name: str, lent: bool) -> dict[Any, Pair]:
        names = ((key, child, join(name, key)) for key, child in items(own))
        return {
            key: self.pair(child, self.stored.find(stored, key, full), full, lent)
            for key, child, full in names
        }

    def _pair_container(self, own: Any, stored: Any, name: str, lent: bool) -> Pair:
        pairs = self.pair_children(own, stored, name, lent)
        wanted = {key: pair.wanted for key, pair in pairs.items()}
        values = {key: pair.value for key, pair in pairs.items()}
        changed = {key: value for key, value in values.items() if value is not own[key]}
        if changed and (lent or not isinstance(own, MutableMapping | list)):
            if not name and not lent:
                raise ArgumentError("the state has values to load, so it must be a mutable dict")
            return Pair(wanted, _like(own, values, own))
        self.actions += [partial(own.__setitem__, *change) for change in changed.items()]
        return Pair(wanted, own)

    def _pair_object(self, own: Any, stored: Any, name: str) -> Pair:
        before = own.state_dict()
        if not isinstance(before, Mapping):
            wanted, after = self.pair(before, stored, name, True)
        else:
            wanted, after = self._pair_container(before, stored, name, True)
            if isinstance(stored, dict) and not self._has_places(before):
                wanted, after = self._add_new_keys(Pair(wanted, after), stored, name)
        if stored is not ABSENT:
            self.actions.append(partial(own.load_state_dict, after))
        return Pair(wanted, own)

    def _add_new_keys(self, pair: Pair, stored: dict[Any, Any], name: str) -> Pair:
        """An object that has run may have more to its state than a new one."""
        ours = {str(key) for key in pair.wanted}
        new = {
            key: child
            for key, child in stored.items()
            if str(key) not in ours and str(key).partition(".")[0] not in ours
        }
        added = self.adopt(new, ABSENT, name)
        return Pair(
            pair.wanted | added.wanted, _like(pair.value, {**pair.value, **added.value}, new)
        )

    def adopt(
        self, stored: Any, own: Any, name: str, device: object = None, keep_ties: bool = True
    ) -> Pair:
        """Takes what is stored, whatever its form. The value is `own` where that cannot be done."""
        stored = unwrap(stored)
        if isinstance(stored, Elsewhere):
            return Pair({}, own)
        if isinstance(stored, StoredTensor):
            made = self._new_tensors if keep_ties else {}
            if stored not in made:
                made[stored] = self._new_tensor(stored, name, device)
            tensor = made[stored]
            return Pair(self.survey.hold(tensor, name, Within()), tensor)
        if is_value(stored, StoredTensor):
            return Pair(None, self._adopt_value(stored, own, name))
        own_children = dict(items(own))
        wanted, values = {}, {}
        for key, child in items(stored):
            ours = self._own_key(key, own_children)
            wanted[key], value = self.adopt(
                child, own_children.get(ours, ABSENT), join(name, key), device, keep_ties
            )
            if value is not ABSENT or not isinstance(stored, dict):
                values[ours] = None if value is ABSENT else value
        if isinstance(stored, dict) and isinstance(own, Mapping):
            values |= {
                k: v
                for k, v in own.items()
                if k not in values and self._is_unseen(v, join(name, k))
            }
        return Pair(wanted, _like(own, values, stored))

    def _is_unseen(self, own: Any, name: str) -> bool:
        """Whether the format or a filter would hide this from us, even if it had been saved."""
        names = [leaf for leaf, _ in leaves(own, StoredTensor, name)]
        if not names:
            return not self.stored.keeps_keys
        return not any(map(self.selection.takes, names))

    def _own_key(self, key: Any, own: dict[Any, Any]) -> Any:
        """DCP turns keys into strings."""
        if self.stored.keeps_keys or not isinstance(key, str) or key in own or not own:
            return key
        if key.removeprefix("-").isdecimal() and type(next(iter(own))) is int:
            return int(key)
        return next((ours for ours in own if str(ours) == key), key)

    def _adopt_value(self, stored: Any, own: Any, name: str) -> Any:
        objects = objects_in(stored)
        if objects and not self._trust_pickle:
            self.findings.append(untrusted(name, objects[0]))
            return own
        try:
            value = resolve(stored, True) if objects else stored
        except Exception as error:
            raise UnsupportedError(f"cannot unpickle '{name}': {error!r}") from error
        if isinstance(own, np.generic) and type(value) is type(own.item()):
            return type(own)(value) if type(own)(value).item() == value else value
        return _like(own, dict(enumerate(value)), value) if type(value) is tuple else value

    def _new_tensor(self, stored: StoredTensor, name: str, device: object) -> Any:
        if self.survey.scene:
            return self.survey.scene.allocate(stored.dtype, stored.shape, device)
        if storage_of(stored.dtype) != stored.dtype:
            raise UnsupportedError(
                f"'{name}' is {stored.dtype}, which NumPy lacks; import torch, or use open()"
            )
        return np.empty(stored.shape, stored.dtype)
