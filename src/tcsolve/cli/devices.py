"""The device that `check` and `tune` work on, and the facts about it that a bug report needs."""

import platform
from importlib import metadata

from tcsolve import __version__
from tcsolve.cli.errors import UsageError
from tcsolve.cli.ranks import Ranks
from tcsolve.device import Device, gpu, gpu_count, load_cupy, named
from tcsolve.device.cuda import toolkit
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.errors import DeviceUnavailableError
from tcsolve.io.errors import explain
from tcsolve.options import parse

Pairs = list[tuple[str, str]]


def chosen_device(name: str | None, ranks: Ranks) -> Device:
    """Return this rank's device, by default a GPU if it has one. A missing piece is raised on every rank."""
    try:
        parse({"device": name})
    except ValueError:
        raise UsageError(f"--device must be cpu, cuda or cuda:N, not {name!r}") from None
    if name != "cpu":
        ranks.bind_gpu()
    with ranks.together():
        try:
            device = named(name or ("cuda" if gpu_count() else "cpu"))
            device.require_libraries()
        except DeviceUnavailableError as error:
            raise DeviceUnavailableError(str(error).replace("device='cpu'", "--device cpu")) from error
    return device


def missing_gpu() -> Pairs:
    """The line that says why there is no GPU, if there is none."""
    try:
        gpu()
    except DeviceUnavailableError as error:
        return [("GPU", "none: " + explain(error).removesuffix(", or pass device='cpu'"))]
    return []


def settings_of(device: Device) -> str:
    """Say whether the profile or the defaults apply."""
    profile = device.profile
    source = "the profile's entry"
    if profile is device.defaults:
        source = "the defaults, for want of a usable entry"
    ahead = "on" if profile.lookahead and device.can_overlap else "off"
    return f'{source} "{device.kind()}" (block {profile.block}, leaf {profile.leaf}, look-ahead {ahead})'


def package_versions() -> Pairs:
    providers = metadata.packages_distributions()
    modules = "numpy", "scipy", "cupy", "mpi4py", "h5py"
    return [
        ("python", platform.python_version()),
        ("tcsolve", __version__),
        *((name, _installed(providers.get(name, [name])[0])) for name in modules),
    ]


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def cuda_facts(device: Cuda) -> Pairs:
    """Return the GPU's compute capability, the versions of NVIDIA's software, and its known defects."""
    major, rest = divmod(load_cupy().cuda.runtime.driverGetVersion(), 1000)  # 12040 is 12.4
    facts = [("capability", str(device.capability / 10)), ("driver", f"CUDA {major}.{rest // 10}")]
    for library in ("NVRTC", "cuBLAS", "cuSOLVER", "NCCL"):
        try:
            facts.append((library, toolkit.dotted(toolkit.version(library))))
        except DeviceUnavailableError:
            facts.append((library, "cannot be loaded"))
    defects = [str(defect) for defect in toolkit.defects(device.capability)]
    return facts + [("known defect", defect) for defect in defects or ["none"]]
