"""Frames of actix-workpool's protocol, in CBOR. Needs the package cbor2."""

import struct

import cbor2

VERSION, CBOR = 1, 3
HEADER = struct.Struct("<BBI")


def send(connection, **envelope):
    body = cbor2.dumps(envelope)
    connection.sendall(HEADER.pack(VERSION, CBOR, len(body)) + body)


def envelopes(connection):
    """Each envelope that arrives, until the other side closes."""
    stream = connection.makefile("rb")
    while header := stream.read(HEADER.size):
        _version, _codec, length = HEADER.unpack(header)
        yield cbor2.loads(stream.read(length))
