"""Entries with known bytes."""

import random

from kvferry.backends.entries import Address
from kvferry.backends.storage import Entry

NAMESPACE = b"sixteen bytes ns"
SIZE = 3000  # With its header, one block of a disk.


def address(number, namespace=NAMESPACE):
    return Address(namespace, number.to_bytes(36, "big"))


def payload(number, size=SIZE):
    return random.Random(number).randbytes(size)


def write(storage, numbers, namespace=NAMESPACE, label="org/model", size=SIZE):
    """A higher number was used later."""
    entries = [Entry(address(n, namespace), memoryview(payload(n, size)), n) for n in numbers]
    return storage.write(entries, label)


def outcomes(storage, numbers, size=SIZE):
    buffers = [memoryview(bytearray(size)) for _ in numbers]
    found = [outcome.value for outcome in storage.read(list(map(address, numbers)), buffers)]
    for number, outcome, buffer in zip(numbers, found, buffers, strict=True):
        assert outcome != "good" or buffer == payload(number, size)
    return found
