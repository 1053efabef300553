"""What a call and `bind` accept, return and refuse."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from random import Random

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from kernelgen_client import ArgumentError
from support import kernels, needs
from support.calls import F32, assert_right, example, load, without


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return array


def misaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def test_every_way_of_passing_gives_the_same_result_without_running_python(slow_calls):
    matmul, arguments = load("plain"), example("plain", m=3)
    src, weights, bias = arguments.values()
    expected, out = matmul(**arguments), np.empty((3, 6), np.float32)
    assert_right("plain", arguments, expected)
    calls = [
        lambda: matmul(src, weights, bias=bias),
        lambda: matmul(src, bias=read_only(bias), weights=weights),
        lambda: matmul(**{"".join(list(name)): value for name, value in arguments.items()}),
        lambda: matmul.bind(weights=weights, bias=bias)(src),
        lambda: matmul.bind(src=src).bind(bias=bias)(weights),
        lambda: matmul.bind(**arguments)(),
        lambda: matmul.bind(**arguments, dst=out)(),
    ]
    for call in calls:
        assert np.array_equal(call(), expected)
    assert matmul(**arguments, dst=out) is out
    assert not slow_calls


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        misaligned,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.view(type("Subclass", (np.ndarray,), {})),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_inputs_in_any_layout(form):
    arguments = example("plain", m=3)
    assert_right("plain", arguments, load("plain")(**{name: form(x) for name, x in arguments.items()}))


def test_strides_of_unit_and_empty_axes_are_ignored(slow_calls):
    arguments = example("plain", m=1)
    odd = as_strided(arguments["src"], strides=(-12345 * 4, 4))
    assert_right("plain", arguments, load("plain").bind(src=odd)(**without(arguments, "src")))
    empty = np.empty((4, 0), np.float32).T
    assert load("plain")(empty, **without(arguments, "src")).shape == (0, 6)
    assert not slow_calls


def test_none_for_an_output_allocates_it():
    arguments = example("plain", m=3)
    assert_right("plain", arguments, load("plain")(**arguments, dst=None))


def test_several_outputs_come_as_a_tuple():
    arguments, copy = example("two outputs", batch=2), np.empty((2, 5), np.float32)
    for given in (arguments, arguments | {"src": np.asfortranarray(arguments["src"])}):
        dst, dst_copy = load("two outputs")(**given, dst_copy=copy)
        assert dst_copy is copy
        assert np.array_equal(dst, copy)
    with pytest.raises(ArgumentError, match="overlaps dst"):
        load("two outputs")(**arguments, dst=copy, dst_copy=copy)


@pytest.mark.parametrize(
    ("scale", "zero_point", "native"),
    [(0.5, 3, True), (np.float32(0.5), np.int32(3), True), (np.float64(0.5), np.uint8(3), False), (2, 3.0, False)],
)
def test_plain_numbers(scale, zero_point, native, slow_calls):
    arguments = example("int8", m=2) | {"src_scale": np.float32(scale), "src_zero_point": np.int32(3)}
    layer = load("int8").bind(weights=arguments["weights"], weights_scale=arguments["weights_scale"])
    assert_right("int8", arguments, layer(arguments["src"], src_scale=scale, src_zero_point=zero_point))
    assert bool(slow_calls) != native
    assert_right("int8", arguments, layer.bind(src_scale=scale, src_zero_point=zero_point)(arguments["src"]))


@pytest.mark.parametrize("value", [2.5, 2**31, 10**400, float("nan"), True, "3", None, 1j, np.array(3, np.int64)])
def test_what_is_not_a_zero_point(value):
    arguments = example("int8", m=2)
    layer = load("int8").bind(**without(arguments, "src_zero_point"))
    with pytest.raises(ArgumentError, match=r"^src_zero_point: "):
        layer(src_zero_point=value)


def test_const_arguments_are_read_when_bound_and_the_others_at_each_call():
    arguments = example("int8", m=2)
    weights, scale = np.asfortranarray(arguments["weights"]), arguments["weights_scale"].copy()
    half = load("int8").bind(weights=weights)
    weights[:] = 0
    call = half.bind(weights_scale=scale).bind(**without(arguments, "weights", "weights_scale"))
    scale[:] = 0
    arguments["src"] += 1
    assert_right("int8", arguments, call())
    assert_right("int8", arguments, half(**without(arguments, "weights")))
    assert_right("int8", arguments, load("int8")(**arguments))


def test_weights_large_enough_for_huge_pages():
    config = {"op": "matmul", "m": 1, "n": 1024, "k": 700, "weights": {"const": True}}
    assert kernels.check(config)["dst"].shape == (1, 1024)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": np.zeros((3, 4))}, "src: expected the type float32, got float64"),
        ({"src": np.zeros((3, 4), ">f4")}, "src: expected the type float32, got >f4"),
        ({"src": F32((3, 5))}, r"src: expected the shape \(m, 4\), got \(3, 5\)"),
        ({"src": F32(4)}, r"src: expected the shape \(m, 4\), got \(4,\)"),
        ({"bias": F32((1, 6))}, r"bias: expected the shape \(6,\)"),
        ({"bias": 1.0}, "bias: expected an array of type float32, got float"),
        ({"bias": [0.0] * 6}, "bias: expected an array of type float32, got list"),
        ({"bias": None}, "bias: expected an array"),
        ({"dst": F32((2, 6))}, r"dst: expected the shape \(m, 6\), got \(2, 6\); m is 3 in src"),
        ({"dst": read_only(F32((3, 6)))}, "dst: .* read-only"),
        ({"dst": F32((6, 3)).T}, "dst: the array is not C-contiguous"),
        ({"dst": misaligned(F32((3, 6)))}, "dst: the array is not aligned"),
        ({"weight": F32((4, 6))}, "weight: not an argument .* did you mean weights"),
    ],
)
def test_refusals_name_the_argument(change, message):
    out = np.full((3, 6), 7, np.float32)
    arguments = example("plain", m=3) | {"dst": out} | change
    for attempt in (load("plain"), load("plain").bind):
        with pytest.raises(ArgumentError, match=f"^{message}"):
            attempt(**arguments)
    assert (out == 7).all()


def test_refusals_of_the_call_itself():
    matmul, (src, weights, bias) = load("plain"), example("plain", m=3).values()
    attempts = {
        "bias: missing": lambda: matmul(src, weights),
        "only src and weights may be positional": lambda: matmul(src, weights, bias),
        "src: given both": lambda: matmul(src, src=src, weights=weights, bias=bias),
        "bias: already bound": lambda: matmul.bind(bias=bias)(src, weights, bias=bias),
        "src: already bound": lambda: matmul.bind(src=src).bind(src=src),
        "src: .* bind would have to copy": lambda: matmul.bind(src=np.asfortranarray(src)),
        "src: .* m is 2 in dst": lambda: matmul.bind(dst=F32((2, 6)))(src, weights, bias=bias),
        "dst: missing; the kernel reads it": lambda: load("sum")(src, weights),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ArgumentError, match=f"^{message}"):
            attempt()


def test_an_output_may_be_its_residual_but_no_other_input():
    square, arguments = load("square"), example("square")
    out = arguments["self"].copy()
    assert_right("square", arguments, square(**arguments | {"self": out, "dst": out}))
    out = arguments["self"].copy()
    assert_right("square", arguments, square.bind(dst=out[:])(**arguments | {"self": out}))
    room = F32(32)
    for name, value in [("src", room[:16]), ("weights", room[15:31]), ("self", room[4:20])]:
        overlapping = arguments | {name: value.reshape(4, 4)}
        for attempt in (
            functools.partial(square, **overlapping, dst=room[:16].reshape(4, 4)),
            functools.partial(square.bind(**overlapping), dst=room[:16].reshape(4, 4)),
            functools.partial(square.bind(dst=room[:16].reshape(4, 4)), **overlapping),
        ):
            with pytest.raises(ArgumentError, match=f"^dst: overlaps {name}"):
                attempt()


def test_interleaved_views_of_one_buffer_do_not_overlap():
    arguments, room = example("strided", batch=2, m=3, n=4, k=5), F32((2, 3, 9))
    room[..., :5] = arguments["src"]
    assert_right("strided", arguments, load("strided")(room[..., :5], arguments["weights"], dst=room[..., 5:]))


def test_the_native_entry_agrees_with_python_on_random_views(slow_calls):
    random, values = Random(0), np.random.default_rng(0).integers(-3, 4, 3000).astype(np.float32)
    matmul, outcomes = load("strided"), set()
    for _ in range(1500):
        batch, m, n, k = (random.choice([0, 1, 1, 2, 2, 3, 3, 3]) for _ in range(4))
        steps = [0, 1, 3, 4, 9, 12, 30, -3, -12, 40]
        layouts = [
            (
                random.randrange(200, 600),
                shape,
                (random.choice(steps), random.choice(steps), random.choice([1] * 9 + [2])),
            )
            for shape in ((batch, m, k), (batch, k, n), (batch, m, n))
        ]
        results = []
        for call in (matmul._binding.call, matmul):
            room = values.copy()
            src, weights, dst = (as_strided(room[at:], shape, [4 * s for s in by]) for at, shape, by in layouts)
            expected = src @ weights
            slow_calls.clear()
            try:
                assert np.array_equal(call(src, weights, dst=dst), expected)
                results.append("ran")
            except ArgumentError as error:
                assert np.array_equal(room, values)
                results.append(str(error))
        assert results[0] == results[1]
        outcomes.add((results[0] == "ran", bool(slow_calls)))
    assert outcomes == {(True, False), (True, True), (False, True)}


def test_lists_of_arrays():
    brgemm, arguments = load("list"), example("list", count=3)
    src, weights = arguments["src"], arguments["weights"]
    assert_right("list", arguments, brgemm(tuple(map(np.asfortranarray, src)), np.stack(weights)))
    assert_right("list", arguments, brgemm.bind(**arguments)())
    assert not brgemm([], []).any()
    attempts = {
        "weights: .* count is 3 in src": lambda: brgemm(src, weights[:2]),
        "src: expected the shape": lambda: brgemm([*src[:2], F32((3, 5))], weights),
        "src: expected a list": lambda: brgemm(1.0, weights),
        "dst: overlaps weights": lambda: brgemm.bind(**arguments)(dst=weights[1][:3]),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ArgumentError, match=f"^{message}"):
            attempt()


def test_bound_offsets_are_checked_at_every_call():
    arguments = example("offset", count=2)
    call = load("offset").bind(**arguments)
    assert_right("offset", arguments, call())
    arguments["weights_offsets"][1] = arguments["weights"].size
    with pytest.raises(ArgumentError, match=r"^weights_offsets: .* out of range"):
        call()


class Foreign:
    """A DLPack producer of the old kind that is not an ndarray."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.device, 0


