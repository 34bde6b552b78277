"""macOS' readings, from a stand-in for its library that fills the structures of XNU's headers.

cffi lays them out from their declarations, apart from the ctypes structures that memguard reads.
"""

import ctypes

import cffi
import pytest

from memguard.host import macos

GIB, PAGE = 2**30, 2**14

# bsd/sys/resource.h, each with the prefix `ri_`.
RUSAGE_INFO_V4 = """user_time system_time pkg_idle_wkups interrupt_wkups pageins wired_size
    resident_size phys_footprint proc_start_abstime proc_exit_abstime child_user_time
    child_system_time child_pkg_idle_wkups child_interrupt_wkups child_pageins child_elapsed_abstime
    diskio_bytesread diskio_byteswritten cpu_time_qos_default cpu_time_qos_maintenance
    cpu_time_qos_background cpu_time_qos_utility cpu_time_qos_legacy cpu_time_qos_user_initiated
    cpu_time_qos_user_interactive billed_system_time serviced_system_time logical_writes
    lifetime_max_phys_footprint instructions cycles billed_energy serviced_energy
    interval_max_phys_footprint runnable_time"""
ffi = cffi.FFI()
ffi.cdef(f"""
    struct rusage_info_v4 {{ uint8_t uuid[16]; uint64_t {", ".join(RUSAGE_INFO_V4.split())}; }};
    /* osfmk/mach/vm_statistics.h */
    struct vm_statistics64 {{
        uint32_t free_count, active_count, inactive_count, wire_count;
        uint64_t zero_fill_count, reactivations, pageins, pageouts, faults, cow_faults, lookups,
            hits, purges;
        uint32_t purgeable_count, speculative_count;
        uint64_t decompressions, compressions, swapins, swapouts;
        uint32_t compressor_page_count, throttled_count, external_page_count, internal_page_count;
        uint64_t total_uncompressed_pages_in_compressor;
    }};
""")


def fill(target, kind, fields):
    """Any field that isn't given has all its bits set, so that reading it shows."""
    assert ctypes.sizeof(target._obj) == ffi.sizeof(f"struct {kind}")
    ctypes.memset(target, 0xFF, ctypes.sizeof(target._obj))
    struct = ffi.cast(f"struct {kind} *", ctypes.addressof(target._obj))
    for name, value in fields.items():
        setattr(struct, name, value)


class Mac:
    """A Mac with 16 GiB, of which 2 are wired."""

    def __init__(self):
        self.processes, self.children, self.pages = {}, {}, {}

    def hold(self, *, resident, compressor=0, files=0):
        """Set how many GiB the programs' uncompressed data, the compressor and the cache take."""
        sizes = {
            "free_count": 14 - resident - compressor - files,
            "active_count": resident,
            "inactive_count": files,
            "wire_count": 2,
            "purgeable_count": 0,
            "compressor_page_count": compressor,
            "internal_page_count": resident,
        }
        self.pages = {name: round(size * GIB / PAGE) for name, size in sizes.items()}

    def proc_pid_rusage(self, pid, flavor, target):
        assert flavor == 4  # RUSAGE_INFO_V4
        if pid not in self.processes:
            return -1
        fill(target, "rusage_info_v4", self.processes[pid])
        return 0

    def proc_listchildpids(self, pid, target, size):
        found = self.children.get(pid, [])[: size // 4]
        target[: len(found)] = found
        return len(found)

    def host_statistics64(self, port, flavor, target, words):
        assert (port, flavor, words._obj.value) == (7, 4, 38)  # HOST_VM_INFO64 and its count
        fill(target, "vm_statistics64", self.pages)
        return 0


@pytest.fixture
def mac(monkeypatch):
    mac = Mac()
    monkeypatch.setattr(macos, "_library", lambda: mac)
    monkeypatch.setattr(macos, "_machine", lambda: (7, PAGE))
    monkeypatch.setattr(macos, "_seen", (b"", 0))
    return mac


def limit(held):
    ceiling = macos.ram(int(held * GIB))
    assert ceiling.total == pytest.approx(16 * GIB, rel=1e-4)
    return held + ceiling.free / GIB


def test_a_process_counts_by_its_footprint_and_not_by_what_is_resident(mac):
    mac.processes[5] = {
        "resident_size": 66_000_000,
        "phys_footprint": 13 * GIB,
        "lifetime_max_phys_footprint": 14 * GIB,
        "proc_start_abstime": 123,
        "proc_exit_abstime": 0,
    }
    assert macos.usage(5) == (13 * GIB, 14 * GIB, 123)
    mac.processes[5]["proc_exit_abstime"] = 456
    assert macos.usage(5) is macos.usage(6) is None


def test_descendants_are_found_through_their_parents(mac):
    mac.children = {1: [2, 9], 2: [3, 4], 4: [5]}
    assert list(macos.descendants(2).items()) == [(3, 2), (4, 2), (5, 4)]


def test_a_cell_may_have_the_room_that_compressing_idle_programs_makes(mac):
    mac.hold(resident=12.5, files=1)
    # Only 1.5 GiB are free or inactive.
    assert limit(0.5) == pytest.approx(11.1, abs=0.1)


def test_its_own_data_must_fit_in_the_ram_that_is_not_wired(mac):
    mac.hold(resident=3)
    assert limit(1) == pytest.approx(14)


def test_no_room_is_left_once_the_pressure_is_critical(mac):
    uncompressed = 1.2 * 0.29 * 14
    mac.hold(resident=uncompressed, compressor=14 - uncompressed)
    assert limit(9) == pytest.approx(9, abs=0.01)


def test_the_limit_stays_as_data_is_compressed_and_falls_if_it_compresses_badly(mac):
    mac.hold(resident=13)
    start = limit(1)
    mac.hold(resident=11, compressor=3)
    assert limit(5) == pytest.approx(start, abs=0.01)
    mac.hold(resident=9, compressor=5)
    assert limit(5) == pytest.approx(start - 2, abs=0.01)


def test_what_is_freed_counts_at_once_though_macos_repeats_its_statistics(mac):
    mac.hold(resident=8, compressor=6)
    assert limit(9) == pytest.approx(limit(1))
