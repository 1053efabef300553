"""Forks, several streams in one call, and the masks that a decoder cannot honour."""

import ctypes
import functools
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kernelgen_client import ArgumentError, system
from kernelgen_client.models import frames
from kernelgen_client.models.cache import KVStore
from support import streamed
from support.compiled import compiled, opened
from support.graphs import Net, assert_close, floats, session, thorough
from support.streamed import CACHES, TEXT, WORDS, concatenating, counting, expected, merged, standard

MODELS = [counting, merged, thorough(standard), thorough(concatenating)]


@functools.cache
def built(model):
    return session(model())


def feed(model, stream, ids):
    return streamed.feed(model, stream.length, ids)


def step(model, stream, ids):
    return stream.run(["logits"], feed(model, stream, ids))[0]


def started(model, length, own=None):
    stream = (own or built(model)).stream()
    if length:
        step(model, stream, TEXT[:, :length])
    return stream


def assert_together_as_alone(model, own):
    lengths, counts = (0, 3, 90, 17, 0, 5), (4, 1, 1, 70, 1, 2)
    together, alone = ([started(model, length, own) for length in lengths] for _ in range(2))
    for _ in range(2):
        parts = [TEXT[:, x.length : x.length + count] for x, count in zip(together, counts, strict=True)]
        feeds = [feed(model, *pair) for pair in zip(together, parts, strict=True)]
        for stream, ids, (logits,) in zip(alone, parts, own.run_streams(together, None, feeds), strict=True):
            assert logits.tobytes() == step(model, stream, ids).tobytes()
            assert_close([logits], [expected(model, TEXT[:, : stream.length])])


@pytest.mark.parametrize("model", MODELS)
def test_streams_in_one_call_get_the_bits_that_they_get_alone(model):
    assert_together_as_alone(model, built(model))


def test_so_do_those_of_a_compiled_file(tmp_path):
    assert_together_as_alone(counting, opened(compiled(counting(), tmp_path / "m.kgm")))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{"weights": "u4"}, {"weights": "s8"}, {"precision": "high"}, {"precision": "low"}, {"cache": "s8"}]
)
def test_so_do_those_of_rounded_products(options):
    own = session(counting(), **options)
    streams = [started(counting, length, own) for length in (0, 2, 30, 7)]
    feeds = [feed(counting, x, TEXT[:, 100 : 100 + count]) for x, count in zip(streams, (9, 1, 1, 3), strict=True)]
    alone = [stream.fork().run(None, given)[0].tobytes() for stream, given in zip(streams, feeds, strict=True)]
    assert [logits.tobytes() for (logits,) in own.run_streams(streams, None, feeds)] == alone


@pytest.mark.parametrize("model", MODELS)
def test_each_product_runs_once_for_all_streams(model, monkeypatch):
    own = built(model)
    (program,) = own.variants.programs.values()
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)
    execute, calls = prototype(program._registers["execute"]), []
    counted = prototype(lambda *arguments: calls.append(1) or execute(*arguments))
    monkeypatch.setitem(program._registers, "execute", ctypes.cast(counted, ctypes.c_void_p).value)
    monkeypatch.setattr(program, "_idle_for_streams", [])

    def kernels(count):
        streams = [started(model, 2 + length) for length in range(count)]
        calls.clear()
        own.run_streams(streams, None, [feed(model, x, TEXT[:, :1]) for x in streams])
        return len(calls)

    products = 5
    assert kernels(4) == 4 * (kernels(1) - products) + products


@pytest.mark.parametrize("model", MODELS)
def test_the_state_is_found_whatever_its_names(model):
    stream = started(model, 6)
    address = stream._held.store.pages.address
    keys, logits = stream.run(["keys", "logits"], feed(model, stream, TEXT[:, 6:900]))
    assert keys.shape == (1, 2, 900, 16) and stream._held.store.pages.address == address
    assert_close([logits], [expected(model, TEXT[:, :900])])


def test_a_merged_decoder_still_takes_plain_calls_and_shares_its_encoders_part():
    own, stream = built(merged), started(merged, 4)
    assert stream.fork()._held.arrays["old_sound"] is stream._held.arrays["old_sound"]
    empty = dict.fromkeys([*CACHES, "old_sound"], np.zeros((1, 2, 0, 16), np.float32))
    _, *state = own.run(None, streamed.feed(merged, 0, TEXT[:, :4]) | empty | {"goes_on": [False]})
    feeds = streamed.feed(merged, 4, TEXT[:, 4:6]) | dict(zip(empty, state, strict=True)) | {"goes_on": [True]}
    assert_close(own.run(["logits"], feeds), [expected(merged, TEXT[:, :6])])
    with pytest.raises(ArgumentError):
        stream.run(None, streamed.feed(merged, 0, TEXT[:, 9:12]) | {"goes_on": [False], "sound": floats(1, 5, 31)})
    assert_close([step(merged, stream, TEXT[:, 4:5])], [expected(merged, TEXT[:, :5])])


