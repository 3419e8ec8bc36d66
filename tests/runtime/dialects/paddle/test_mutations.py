"""A damaged file loads or gives an opstep.Error, and whatever loads can be stepped."""

import contextlib
import json
import os
import random

import pytest

import opstep
from tests.runtime.dialects.paddle.editing import copy_of, program_file
from tests.runtime.dialects.paddle.models import FIXTURES, cases

ROUNDS = int(os.environ.get("OPSTEP_MUTATIONS", 100))
ODD_VALUES = [None, True, -1, 0, 1, 7, 2**31, 2**70, 0.5, "", "x", "p", "1.if", "2.yield", "\ud800", [], [0], {}]


def with_other_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 1, 0x7F, 0xFF, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def with_other_json(data, rng):
    """Changed bytes seldom leave JSON that parses."""
    file = json.loads(data)
    holders = [file]
    for holder in holders:
        holders += [
            item
            for item in (holder.values() if isinstance(holder, dict) else holder)
            if item and type(item) in (dict, list)
        ]
    holder = rng.choice(holders)
    key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice([*ODD_VALUES, json.loads(json.dumps(rng.choice(holders)))])
    return json.dumps(file).encode()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("legacy/control", None),
        ("legacy/sequences", None),
        ("legacy/images", None),
        ("legacy/first_generation", None),
        ("pir/control", None),
        ("pir/images", None),
        ("pir/control", "model.pdiparams"),
    ],
)
def test_mutated_files(name, file, tmp_path):
    folder = copy_of(name, tmp_path)
    path = folder / file if file else program_file(folder)
    original, feed = path.read_bytes(), cases(FIXTURES / name)[0][0]
    stepped = 0
    for seed in range(ROUNDS):
        path.write_bytes(
            (with_other_json if path.suffix == ".json" else with_other_bytes)(original, random.Random(seed))
        )
        with contextlib.suppress(opstep.Error):
            session = opstep.debug(folder, feed)
            while session.position < 300 and session.step().reason == "step":
                pass
            assert all(isinstance(text, str) for text in (repr(session), *session.notes))
            session.seek(0)
            stepped += 1
    assert 0 < stepped < ROUNDS
