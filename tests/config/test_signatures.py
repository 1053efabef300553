from kernelgen.config import parse


def arguments(**config):
    return [(a.name, a.role, a.dtype, a.shape) for a in parse(config).signature().arguments]


def test_compressed_matmul():
    weights = {"dtype": "u4", "transposed": True, "const": True, "scale": "group", "zero_point": "channel"}
    assert arguments(
        op="matmul", batch=None, m=None, n=10, k=33, bias="bf16",
        src={"scale": "row"},
        weights=weights | {"group": 16, "scale_dtype": "f16"},
        dst={"dtype": "u8", "transposed": True, "scale": "tensor"},
        post_ops=["sum", {"op": "mul", "arg": "gate"}],
    ) == [
        ("src", "input", "f32", ("batch", "m", 33)),
        ("weights", "const", "u8", (10, 17)),
        ("src_scale", "input", "f32", ("batch", "m")),
        ("weights_scale", "const", "f16", (3, 10)),
        ("weights_zero_point", "const", "s32", (10,)),
        ("bias", "input", "bf16", (10,)),
        ("gate", "input", "f32", ("batch", 10, "m")),
        ("dst_scale", "input", "f32", ()),
        ("dst", "inout", "u8", ("batch", 10, "m")),
    ]  # fmt: skip


def test_brgemm_addressing():
    config = {"op": "brgemm", "m": 2, "n": 3, "k": 4, "src": "u8", "weights": {"dtype": "s8", "transposed": True}}
    assert arguments(**config, addressing="offset", virtual_padding=True, beta=1) == [
        ("src", "input", "u8", ("src_size",)),
        ("weights", "input", "s8", ("weights_size",)),
        ("src_offsets", "input", "s64", ("count",)),
        ("weights_offsets", "input", "s64", ("count",)),
        ("pad_top", "input", "s32", ("count",)),
        ("pad_bottom", "input", "s32", ("count",)),
        ("acc", "input", "s32", (2, 3)),
        ("dst", "output", "f32", (2, 3)),
    ]
    weights = parse(config | {"addressing": "address"}).signature()["weights"]
    assert (weights.shape, weights.list) == (("count", 3, 4), True)


def test_dst_may_be_only_an_input_of_its_own_shape_and_type():
    chain = [{"op": "add", "arg": "same"}, {"op": "add", "arg": "narrow", "dtype": "f16"}]
    chain.append({"op": "add", "arg": "column", "broadcast": "row"})
    config = {"op": "brgemm", "m": 2, "n": 3, "k": 4, "beta": 1, "post_ops": chain}
    assert parse(config).signature()["dst"].may_alias == ("acc", "same")
    assert parse(config | {"dst": "f16"}).signature()["dst"].may_alias == ("narrow",)


def test_blocked_convolution():
    window = {"kernel": [3, 2], "stride": [2, 1], "dilation": [1, 3], "padding": [1, 0, 2, 0]}
    assert arguments(op="conv2d", shape=[None, 10, 9, 7], out_channels=18, groups=2, layout="nChw8c", **window) == [
        ("src", "input", "f32", ("n", 2, 9, 7, 8)),
        ("weights", "const", "f32", (18, 5, 3, 2)),
        ("dst", "output", "f32", ("n", 3, 5, 4, 8)),
    ]


def test_quantised_convolution_of_any_image():
    quantised = {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"}
    assert arguments(
        op="conv2d", shape=[1, 3, None, None], out_channels=5, kernel=3, layout="nhwc", bias="s32",
        src=quantised, weights={"dtype": "s8", "scale": "channel", "zero_point": "tensor"}, dst=quantised,
        post_ops=[{"op": "add", "arg": "residual", "dtype": "u8"}],
    ) == [
        ("src", "input", "u8", (1, "h", "w", 3)),
        ("weights", "const", "s8", (5, 3, 3, 3)),
        ("src_scale", "input", "f32", ()),
        ("src_zero_point", "input", "s32", ()),
        ("weights_scale", "const", "f32", (5,)),
        ("weights_zero_point", "const", "s32", ()),
        ("bias", "input", "s32", (5,)),
        ("residual", "input", "u8", (1, "out_h", "out_w", 5)),
        ("dst_scale", "input", "f32", ()),
        ("dst_zero_point", "input", "s32", ()),
        ("dst", "output", "u8", (1, "out_h", "out_w", 5)),
    ]  # fmt: skip


def test_shuffle():
    assert arguments(op="shuffle", shape=[2, 6, 5], groups=3, layout="nhwc", dtype="u8") == [
        ("src", "input", "u8", (2, 5, 6)),
        ("dst", "output", "u8", (2, 5, 6)),
    ]


def test_a_shuffles_spatial_sizes_are_named_from_the_last():
    shapes = [arguments(op="shuffle", shape=[None, 6, *[None] * rank], groups=3)[0][3] for rank in range(4)]
    assert shapes == [("n", 6), ("n", 6, "w"), ("n", 6, "h", "w"), ("n", 6, "d", "h", "w")]


def test_recurrent_outputs():
    postgemm = {"op": "rnn_postgemm", "batch": None, "hidden": 4, "dst": {"strided": True}}
    outputs = parse(postgemm | {"copy": True, "training": True}).signature().arguments[2:]
    assert [(a.name, a.strided) for a in outputs] == [("dst", True), ("dst_copy", True), ("workspace", True)]
    lstm = parse({"op": "rnn", "cell": "lstm", "steps": None, "batch": 2, "input": 3, "hidden": 5}).signature()
    assert lstm["weights_ih"].shape == (20, 3)
    assert [(a.name, a.may_alias) for a in lstm.arguments[-3:]] == [("dst", ()), ("h_n", ("h0",)), ("c_n", ("c0",))]
