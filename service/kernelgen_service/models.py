"""The bodies of requests and answers, as the OpenAPI schema shows them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernelgen.config import Config
from kernelgen.config.base import Model
from kernelgen.hardware.targets import TARGETS

Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$", description="Opaque. It changes with upgrades and tuning.")]
TargetName = Annotated[str, Field(json_schema_extra={"enum": list(TARGETS)}, description="A fixed feature set.")]
Cpu = Annotated[str, Field(min_length=1, max_length=200, description="The caller's CPU model, for tuned schedules.")]
Schedule = Annotated[dict[str, Any], Field(description="Block sizes and the like; one of the service's candidates.")]
EntryKind = Literal["kernel", "model", "part", "loader", "probe", "incomplete"]

_LINEAR: dict[str, Any] = {
    "op": "matmul",
    "m": None,
    "n": 3072,
    "k": 768,
    "weights": {"dtype": "f32", "transposed": True, "const": True},
    "bias": "f32",
    "post_ops": [{"op": "gelu_erf"}],
}
_SMALL: dict[str, Any] = {"op": "matmul", "m": 64, "n": 64, "k": 64}
_CPU = "AuthenticAMD-25-17"


class _ConfigRequest(Model):
    config: Config
    target: TargetName


class KernelRequest(_ConfigRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"config": _SMALL, "target": "avx2"}, {"config": _LINEAR, "target": "neon"}]}
    )

    cpu: Cpu | None = None
    schedule: Schedule | None = None


class CandidatesRequest(_ConfigRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"config": _SMALL, "target": "avx2", "cpu": _CPU}]})

    cpu: Cpu


class TuningReport(_ConfigRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"config": _SMALL, "target": "avx2", "cpu": _CPU, "schedule": None}]}
    )

    cpu: Cpu
    schedule: Schedule | None = Field(description="The winner, or null for the default.")
    speedup: float | None = Field(
        None, gt=0, allow_inf_nan=False, strict=True, description="The default's time over the winner's."
    )


class _Answer(BaseModel):
    model_config = ConfigDict(defer_build=True)  # an embedded service uses few of them


class ManifestArgument(_Answer):
    model_config = ConfigDict(extra="allow")

    name: str = Field(examples=["src"])
    role: Literal["input", "const", "output", "inout"]
    dtype: str = Field(description="The array's type as it is passed: u8 for the 4-bit types.", examples=["f32"])
    shape: list[int | str] = Field(
        description="The stored shape. A string names a runtime size.", examples=[["m", 768]]
    )
    strided: bool
    may_alias: list[str] = Field(description="On an output: the inputs that may be this very array.")
    slot: int = Field(description="Its first 64-bit slot in the argument block.")
    is_list: bool = Field(alias="list", description="The first axis is a list of arrays.")


class Manifest(_Answer):
    model_config = ConfigDict(extra="allow")

    key: Key
    abi: int = Field(description="The version of the C ABI.", examples=[1])
    config: dict[str, Any] = Field(description="The config in canonical form.", examples=[_LINEAR])
    target: TargetName
    arch: str = Field(examples=["x86_64"])
    features: list[str] = Field(examples=[["avx2", "fma"]])
    calling_convention: str = Field(examples=["sysv"])
    schedule: Schedule
    code_size: int = Field(description="The image's size in bytes.", examples=[4096])
    entries: dict[str, int] = Field(description="Each function's offset in the image.", examples=[{"call": 0}])
    arguments: list[ManifestArgument]
    sizes: dict[str, int] = Field(description="Each runtime size's slot.", examples=[{"m": 4}])
    derived: dict[str, Any] = Field(
        default_factory=dict,
        description="The runtime sizes that the caller computes from the others; absent if there are none. An "
        "expression is a number, a size's name or `[operator, left, right]`, with `+`, `-`, `*`, `//` (which rounds "
        "down), `min` or `max`.",
        examples=[{"out_h": ["+", "h", -2]}],
    )
    bounds: dict[str, tuple[int, int]] = Field(
        default_factory=dict,
        description="The lowest and highest value of each restricted runtime size; absent if there are none.",
        examples=[{"m": [1, 512]}],
    )
    packed_format: str | None = Field(
        None, description="The form in which const arguments are packed, if there are any.", examples=["f32x1x16"]
    )
    multiplies: str | None = Field(
        None, description="The type that `precision` has a float src rounded to, if any.", examples=["s16"]
    )
    model: dict[str, Any] | None = Field(None, description="A graph's inputs, outputs, weights, steps and memory plan.")
    needs: list[str] | None = Field(
        None, description="The weights and inputs that a graph must be given as constants before it can be built."
    )
    packed_slot: int = Field(description="The slot that points to the packed constants.")
    slots: int = Field(description="The length of the argument block.")


class Obtained(Manifest):
    cached: bool = Field(description="False if this request built the kernel.")


class Progress(_Answer):
    done: int = Field(description="The kernels that are ready.")
    total: int = Field(description="0 while the model is planned, and when it is not being built.")


class Candidate(_Answer):
    key: Key
    schedule: Schedule


class Candidates(_Answer):
    candidates: list[Candidate] = Field(description="The default comes first.")
    current: Key = Field(description="The key that this CPU model gets now.")
    may_report: bool = Field(description="Whether the caller has write access.")
    kernels: dict[str, list[Schedule]] | None = Field(
        None,
        description="For a graph: each kernel's candidates by its name, the default first. The graph's schedule is "
        '`{"kernels": {NAME: CANDIDATE}}`, for any of them.',
    )
    tuned: dict[str, Schedule] | None = Field(None, description="For a graph: the `kernels` of the current schedule.")


class ModelLink(_Answer):
    key: Key
    target: str = Field(examples=["avx2"])
    names: list[str] = Field(examples=[["resnet50.onnx"]])


class Summary(_Answer):
    key: Key
    kind: EntryKind = Field(
        description="A part is a kernel that only a model can ask for. A loader packs a model's weights for another "
        "CPU. A probe serves the search for a tolerance. An incomplete graph only says what it `needs`."
    )
    config: dict[str, Any] = Field(description="It is abridged for all but a kernel.", examples=[_SMALL])
    target: str = Field(examples=["avx2"])
    code_size: int
    names: list[str] = Field([], description="What requests have called a graph, the latest first.")
    options: dict[str, Any] = Field({}, description="A graph's options that are not at their defaults.")
    models: list[ModelLink] = Field([], description="The cached models that a kernel or a loader serves.")


class Overview(_Answer):
    kernels: list[Summary] = Field(description="A page of the matches on this replica's disk.")
    matches: int = Field(description="How many kernels match the search, on all pages.")
    count: int = Field(description="How many kernels can be served.")
    unusable: int = Field(description="Entries that are damaged, or from another signing key.")
    bytes: int = Field(description="The size of the whole cache.")
    hits: int = Field(description="The cache hits since this replica started.")
    misses: int


class TargetInfo(_Answer):
    name: str = Field(examples=["avx2"])
    arch: str = Field(examples=["x86_64"])
    features: list[str] = Field(examples=[["avx2", "fma"]])


class TargetList(_Answer):
    targets: list[TargetInfo]


class PublicKey(_Answer):
    public_key: str = Field(description="Ed25519: 32 bytes in base64.", examples=["A" * 43 + "="])


class Health(_Answer):
    status: Literal["ok"]


class ErrorDetail(_Answer):
    loc: list[str | int] = Field(examples=[["body", "config", "k"]])
    msg: str = Field(examples=["Input should be greater than or equal to 0"])
    type: str = Field(examples=["greater_than_equal"])
    places: list[list[str | int]] | None = Field(None, description="For a graph: the `loc` of each node at fault.")


class ErrorBody(_Answer):
    detail: list[ErrorDetail]