def test_an_input_that_is_given_back_unchanged_is_fed_once():
    net = Net()
    x, past, cross = (net.input(name, [1, name, 4]) for name in ("x", "a", "b"))
    present = net.Concat(past, x, axis=1)
    own = session(
        net.model(net.Add(net.ReduceSum(present, [1]), net.ReduceSum(cross, [1])), present, net.Identity(cross))
    )
    stream, x, heard = own.stream(), floats(1, 2, 4), floats(1, 7, 4)
    with pytest.raises(ArgumentError, match="'b'"):
        stream.run(None, {"x": x})
    stream.run(None, {"x": x, "b": (changed := heard.copy())})
    changed[:] = 0
    stream.truncate(1)
    assert_close(stream.fork().run(None, {"x": x}), [x[:, :1] + x.sum(1) + heard.sum(1)])


def test_a_failed_call_changes_no_stream():
    streams = [started(counting, length) for length in (3, 0, 8)]
    feeds = [feed(counting, x, TEXT[:, x.length : x.length + 2]) for x in streams]
    for wrong, message in (
        ({"ids": np.array([[1, WORDS]])}, "out of range"),
        ({"ids": floats(1, 2)}, "expected int64"),
    ):
        with pytest.raises(ArgumentError, match=rf"streams\[2\]: .*{message}"):
            built(counting).run_streams(streams, None, [*feeds[:2], feeds[2] | wrong])
    assert [x.length for x in streams] == [3, 0, 8]
    results = built(counting).run_streams(streams, None, feeds)
    assert_close([logits for (logits,) in results], [expected(counting, TEXT[:, :end]) for end in (5, 2, 10)])


def test_a_call_goes_on_after_its_pauses_and_may_be_ended_at_one(monkeypatch):
    monkeypatch.setattr(frames, "_LEAST_PATIENCE", 1)
    monkeypatch.setattr(frames, "_MOST_PATIENCE", 1)
    own, pauses = session(counting()), []
    streams = [own.stream() for _ in range(12)]
    feeds = [feed(counting, x, TEXT[:, : 1500 + place]) for place, x in enumerate(streams)]

    def at_pause():
        pauses.append(1)
        if len(pauses) == 1:
            raise KeyboardInterrupt

    token = frames.at_pause.set(at_pause)
    try:
        with pytest.raises(KeyboardInterrupt):
            own.run_streams(streams, None, feeds)
        assert not any(x.length for x in streams)
        results = own.run_streams(streams, None, feeds)
    finally:
        frames.at_pause.reset(token)
    assert len(pauses) > 1
    assert_close([logits for (logits,) in results], [expected(counting, given["ids"]) for given in feeds])


@pytest.mark.parametrize("model", [counting, thorough(concatenating), thorough(merged)])
def test_a_cache_may_span_more_elements_than_32_bits_count(model, monkeypatch):
    monkeypatch.setattr(system, "reservable_bytes", lambda: 2**40)
    stream, ids = built(model).stream(), np.resize(TEXT, (1100, 3))
    step(model, stream, ids[:, :2])
    got = stream.run(["keys", "logits"], feed(model, stream, ids[:, 2:]))
    wanted = (
        built(model)
        .stream()
        .run(["keys", "logits"], {name: x[-1:] for name, x in streamed.feed(model, 0, ids).items()})
    )
    assert_close([x[-1:] for x in got], wanted)


def test_threads_fork_one_stream_and_run_the_forks():
    prompt = started(counting, 300)

    def continued(start):
        return step(counting, prompt.fork(), TEXT[:, start : start + 3])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(continued, range(40)))
    assert_close(results, [expected(counting, np.hstack([TEXT[:, :300], TEXT[:, i : i + 3]])) for i in range(40)])


def test_wrong_lists_are_refused():
    own, stream = built(counting), started(counting, 2)
    given = feed(counting, stream, TEXT[:, :1])
    assert own.run_streams([], None, []) == []
    for streams, feeds, message in (
        ([stream, stream], [given, given], r"streams\[1\]: it is streams\[0\] again"),
        ([stream, session(counting()).stream()], [given, given], r"streams\[1\]: it belongs to another session"),
        ([stream], [given, given], "one for each of 1 streams, got 2"),
        ([stream], given, "input_feeds: expected a list"),
        ([None], [given], "expected a stream"),
    ):
        with pytest.raises(ArgumentError, match=message):
            own.run_streams(streams, None, feeds)
    assert stream.length == 2


@pytest.mark.parametrize("model", MODELS)
def test_forks_never_disturb_each_other(model):
    draw, living = random.Random(1), [(started(model, 150), TEXT[:, :150])]
    for _ in range(250):
        place = draw.randrange(len(living))
        stream, ids = living[place]
        match draw.choice(["fork", "fork", "drop", "drop", "cut", "run", "run"]):
            case "fork":
                living.append((stream.fork(), ids))
            case "drop" if len(living) > 3:
                del living[place]
            case "cut":
                stream.truncate(max(stream.length - draw.choice([1, 5, 100]), 1))
                living[place] = stream, ids[:, : stream.length]
            case _:
                new = np.array([draw.choices(range(WORDS), k=draw.choice([1, 1, 3, 140]))])
                living[place] = stream, np.hstack([ids, new])
                assert_close([step(model, stream, new)], [expected(model, living[place][1])])


