"""Free memory inside a container, on a copy of the files that Linux shows."""

import pytest

from opstep.runtime.primitives.memory import available_bytes


def version_2(folder, limit, usage, cached=0):
    stat = f"anon 5\nactive_file {cached}\ninactive_file {cached}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": usage, f"{folder}/memory.stat": stat}


TOP = "sys/fs/cgroup"
VERSION_1 = {
    f"{TOP}/memory/memory.limit_in_bytes": 9000,
    f"{TOP}/memory/memory.usage_in_bytes": 7000,
    f"{TOP}/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
}


def written(root, groups, files):
    for name, content in {"proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}".rstrip() + "\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/", version_2(TOP, 9000, 7000, cached=100), 2200),
        ("0::/job/step", version_2(f"{TOP}/job/step", "max", 10) | version_2(f"{TOP}/job", 5000, 1000), 4000),
        ("0::/", version_2(TOP, 9000, 9500), 0),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", VERSION_1, 2500),
    ],
)
def test_a_limit_on_the_group_or_on_one_around_it_counts(tmp_path, groups, files, free):
    assert available_bytes(written(tmp_path, groups, files)) == free


def test_without_a_limit_the_machine_counts(tmp_path):
    assert 2**20 < available_bytes(tmp_path / "not linux") < 2**50
    assert 2**20 < available_bytes(written(tmp_path, "0::/", version_2(TOP, 2**62, 7000))) < 2**50
