"""Finds the tensors that have one sequence's positions. An encoder's and a decoder's are two, even of equal length."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from kernelgen.ir.graphs import Graph
from kernelgen.ir.products import Attention, Scores
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.verifying import within_attention
from kernelgen.passes.digits import Digits, in_result, operands_with
from kernelgen.passes.masks import Masked
from kernelgen.passes.narrowing import fed_tensors


def positions_of_keys(graph: Graph, masked: Masked) -> dict[Tensor, Digits]:
    """The tensors that work position by position with these keys, each with its digits for the entry and the position.

    Two sequences may share a table of positions, and they meet in cross attention's logits, so neither joins them.
    """
    fed, inside = fed_tensors(graph), within_attention(graph.tensors)

    def joins(user: Tensor, operand: Tensor) -> bool:
        is_bias = user in inside and operand not in inside and not isinstance(user, Scores)
        is_limit = isinstance(user, Attention) and operand is user.last_key
        return operand in fed and not is_bias and not is_limit

    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    for x in graph.tensors:
        for operand in x.operands:
            if joins(x, operand):
                users[operand].append(x)
    found = {masked.scores.keys: masked.digits(masked.scores.keys, -1)}
    pending = list(found)
    for x in pending:  # which grows meanwhile
        neighbours = {operand: own for operand, own in operands_with(x, found[x]).items() if joins(x, operand)}
        for user in users[x]:
            if user not in found:
                neighbours[user] = tuple(own for digit in found[x] if (own := in_result(user, x, digit)))
        for neighbour, digits in neighbours.items():
            if neighbour not in found and len(digits) == len(found[x]):
                found[neighbour] = digits
                pending.append(neighbour)
    return found


def attentions_over(positions: Mapping[Tensor, Digits], attentions: Sequence[Masked]) -> list[Masked]:
    """Those whose keys are these positions. Each says whether its queries are too."""

    def has_them(masked: Masked, x: Tensor, axis: int) -> bool:
        return positions.get(x) == masked.digits(x, axis)

    return [
        each._replace(
            attends_to_itself=has_them(each, each.scores.queries, -2)
            and each.attention.shape[-2] == each.scores.shape[-2]
        )
        for each in attentions
        if has_them(each, each.scores.keys, -1)
    ]