def test_a_fork_of_a_padded_batch_gets_the_slots_that_were_filled_later():
    stream, mask = built(counting).stream(), (np.arange(100) < [[100], [20]]).astype(np.int64)
    stream.run(None, {"ids": TEXT[:, :100].repeat(2, 0), "mask": mask})
    for position in (20, 21, 22):
        stream.fork()
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        stream = stream.fork()
        (logits,) = stream.run(None, {"ids": TEXT[0, [[80 + position], [position]]], "mask": mask})
    assert_close([logits[:1], logits[1:]], [expected(counting, TEXT[:, :end]) for end in (103, 23)])


def test_a_child_process_and_its_parent_do_not_disturb_each_other():
    stream = started(counting, 200)
    stream.fork()
    reading, writing = os.pipe()
    is_child = (child := os.fork()) == 0
    try:
        own = TEXT[:, 500:700] if is_child else TEXT[:, 900:1100]
        if is_child:
            os.read(reading, 1)
        step(counting, stream, own)
        fork = stream.fork()
        if not is_child:
            os.write(writing, b".")
            assert os.waitpid(child, 0)[1] == 0
        assert_close(
            [step(counting, fork, TEXT[:, :1])], [expected(counting, np.hstack([TEXT[:, :200], own, TEXT[:, :1]]))]
        )
        if is_child:
            os._exit(0)
    finally:
        if is_child:
            os._exit(1)
        os.close(reading)
        os.close(writing)


def private_bytes(store):
    text = Path("/proc/self/smaps").read_text()
    found = re.findall(r"^(\w+)-(\w+) .*?^Anonymous: +(\d+)", text, re.M | re.S)
    return sum(int(size) << 10 for start, end, size in found if int(start, 16) <= store.pages.address < int(end, 16))


def test_memory_follows_the_tokens_that_a_fork_has_of_its_own():
    past = floats(1, 4, 1024, 256)
    store = KVStore.holding([past], [2])
    fork = store.fork()
    assert private_bytes(store) == private_bytes(fork) == 0
    fork.pages.tokens(0, 2048)[:, :, 1024:] = past
    fork.advance([2048], 1024)
    assert private_bytes(fork) == past.nbytes == 512 * os.fstat(fork.pages.snapshot.descriptor).st_blocks
    assert np.array_equal(fork.copy_of(0, 2048), np.tile(past, (2, 1)))
    fork.truncate(1024)
    assert private_bytes(fork) == 0


def test_beams_reuse_the_pages_of_dropped_ones(monkeypatch):
    beams, reserve, mappings = [started(counting, 100)], system.reserve, []
    monkeypatch.setattr(system, "reserve", lambda *arguments: mappings.append(1) or reserve(*arguments))
    for position in range(80):
        beams = [beams[parent % len(beams)].fork() for parent in (0, 0, 1, 2, 1)]
        built(counting).run_streams(
            beams, None, [feed(counting, x, TEXT[:, [position + i]]) for i, x in enumerate(beams)]
        )
    assert len(mappings) <= 11


def test_without_address_space_or_descriptors_a_cache_is_copied(monkeypatch):
    monkeypatch.setattr(system, "reservable_bytes", lambda: 0)
    monkeypatch.setattr(system, "memory_file", lambda: os.open("", os.O_RDONLY))
    fork = started(counting, 70).fork()
    assert_close([step(counting, fork, TEXT[:, 70:400])], [expected(counting, TEXT[:, :400])])


@pytest.mark.parametrize("mask", [[0, 1, 1], [1, 0, 1], [1, 2, 0]])
def test_a_prompt_that_is_not_padded_on_the_right_is_refused(mask):
    feeds = {"ids": TEXT[:, :3].repeat(2, 0), "mask": np.array([[1, 1, 1], mask])}
    empty = dict.fromkeys(CACHES, np.zeros((2, 2, 0, 16), np.float32))
    for run in (built(counting).stream().run, lambda names, given: built(counting).run(names, given | empty)):
        with pytest.raises(ArgumentError, match="only counts the ones in 'mask'"):
            run(None, feeds)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 1, 0, 1], "only counts the ones"),
        ([1, 1, 1, 1, 0], "only counts the ones"),
        ([1, 0, 1, 1, 1], "cannot hide or show a token that is cached"),
        ([1, 1], "each of 3 cached and 2 new tokens, got 2"),
    ],
)
def test_a_later_mask_must_go_on_from_the_last(mask, message):
    stream = started(counting, 3)
    with pytest.raises(ArgumentError, match=message):
        stream.run(None, {"ids": TEXT[:, 7:9], "mask": np.array([mask])})
    assert_close([step(counting, stream, TEXT[:, 3:4])], [expected(counting, TEXT[:, :4])])