def test_dlpack_tensors():
    arguments, out = example("plain", m=3), Foreign(F32((3, 6)))
    tensors = {name: Foreign(np.asfortranarray(x)) for name, x in arguments.items()}
    assert load("plain")(**tensors, dst=out) is out
    assert_right("plain", arguments, out.array)
    with pytest.raises(ArgumentError, match=r"^src: .* not in the CPU's memory"):
        load("plain")(**tensors | {"src": Foreign(arguments["src"], device=2)})


def test_pytorch_tensors_of_types_that_numpy_lacks():
    torch, arguments = needs.module("torch"), example("bf16")
    src = torch.from_numpy(arguments["src"].view(np.int16)).view(torch.bfloat16)
    weights = torch.from_numpy(arguments["weights"].view(np.int8)).view(torch.float8_e4m3fn)
    out = torch.empty(3, 6, dtype=torch.bfloat16)
    assert load("bf16").bind(weights=weights, dst=out)(src) is out
    assert_right("bf16", arguments, out.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    with pytest.raises(ArgumentError, match=r"^src: .*resolve_neg"):
        load("bf16")(torch._neg_view(src), weights)
    with pytest.raises(ArgumentError, match=r"^src: .*detach"):
        load("bf16")(src.requires_grad_(), weights)


def test_an_output_too_large_to_allocate():
    src = np.broadcast_to(F32(1), (1, 1 << 50, 1))
    with pytest.raises(MemoryError):
        load("strided")(src, F32((1, 1, 8)))


def test_one_kernel_from_many_threads():
    examples = [example("plain", m=m) for m in (1, 5, 3000)]
    expected = [load("plain")(**arguments) for arguments in examples]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: np.array_equal(load("plain")(**examples[i % 3]), expected[i % 3]), range(900)))
