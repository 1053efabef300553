"""Skips Dynamo's guards on a module tree while nothing in the tree changes. They take a millisecond for 200 modules.

Most of them only look up attributes, so their outcome is decided by some dictionaries, types and tensors' metadata.
Those guards move to a checker of their own, which runs only when one of these has changed since it last passed.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version
from torch._dynamo import source as sources
from torch._guards import Guard, Source, TracingContext
from torch.utils._ordered_set import OrderedSet

_CONSTANTS = (bool, int, float, str, NoneType, torch.dtype)
_OF_STRUCTURE = ("TYPE_MATCH", "CLOSURE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT")
_OF_CONTENTS = ("SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT")
_IDLE_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_with_kwargs")  # which do nothing alone, without gradients


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


class ModuleWatch:
    """Watches what one graph's guards reach from `root`, which is the local variable `name` of the traced frame."""

    def __init__(self, root: object, name: str) -> None:
        self._root = root
        self._name = name
        self._reached: dict[Source, Any] = {}
        self._objects: dict[int, object] = {}  # all by their ids
        self._tables: dict[int, dict[Any, Any]] = {}
        self._tensors: dict[int, Tensor] = {}
        self._links: list[tuple[Any, str, object]] = []  # an object or a table, a key, and what it held
        self._seen: tuple[object, TensorGuards] | None = None
        self._is_over = False

    def _is_object(self, value: object) -> bool:
        return isinstance(value, nn.Module) or self._is_own_class(type(value))

    def _is_own_class(self, value: object) -> bool:
        """True for the root's class and its relatives, which no user changes."""
        return isinstance(value, type) and value.__module__ == type(self._root).__module__

    def _reach(self, source: Any) -> Any:
        """Return a source's value, and watch it from now on. Raise KeyError if it could change unseen."""
        if source not in self._reached:
            value = self._reached[source] = self._step(source)
            if self._is_object(value):
                self._objects[id(value)] = value
        return self._reached[source]

    def _step(self, source: Any) -> Any:
        if isinstance(source, sources.LocalSource) and source.local_name == self._name:
            return self._root
        parent = self._reach(source.base) if hasattr(source, "base") else None
        if isinstance(source, sources.NNModuleSource):
            return parent
        if isinstance(source, sources.TypeSource) and self._is_own_class(type(parent)):
            return type(parent)
        if isinstance(source, sources.GetItemSource) and type(parent) is tuple and type(source.index) is int:
            return parent[source.index]
        if isinstance(source, sources.AttrSource) and (type(parent) is MethodType or self._is_own_class(parent)):
            if source.member in ("__self__", "__func__", "__call__"):
                return getattr(parent, source.member)
        elif isinstance(source, sources.AttrSource) and self._is_object(parent):
            return self._follow(parent, source.member)
        elif isinstance(source, sources.DictGetItemSource) and type(parent) is dict and type(source.index) is str:
            return self._follow(parent, source.index)
        raise KeyError(source)

    def _follow(self, holder: Any, key: str) -> Any:
        value = _table(holder)[key]
        if type(holder) is dict:
            self._tables[id(holder)] = holder
        if not _is_constant(value):
            self._links.append((holder, key, value))
        return value

    def _covers(self, guard: Guard) -> bool:
        create: Any = guard.create_fn
        kind = getattr(create, "func", create).__name__
        source = guard.originating_source
        try:
            value = self._reach(source)
            if kind == "DUPLICATE_INPUT":
                self._reach(create.keywords["source_b"])
                return True
        except KeyError:
            return False
        if kind == "TENSOR_MATCH" and type(value) in (Tensor, nn.Parameter):
            # Dynamo compares any other tensor with the arguments, which must happen in its own checker.
            if type(value) is nn.Parameter or sources.is_from_unspecialized_builtin_nn_module_source(source):
                self._tensors[id(value)] = value
                return True
        elif kind in _OF_CONTENTS:
            is_table = type(value) is dict or (type(value) is OrderedDict and not value)  # whose order has no version
            if is_table and not source.name.endswith(_IDLE_HOOKS):
                self._tables[id(value)] = value
            return is_table or type(value) is tuple
        elif kind in _OF_STRUCTURE:
            return self._is_object(value) or type(value) in (dict, OrderedDict, tuple, MethodType, FunctionType)
        return kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and _is_constant(value)

    def take_guards(self) -> None:
        """Take the guards that it covers from the graph being compiled. The caller keeps this watch alive."""
        guards = TracingContext.get().guards_context.dynamo_guards
        taken = sorted(filter(self._covers, list(guards)), key=Guard.sort_key)
        for guard in taken:
            guards.inner.discard(guard)
        for root in (source for source in self._reached if isinstance(source, sources.LocalSource)):
            guards.add(Guard(root, partial(_install, taken, self._name, weakref.ref(self))), collect_debug_stack=False)
        self._reached.clear()

    def _state(self) -> object:
        objects = self._objects.values()
        return [*map(type, objects), *map(dict_version, map(vars, objects)), *map(dict_version, self._tables.values())]

    def holds(self, check: Callable[[], bool]) -> bool:
        """Return what `check` would, and call it, which runs the guards, only if something has changed."""
        if self._is_over:
            return check()
        state = self._state()
        tensors = list(self._tensors.values())
        seen = self._seen
        if seen and seen[0] == state and seen[1].check(*tensors):
            return True
        if not all(_table(holder).get(key) is value for holder, key, value in self._links):
            self._is_over = True  # the guards now reach objects that are not watched
            self._objects = {}
            self._tables = {}
            self._tensors = {}
            self._links = []
            return check()
        metadata = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        if passes := check():
            self._seen = state, metadata
        return passes


def _table(holder: Any) -> dict[str, Any]:
    return holder if type(holder) is dict else vars(holder)


def _install(
    taken: list[Guard], name: str, watch: Callable[[], ModuleWatch | None], builder: Any, guard: Guard
) -> None:
    """Dynamo keeps a guard where the garbage collector cannot see it, so that must not hold the watch."""
    manager = builder.check_fn_manager
    config = torch._dynamo.config
    with config.patch(use_lamba_guard_for_object_aliasing=False, skip_tensor_guards_with_matching_dict_tags=False):
        _, checker = manager.build_guards(taken, OrderedSet(), builder.f_code, manager.output_graph, False)

    def holds(root: object) -> bool:
        check = partial(checker.root.check, {name: root})
        own = watch()
        return own.holds(check) if own else check()

    builder.get_guard_manager(guard).add_lambda_guard(holds, ["the modules are as they were traced"], None)
