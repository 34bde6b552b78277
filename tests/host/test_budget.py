"""The limit and its source, on file trees shaped like other machines'."""

import json
import os
import subprocess
import sys

import pytest

import memguard
from memguard import host, settings
from memguard.errors import OptionError
from memguard.host import facilities

MIB, GIB = 2**20, 2**30
USED = 200 * MIB
V2_MOUNT = "30 25 0:26 {top} {place} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNT = "40 36 0:36 {top} /sys/fs/cgroup/{name} rw,relatime - cgroup cgroup rw,{name}\n"
ROOT_MOUNT = V2_MOUNT.format(top="/", place="/sys/fs/cgroup")


def v2(folder, limit, current=USED, cache=0, shmem=0):
    stat = (
        f"anon {current - cache - shmem}\nfile {cache + shmem}\nshmem {shmem}\n"
        f"inactive_file {cache // 2}\nactive_file {cache // 2}\nslab_reclaimable 0\n"
    )
    files = {"memory.max": limit, "memory.current": current, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


def v1(folder, limit, usage=USED, cache=0, inherited=None):
    stat = (
        f"inactive_file 0\nhierarchical_memory_limit {inherited or limit}\n"
        f"total_inactive_file {cache}\ntotal_active_file 0\n"
    )
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Builds a machine with 64 GiB of RAM, 60 of them available, where the kernel uses USED."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "MEMGUARD_", "MEM_LIMIT")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(host, "_ROOT", str(tmp_path))
    monkeypatch.setattr(host, "used", lambda: USED)

    def build(cgroup="0::/\n", mounts=ROOT_MOUNT, files=None):
        meminfo = f"MemTotal: {64 * MIB} kB\nMemFree: 5 kB\nMemAvailable: {60 * MIB} kB\n"
        proc = {"/proc/meminfo": meminfo, "/proc/self/cgroup": cgroup}
        for name, text in (proc | {"/proc/self/mountinfo": mounts} | (files or {})).items():
            path = tmp_path / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    build()
    return build


NO_LIMIT_V1 = 9223372036854771712
COLAB = "/var/colab/cgroup/jupyter-children"
JOB = "/system.slice/slurmstepd.scope/job_7"
SHAPES = {
    "bare machine": ("0::/user.slice", ROOT_MOUNT, v2("/sys/fs/cgroup/user.slice", "max"), None),
    "no cgroups": ("", "", {}, None),
    "garbled": ("junk", "a - b\n- -\n", {"/sys/fs/cgroup/memory.max": "?"}, None),
    "Kaggle": ("0::/", ROOT_MOUNT, v2("/sys/fs/cgroup", 30 * GIB), 30 * GIB),
    "Colab": (
        "0::/../../jupyter-children",
        ROOT_MOUNT + V2_MOUNT.format(top="/../../jupyter-children", place=COLAB),
        v2("/sys/fs/cgroup", "max") | v2(COLAB, 12 * GIB),
        12 * GIB,
    ),
    "Colab, paths not lining up": (
        "0::/../../jupyter-children",
        ROOT_MOUNT + V2_MOUNT.format(top="/", place=COLAB),
        v2("/sys/fs/cgroup", "max") | v2(COLAB, 12 * GIB),
        12 * GIB,
    ),
    "Kubernetes, tighter pod": (
        "0::/pod/box",
        ROOT_MOUNT,
        v2("/sys/fs/cgroup/pod", 2 * GIB) | v2("/sys/fs/cgroup/pod/box", 4 * GIB),
        2 * GIB,
    ),
    "Docker on v1": (
        "5:cpu:/docker/ab\n4:memory:/docker/ab\n0::/",
        "".join(V1_MOUNT.format(top="/docker/ab", name=name) for name in ("cpu", "memory")),
        v1("/sys/fs/cgroup/memory", 3 * GIB),
        3 * GIB,
    ),
    "v1 under a hidden ancestor": (
        "4:memory:/",
        V1_MOUNT.format(top="/", name="memory"),
        v1("/sys/fs/cgroup/memory", NO_LIMIT_V1, inherited=5 * GIB),
        5 * GIB,
    ),
    "v1 under a tighter hidden ancestor": (
        "4:memory:/",
        V1_MOUNT.format(top="/", name="memory"),
        v1("/sys/fs/cgroup/memory", 9 * GIB, inherited=5 * GIB),
        5 * GIB,
    ),
    "v1 unlimited": (
        "4:memory:/",
        V1_MOUNT.format(top="/", name="memory"),
        v1("/sys/fs/cgroup/memory", NO_LIMIT_V1),
        None,
    ),
    "container larger than RAM": ("0::/", ROOT_MOUNT, v2("/sys/fs/cgroup", 100 * GIB), None),
}


@pytest.mark.parametrize(("cgroup", "mounts", "files", "limit"), SHAPES.values(), ids=SHAPES)
def test_finds_the_tightest_limit(machine, cgroup, mounts, files, limit):
    machine(cgroup, mounts, files)
    expected = (limit, "the container") if limit else (60 * GIB + USED, "this machine's RAM")
    budget = memguard.budget()
    assert (budget.limit, budget.source) == expected
    assert (budget.used, budget.free) == (USED, budget.limit - USED)


def test_slurm_puts_its_limit_on_an_ancestor(machine):
    files = v2(f"/sys/fs/cgroup{JOB}", 8 * GIB) | v2(f"/sys/fs/cgroup{JOB}/step_0/task_0", "max")
    machine(f"0::{JOB}/step_0/task_0", files=files)
    assert (memguard.budget().limit, memguard.budget().source) == (8 * GIB, "SLURM")


def test_neighbours_and_shared_memory_count_but_page_cache_does_not(machine):
    machine(files=v2("/sys/fs/cgroup", 8 * GIB, USED + 7 * GIB, cache=4 * GIB, shmem=GIB))
    assert memguard.budget().limit == 5 * GIB
    mounts = V1_MOUNT.format(top="/", name="memory")
    machine("4:memory:/", mounts, v1("/sys/fs/cgroup/memory", 8 * GIB, USED + 7 * GIB, 6 * GIB))
    assert memguard.budget().limit == 7 * GIB


@pytest.mark.parametrize(
    ("environment", "limit", "source"),
    [
        ({"MEM_LIMIT": str(2 * GIB)}, 2 * GIB, "MEM_LIMIT"),
        ({"SLURM_MEM_PER_NODE": "4096"}, 4 * GIB, "SLURM"),
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "3"}, 3 * GIB, "SLURM"),
        ({"SLURM_MEM_PER_NODE": "0", "MEM_LIMIT": "lots"}, 60 * GIB + USED, "this machine's RAM"),
        ({"MEMGUARD_LIMIT": "1g", "MEM_LIMIT": str(2 * GIB)}, GIB, "MEMGUARD_LIMIT"),
    ],
)
def test_reads_the_environment(machine, monkeypatch, environment, limit, source):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (memguard.budget().limit, memguard.budget().source) == (limit, source)


