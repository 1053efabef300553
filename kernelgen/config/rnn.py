"""One recurrent layer over a whole sequence."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from kernelgen.config.base import Dimension, Flag, dim, refuse, spelled
from kernelgen.config.post_ops import Activation
from kernelgen.config.precision import PrecisionField
from kernelgen.config.signature import Argument
from kernelgen.config.sized import SizedConfig

Cell = Literal["vanilla", "lstm", "gru"]

EXAMPLES: list[Any] = [{"op": "rnn", "cell": "lstm", "steps": None, "batch": 1, "input": 64, "hidden": 128}]


class Rnn(SizedConfig):
    """One f32 layer as PyTorch computes it, with const weights and biases in PyTorch's shapes and gate order."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["rnn"]
    cell: Annotated[Cell, spelled(Cell)]
    steps: Dimension | None
    """The length of the sequence. Null takes it from each call."""
    batch: Dimension | None
    """Null takes it from each call."""
    input: Dimension
    """The features of src."""
    hidden: Dimension
    """The features of the state and of dst."""
    reverse: Flag = False
    """Run from the last step to the first. dst stays in the time order of src."""
    activation: Activation | None = None
    """A vanilla cell's eltwise function: tanh unless given."""
    precision: PrecisionField = "highest"
    """How far a product of floats may round its operands: not at all, or about as TF32, bf16 or 8 bits would."""

    @classmethod
    def _complete(cls, data: dict[str, Any]) -> dict[str, Any]:
        cell = data.get("cell")
        if isinstance(cell, str) and cell.lower() == "vanilla" and data.get("activation") is None:
            return data | {"activation": "tanh"}
        return data

    @property
    def gates(self) -> int:
        return {"vanilla": 1, "lstm": 4, "gru": 3}[self.cell]

    def _check(self) -> None:
        if self.activation and self.cell != "vanilla":
            refuse(("activation",), f"only a vanilla cell has a choice of activation, not {self.cell}")

    def _arguments(self) -> tuple[Argument, ...]:
        steps, batch = dim(self.steps, "steps"), dim(self.batch, "batch")
        rows = self.gates * self.hidden
        states = ("h", "c") if self.cell == "lstm" else ("h",)
        return (
            Argument("src", "input", "f32", (steps, batch, self.input)),
            Argument("weights_ih", "const", "f32", (rows, self.input)),
            Argument("weights_hh", "const", "f32", (rows, self.hidden)),
            Argument("bias_ih", "const", "f32", (rows,)),
            Argument("bias_hh", "const", "f32", (rows,)),
            *(Argument(f"{state}0", "input", "f32", (batch, self.hidden)) for state in states),
            Argument("dst", "output", "f32", (steps, batch, self.hidden)),
            *(
                Argument(f"{state}_n", "output", "f32", (batch, self.hidden), may_alias=(f"{state}0",))
                for state in states
            ),
        )
