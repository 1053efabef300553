"""Random valid configs: a generator for each family of matmul's types, for brgemm and for conv2d."""

from random import Random

from kernelgen.config import parse
from kernelgen.config.post_ops import BINARY_NAMES, ELTWISE_NAMES

SIZES = [1, 2, 3, 5, 7, 8, 13, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 129]
MARGINS = [0, 1, 2, 3, 5, 6, 8, 13, 17, 30]  # by which an image exceeds the smallest that its window fits
FLOATS = ["f32", "bf16", "f16", "f8_e4m3", "f8_e5m2"]
BYTE_TYPES = [*FLOATS, "s32", "s8", "u8"]
BROADCASTS = ["tensor", "row", "channel", "full"]


def some(r: Random, chance=0.3, **options):
    """Each option with that chance; a list offers several values."""
    return {k: r.choice(v) if isinstance(v, list) else v for k, v in options.items() if r.random() < chance}


def size(r: Random):
    return r.choices([r.choice(SIZES), r.choice([257, 520, 1100]), 0], [88, 10, 2])[0]


def runtime_sizes(r: Random, config):
    """Values for whatever the config leaves to the call."""
    sizes = {"m": r.choice([0, 1, 1, 2, 5, 7, 19, 67]), "n": size(r), "k": size(r), "batch": r.randint(0, 3)}
    sizes["count"] = r.choice([0, 1, 2, 5, 19])
    parsed = parse(config)
    if parsed.op == "conv2d":
        sizes = {"n": r.choice([0, 1, 1, 2, 3])} | {name: parsed.bounds(name)[0] + r.choice(MARGINS) for name in "hw"}
    return {name: _within(parsed.bounds(name), sizes[name]) for name in parsed.free_sizes}


def _within(bounds, value):
    return min(max(value, bounds[0]), bounds[1])


def activation(r: Random, name):
    parameters = {
        "relu": some(r, alpha=0.1),
        "elu": some(r, alpha=0.5),
        "swish": some(r, alpha=1.702),
        "soft_relu": some(r, alpha=[-1, 2]),
        "hardsigmoid": some(r, alpha=0.2),
        "linear": {"alpha": -0.75, "beta": 0.25},
        "clip": {"alpha": -0.5, "beta": 6},
        "pow": {"alpha": 0.5, "beta": r.choice([2, 3, 1.5])},
    }
    return {"op": name} | parameters.get(name, {})


def post_ops(r: Random, broadcasts=BROADCASTS, dtypes=BYTE_TYPES):
    chain = [
        activation(r, r.choice(ELTWISE_NAMES))
        if r.random() < 0.6
        else {"op": r.choice(BINARY_NAMES), "arg": f"x{i}", "broadcast": r.choice(broadcasts), **some(r, dtype=dtypes)}
        for i in range(r.choice([0, 0, 1, 1, 2, 3]))
    ]
    if r.random() < 0.3:
        chain.insert(r.randint(0, len(chain)), {"op": "sum", **some(r, scale=-0.5, zero_point=3)})
    return chain


def _matmul(r: Random, src, weights, dst):
    config = {
        "op": "matmul", "m": size(r), "n": size(r), "k": size(r),
        "src": {"dtype": src} | some(r, 0.2, transposed=True, strided=True),
        "weights": {"dtype": weights} | some(r, 0.5, transposed=True, const=True) | some(r, 0.2, strided=True),
        "dst": {"dtype": dst} | some(r, 0.2, transposed=True, strided=True),
        "post_ops": post_ops(r),
    }  # fmt: skip
    config |= some(r, m=None, batch=[1, 3, None]) | some(r, 0.5, bias=["f32", "f32", "bf16", "f16", "s32"])
    config |= some(r, batch_invariant=True) if config["weights"].get("const") else some(r, 0.25, n=None, k=None)
    if dst in ("s8", "u8"):
        config["dst"] |= some(r, 0.7, scale="tensor", zero_point=["tensor", "channel"])
    for step in config["post_ops"]:
        step |= some(r, strided=True) if step.get("broadcast") == "full" else {}
    return config


def f32(r: Random):
    return _matmul(r, "f32", "f32", "f32")


def floats(r: Random):
    src = r.choice(FLOATS)
    config = _matmul(r, src, r.choice([src, r.choice(FLOATS)]), r.choice([src, "f32", r.choice(BYTE_TYPES)]))
    config["src"] |= some(r, scale=["tensor", "row"])
    config["weights"] |= some(r, scale=["tensor", "channel"])
    return config


def int8(r: Random):
    config = _matmul(r, r.choice(["u8", "s8"]), r.choice(["s8", "s8", "u8"]), r.choice(["f32", "bf16", "s8", "u8"]))
    config["src"] |= some(r, 0.5, zero_point="tensor")
    config["weights"] |= some(r, 0.4, zero_point=["tensor", "channel"])
    if r.random() < 0.35:
        return config | {"dst": "s32", "bias": None, "post_ops": []}  # the exact integers
    config["src"]["scale"] = r.choice(["tensor", "row"])
    config["weights"]["scale"] = r.choice(["tensor", "channel"])
    return config


