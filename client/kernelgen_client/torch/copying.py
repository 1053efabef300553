"""Copies a model so that nothing reaches the original through the copy."""

import copy
import functools
import types
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
Memo = dict[int, Any]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def copy_model(model: M) -> M:
    """Copy as `copy.deepcopy` does, with three differences.

    An attribute that cannot be copied, such as a lock, is shared. A hook stays the same object, so that it reports to
    the same place. A function that holds one of the modules holds that module's copy.
    """
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    twins: Memo = {id(module): object.__new__(type(module)) for module in modules}
    memo = dict(twins)
    with torch.inference_mode(False):
        for module in modules:
            for name, value in vars(module).items():
                if name in _HOOKS:
                    twin = type(value)((key, _rebound(hook, twins)) for key, hook in value.items())
                else:
                    twin = _copied(value, memo, twins)
                twins[id(module)].__dict__[name] = twin
    result: M = twins[id(model)]
    return result


def _copied(value: Any, memo: Memo, twins: Memo) -> Any:
    is_sequence = type(value) in (list, tuple)
    items = value if is_sequence else [value]
    for item in value.values() if isinstance(value, dict) else items:
        if isinstance(item, types.FunctionType):
            memo.setdefault(id(item), _rebound(item, twins))
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, ValueError, copy.Error):
        for key in list(memo)[known:]:  # some are half made
            del memo[key]
    if is_sequence:
        return type(value)(_copied(item, memo, twins) for item in value)
    if not isinstance(value, dict):
        return value
    twin = copy.copy(value)
    twin.update({key: _copied(item, memo, twins) for key, item in value.items()})
    return twin


def _rebound(function: Any, twins: Memo) -> Any:
    """Return a function like this one, which holds the copy of each module that this one holds."""

    def twin(x: Any) -> Any:
        return _rebound(x, twins) if isinstance(x, types.MethodType) else twins.get(id(x), x)

    if isinstance(function, types.MethodType):
        owner = twin(function.__self__)
        return function if owner is function.__self__ else types.MethodType(function.__func__, owner)
    if type(function) is functools.partial:
        keywords = {name: twin(x) for name, x in function.keywords.items()}
        return functools.partial(_rebound(function.func, twins), *map(twin, function.args), **keywords)
    if not isinstance(function, types.FunctionType):
        return twin(function)
    old = function.__closure__ or ()
    held = [None if cell == types.CellType() else cell.cell_contents for cell in old]
    defaults = function.__defaults__ or ()
    if all(twin(x) is x for x in (*held, *defaults)):
        return function
    cells = tuple(cell if twin(x) is x else types.CellType(twin(x)) for cell, x in zip(old, held, strict=True))
    made = types.FunctionType(function.__code__, function.__globals__, None, tuple(map(twin, defaults)) or None, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    made.__dict__ = dict(function.__dict__)
    return made
