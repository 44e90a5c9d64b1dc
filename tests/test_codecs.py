"""Seeded properties of the wire codecs, against openpi's and msgpack-numpy's own."""

import contextlib

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from openpi_client import msgpack_numpy as openpi

import vlatune
from vlatune.spec import ModalityGroups, PolicySpec
from vlatune.wire import codecs
from vlatune.wire.openpi import read_spec, write_spec

pytestmark = pytest.mark.unit

TYPES = ["u1", "i2", ">i4", "i8", "f2", "f4", ">f8", "?"]
PEERS = {
    "openpi": (openpi.packb, openpi.unpackb),
    "msgpack_numpy": (
        lambda message: msgpack.packb(message, default=msgpack_numpy.encode),
        lambda data: msgpack.unpackb(data, object_hook=msgpack_numpy.decode),
    ),
}


def any_array(generator):
    """Of any type and rank, maybe empty, and in any memory layout."""
    shape = generator.integers(0, 5, generator.integers(1, 5))
    array = generator.uniform(0, 100, shape).astype(generator.choice(TYPES))
    return [array, array.T, array[::2], array[..., ::-1]][generator.integers(4)]


@pytest.mark.parametrize("name", PEERS)
def test_any_array_crosses_in_both_directions(name):
    generator, (pack, unpack), codec = np.random.default_rng(0), PEERS[name], getattr(codecs, name)
    for _ in range(500):
        sent = {"a": [{"b": (array := any_array(generator))}], "text": "größe"}
        ours, dialect = codecs.unpack(pack(sent))
        assert dialect is codec
        for got in (ours, unpack(codecs.pack(sent, codec))):
            np.testing.assert_array_equal(got["a"][0]["b"], array, strict=True)
            assert got["text"] == "größe"


@pytest.mark.parametrize("codec", [codecs.openpi, codecs.npy, codecs.msgpack_numpy])
def test_any_corruption_is_read_or_refused_as_bad_input(codec):
    generator, read = np.random.default_rng(0), 0
    for _ in range(2000):
        data = bytearray(codecs.pack({"state": any_array(generator)}, codec))
        for place in generator.integers(len(data), size=generator.integers(1, 4)):
            data[place] = generator.integers(256)
        with contextlib.suppress(vlatune.InputError):
            codecs.unpack(
                bytes(data[: generator.choice([len(data), generator.integers(len(data))])])
            )
            read += 1
    assert 0 < read < 1000


def test_a_spec_keeps_its_groups_and_their_order_over_the_wire():
    groups = ModalityGroups({"right": 2, "left": 1}, {"hand": 1, "arm": 1})
    sent = codecs.pack(write_spec(PolicySpec(4, 2, 1, 1, groups=groups)))
    received = read_spec(codecs.unpack(sent)[0]).groups
    assert list(received.state.items()) == [("right", 2), ("left", 1)]
    assert list(received.action) == ["hand", "arm"]