def compressed(r: Random):
    weights = r.choice(["u4", "u4", "s4", "u8", "s8", "nf4", "f4_e2m1"])
    integer = weights[0] in "us"
    src = r.choice(["f32", "f32", "f32", "bf16", "f16", *["u8", "s8"] * integer])
    config = _matmul(r, src, weights, r.choice(["f32", "bf16"]))
    config |= {"n": size(r), "k": r.choice([16, 33, 96, 128, 200, 512, 1100])}
    scale, group = r.choice(["group", "group", "channel", "tensor"]), r.choice([16, 32, 48, 64, 128, 512])
    config["weights"] |= {"scale": scale} | some(r, scale_dtype=["f16", "bf16"])
    if integer:
        config["weights"] |= some(r, 0.6, zero_point=[scale, scale, "tensor", "channel", "group"])
    if "group" in config["weights"].values():
        config["weights"]["group"] = group
    if src in ("u8", "s8"):
        config["src"] |= {"scale": r.choice(["tensor", "row"])} | some(r, zero_point="tensor")
    else:
        config["src"] |= some(r, 0.5 * integer, quantize=[group, 16]) | some(r, 0.15, scale=["tensor", "row"])
    return config


def brgemm(r: Random):
    config = r.choice([f32, floats, int8])(r)
    config = {name: value for name, value in config.items() if name not in ("batch", "batch_invariant")}
    config |= {"op": "brgemm", "m": r.choice(SIZES), "n": size(r), "k": r.choice(SIZES)}
    config |= some(r, alpha=0.5, beta=[1, -2], virtual_padding=True)
    config["addressing"] = r.choice(["stride", "offset", "address"])
    for step in config["post_ops"]:
        step.pop("strided", None)
    if config["addressing"] != "stride":
        for name in ("src", "weights"):
            config[name] |= {"const": False, "strided": False}
    return config


def _conv2d_geometry(r: Random):
    channels = [1, 2, 3, 4, 5, 8, 13, 16, 17, 32, 33, 70]
    groups, inputs, outputs = r.choice([
        *[(1, r.choice(channels), r.choice(channels))] * 3,
        (r.choice([2, 3, 8]), r.choice(channels[:9]), r.choice(channels[:9])),
        (r.choice(channels), 1, r.choice([1, 1, 2, 3])),  # depthwise
    ])  # fmt: skip
    config = {"op": "conv2d", "out_channels": groups * outputs, "groups": groups}
    config["kernel"] = r.choice([1, 3, 3, 3, 5, [1, 3], [3, 2], [7, 1]])
    config |= some(r, stride=[2, 2, 3, [1, 2], [2, 1]]) | some(r, 0.2, dilation=[2, 5, [1, 3]])
    config |= some(r, 0.7, padding=[1, 1, 2, 4, [0, 1], [0, 0, 1, 1], [3, 1, 0, 2]])
    config["layout"] = r.choice(["nchw", "nhwc", "nhwc", "nChw4c", "nChw8c", "nChw16c"])
    any_image = parse(config | {"shape": [1, groups * inputs, None, None]})
    hw = [max(any_image.bounds(name)[0], 1) + r.choice(MARGINS) for name in "hw"]
    height, width = r.choice([hw, hw, hw, [None, None], [None, None], [hw[0], None], [None, hw[1]]])
    config["shape"] = [r.choice([1, 1, 2, None]), groups * inputs, height, width]
    for name, fixed, typical in zip("hw", (height, width), hw, strict=True):
        if fixed is None and r.random() < 0.4:
            config.setdefault("sizes", {})[name] = {"typical": typical} | some(r, max=typical + 9)
    return config


def conv2d(r: Random):
    """In any types, with fixed or runtime sizes."""
    src = r.choice(["u8", "u8", "s8", "f32", "bf16", "f16", r.choice(FLOATS)])
    integer = src not in FLOATS
    weights = r.choice(["s8", "s8", "u8"] if integer else [src, src, src, r.choice(FLOATS), "s8", "u8"])
    config = _conv2d_geometry(r) | {"src": {"dtype": src}, "weights": {"dtype": weights}}
    config["src"] |= some(r, 0.6 * integer, zero_point="tensor")
    config["weights"] |= some(r, 0.3 * (weights not in FLOATS), zero_point=["tensor", "channel"])
    if integer and r.random() < 0.3:
        return config | {"dst": "s32"}  # the exact integers
    config["src"] |= some(r, 1 if integer else 0.15, scale="tensor")
    if weights not in FLOATS or r.random() < 0.15:
        config["weights"] |= {"scale": r.choice(["tensor", "channel"])} | some(r, 0.2, scale_dtype=["f16", "bf16"])
    config["dst"] = {"dtype": r.choice([src, src, "f32", r.choice(BYTE_TYPES)])}
    if config["dst"]["dtype"] in ("s8", "u8"):
        config["dst"] |= some(r, 0.8, scale="tensor", zero_point=["tensor", "tensor", "channel"])
    config["post_ops"] = post_ops(r, ["tensor", "channel", "full"])
    config |= some(r, 0.5, bias=["f32", "f32", "bf16", "f16", "s32"])
    plain = config["kernel"] == 3 and config["groups"] == 1 and not config.keys() & {"stride", "dilation"}
    algorithms = [
        "auto",
        "direct",
        *["winograd_2x3", "winograd_4x3"] * (plain and (not integer or config["layout"] == "nhwc")),
    ]
    return config | {"algorithm": r.choice(algorithms)}


FAMILIES = {family.__name__: family for family in (f32, floats, int8, compressed, brgemm, conv2d)}