@pytest.mark.parametrize(
    ("given", "limit", "source"),
    [
        ("2GiB", 2 * GIB, "the limit you gave"),
        ("50%", 4 * GIB, "the limit you gave"),
        ("+1g", USED + GIB, "the limit you gave"),
        (1000, 1000, "the limit you gave"),
        ("20GB", 8 * GIB, "the container"),
    ],
)
def test_a_given_limit_can_only_tighten(machine, monkeypatch, given, limit, source):
    machine(files=v2("/sys/fs/cgroup", 8 * GIB))
    monkeypatch.setitem(settings.configured, "limit", "100MB")
    budget = memguard.budget(given)
    assert (budget.limit, budget.free, budget.source) == (limit, max(0, limit - USED), source)


def test_the_cache_of_zfs_is_free_down_to_its_least_size(machine):
    stats = f"13 1 0x01 2 96 1 2\nname type data\nc_min 4 {GIB}\nsize 4 {3 * GIB}\nl2_size 4 {GIB}"
    machine(files={"/proc/spl/kstat/zfs/arcstats": stats})
    assert memguard.budget().free == 62 * GIB


def test_a_bad_size_shows_the_forms():
    with pytest.raises(OptionError, match="8GB"):
        memguard.budget("plenty")


def test_psutil_serves_where_there_is_no_proc(tmp_path, monkeypatch):
    import psutil

    exact = memguard.budget()
    monkeypatch.setattr(host, "_ROOT", str(tmp_path))
    monkeypatch.setattr(facilities, "available", lambda: facilities.Facilities(*[False] * 4))
    budget = memguard.budget()
    assert budget.source == "this machine's RAM"
    assert budget.used == pytest.approx(exact.used, rel=0.3, abs=50e6)
    assert budget.used < budget.limit <= psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform != "linux", reason="reads other processes' environments")
def test_mem_limit_is_shared_with_the_server_that_started_the_kernel():
    kernel = "import json, memguard; print(json.dumps(memguard.budget().to_dict()))"
    server = (
        "import subprocess, sys; held = b'1' * 150_000_000;"
        f"subprocess.run([sys.executable, '-c', {kernel!r}])"
    )
    environment = os.environ | {"MEM_LIMIT": "1000000000"}
    budget = json.loads(subprocess.check_output([sys.executable, "-c", server], env=environment))
    assert budget["source"] == "MEM_LIMIT"
    assert 810e6 < budget["limit"] < 850e6
