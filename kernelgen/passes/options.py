"""What passes and planning know beside the graph."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple, Self

from kernelgen.config.graph import Compression, GraphConfig
from kernelgen.graph.numbering import NodeNumbering
from kernelgen.hardware.targets import Target


class PassOptions(NamedTuple):
    target: Target
    compress: Compression | None = None
    winograd: bool = True
    padding: str = "keep"
    unfused: Collection[int] = ()  # the config's nodes whose products tuning wants in steps of their own
    precision: str = "highest"
    levels: Mapping[int, str] = MappingProxyType({})  # of the config's nodes that do not follow `precision`
    probe: tuple[str, str] | None = None  # the input that names a layer, and that layer's level
    classical: Collection[int] = ()  # the config's nodes of ai.onnx.ml
    cache: str | None = None

    @classmethod
    def of(cls, config: GraphConfig, target: Target, unfused: Collection[int] = ()) -> Self:
        """What is asked of a node holds for those in its bodies too, unless the mix names them."""
        outermost = NodeNumbering(config.nodes).outermost
        mix = {node: level for level, nodes in config.mix.items() for node in nodes}
        levels = {node: level for node, holder in enumerate(outermost) if (level := mix.get(node, mix.get(holder)))}
        unfused = {node for node, holder in enumerate(outermost) if holder in unfused}
        options = cls(target, config.compress, config.winograd, config.padding, unfused, config.precision, levels)
        classical = {place for place, node in enumerate(config.nodes) if node.domain == "ai.onnx.ml"}
        options = options._replace(classical=classical, cache=config.cache)
        if config.probe:
            return options._replace(precision="highest", probe=(config.probe, config.precision))
        return options
