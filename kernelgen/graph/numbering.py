"""A number for each node of a config, by which a tensor says where it comes from.

The config's own nodes have their places. Those inside their bodies follow, a level at a time.
"""

from collections.abc import Sequence

from kernelgen.config.graph import Body, Node

NodePath = tuple[int | str, ...]  # a place, and then an attribute's name and a place for each body on the way


class NodeNumbering:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.paths: list[NodePath] = [(place,) for place in range(len(nodes))]
        self.outermost = list(range(len(nodes)))  # for each number, the config's own node that is or holds that one
        every = list(nodes)
        for number, node in enumerate(every):  # which grows meanwhile
            for name, body in node.attributes.items():
                if isinstance(body, Body):
                    every += body.nodes
                    self.paths += [(*self.paths[number], name, place) for place in range(len(body.nodes))]
                    self.outermost += [self.outermost[number]] * len(body.nodes)
        self._numbers = {id(node): number for number, node in enumerate(every)}

    def number(self, node: Node, default: int) -> int:
        """`default` is for a node that is not in the config, such as one of ONNX's function bodies."""
        return self._numbers.get(id(node), default)

    def location(self, number: int) -> NodePath:
        """The keys that lead to the node in the config's JSON."""
        first, *rest = self.paths[number]
        keys: list[int | str] = ["nodes", first]
        for name, place in zip(rest[::2], rest[1::2], strict=True):
            keys += ["attributes", name, "nodes", place]
        return tuple(keys)
