"""``tcsolve info``: what this machine can do."""

from rich import box
from rich.filesize import decimal
from rich.table import Table

from tcsolve.cli.devices import missing_gpu, package_versions, settings_of
from tcsolve.cli.display import show, show_pairs
from tcsolve.device import named, profile_file
from tcsolve.driver.capacity import survey
from tcsolve.errors import DeviceUnavailableError
from tcsolve.io.errors import explain
from tcsolve.mpi.runtime import launched
from tcsolve.mpi.transports import describe


def run_info() -> None:
    transport = _transport()  # on every rank, since it starts MPI
    rank, _ = launched()
    if rank > 0:
        return
    table = Table(
        "device", "name", "free memory", "formats", "emulated", box=box.SIMPLE_HEAD, show_edge=False
    )
    for heading in ("largest n", "streamed", "formula"):
        table.add_column(heading, justify="right")
    devices = survey()
    for device in devices:
        formats = (" ".join(names) or "-" for names in (device.formats, device.emulated))
        sizes = (
            str(n or "-") for n in (device.largest_resident, device.largest_streamed, device.largest_formula)
        )
        table.add_row(device.name, device.label, decimal(device.free_bytes), *formats, *sizes)
    show(table)
    show()
    show_pairs([
        *missing_gpu(),
        ("profile", str(profile_file.location())),
        *((device.name, _settings(device.name)) for device in devices),
        ("MPI", transport),
        *package_versions(),
    ])  # fmt: skip


def _settings(name: str) -> str:
    try:
        named(name).require_libraries()
    except DeviceUnavailableError as error:
        return f"unusable: {explain(error)}"
    return settings_of(named(name))


def _transport() -> str:
    try:
        return describe()
    except (ImportError, RuntimeError) as error:
        return f"none: {explain(error)}"
