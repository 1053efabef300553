"""Patterns for `match` that read like the expressions that they match.

    match x:
        case Mul(Sub(Cast(codes), zero_point), scale): ...

Every primitive is a pattern as it stands. Each class here matches a `Map` of one function, and binds its arguments.
"""

from kernelgen.ir.nodes import Map


class _ByFunction(type):
    function: str

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Map) and x.function == cls.function


class _Pattern(Map, metaclass=_ByFunction):
    __match_args__ = ("first", "second", "third")


class Add(_Pattern):
    function = "add"


class Sub(_Pattern):
    function = "sub"


class Mul(_Pattern):
    function = "mul"


class Div(_Pattern):
    function = "div"


class Mean(_Pattern):
    function = "mean"


class Sqrt(_Pattern):
    function = "sqrt"


class Round(_Pattern):
    function = "round"


class Cast(_Pattern):
    function = "cast"


class Saturate(_Pattern):
    function = "saturate"


class Where(_Pattern):
    function = "where"


class And(_Pattern):
    function = "and"


class Less(_Pattern):
    function = "less"


class AtMost(_Pattern):
    function = "at_most"


class Fma(_Pattern):
    function = "fma"
