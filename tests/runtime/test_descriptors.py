import subprocess
import sys
from pathlib import Path

import pytest

RUNTIME = Path(__file__).parents[2] / "runtime"


@pytest.mark.parametrize("schema", ["archive/saved", "dialects/paddle/paddle"])
def test_a_descriptor_set_matches_its_proto_file(schema, tmp_path):
    proto, fresh = RUNTIME / f"{schema}.proto", tmp_path / "fresh.binpb"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I", proto.parent, "-o", fresh, proto], check=True)
    assert proto.with_suffix(".binpb").read_bytes() == fresh.read_bytes(), "run `make descriptors`"
