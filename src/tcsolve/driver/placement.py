"""Which device solves a problem, and where A lives meanwhile. Memory is checked before work starts."""

import functools
import logging
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device, device_of, gpu, gpu_count, named, to_host
from tcsolve.device.cuda.upload import chunk_bytes
from tcsolve.device.profile import Profile
from tcsolve.driver.analysis import Analysis, Draft, Findings, Plan, survey
from tcsolve.driver.cost import HOST_LINK, Cost
from tcsolve.driver.strategy import Strategy, choose_blocking
from tcsolve.errors import DeviceUnavailableError, not_finite
from tcsolve.factors.method import Method
from tcsolve.factors.scaling import Scaled
from tcsolve.matrix.comm import SOLO, Comm
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import WHOLE
from tcsolve.options import Settings
from tcsolve.precision import Precision

log = logging.getLogger("tcsolve")
Mode = Literal["resident", "streamed"]
Keep = Literal["borrow", "copy", "own"]  # the caller's array may be kept; it may not; it is ours already
_LEAST_SECONDS_FOR_GPU = 0.1  # modelled CPU seconds below which CUDA is not even started
UNCHECKED = 2**27  # bytes of host memory that are allocated without a check of what is free


class Handover(NamedTuple):
    """What is known when factors may come from elsewhere: from the matrix before, or from a file."""

    stored_maxima: Array | None = None  # of the local rows, if they have been scanned
    device: Device | None = None  # where the earlier factors are
    spare: int = 0  # their bytes, which are free again before new ones are made


def choose_device(
    home: Device, settings: Settings, cost: Cost | None, native: Precision, comm: Comm = SOLO
) -> Device:
    """Apply the `device` option. `cost` is the CPU's, or None if there is no dense factorization."""
    if settings.device not in (None, "cuda"):
        return named(settings.device)
    if home.is_gpu:
        return home
    if settings.device == "cuda":
        return gpu(comm.choose_gpu())
    if cost is None:
        return CPU
    wants_tensor_cores = any(p.tensor_core for p in settings.ladder)
    on_host = comm.bcast(cost.best(False, native))
    if (on_host < _LEAST_SECONDS_FOR_GPU and not wants_tensor_cores) or not all(comm.allgather(gpu_count())):
        return CPU
    candidate = gpu(comm.choose_gpu())
    on_gpu = cost._replace(profile=candidate.profile)
    with_upload = on_gpu.best(True, native) + on_gpu.reads(8, HOST_LINK)
    pays = comm.bcast(wants_tensor_cores or with_upload < on_host)
    serves = pays and all(map(candidate.has_format, settings.ladder)) and _try_libraries(candidate)
    return candidate if all(comm.allgather(serves)) else CPU


def choose_home_of_formula(name: str | None, comm: Comm = SOLO) -> Device:
    """A formula takes any GPU, at any order, and never leaves it, so that f knows which library it gets."""
    if name is not None:
        return named(name)
    if not all(comm.allgather(gpu_count())):
        return CPU
    candidate = gpu(comm.choose_gpu())
    return candidate if all(comm.allgather(_try_libraries(candidate))) else CPU


@functools.cache
def _try_libraries(device: Device) -> bool:
    """Return whether a GPU that the caller did not ask for can be used. If it cannot, that is logged once."""
    try:
        device.require_libraries()
    except DeviceUnavailableError as error:
        log.warning("solving on the CPU and not on %s: %s", device.name, error)
        return False
    return True


def _agree_on_profile(device: Device, comm: Comm) -> Profile:
    """Return rank 0's settings. A grid always looks ahead, to hide its messages, if that is safe."""
    profile = comm.bcast(device.profile)
    wanted = profile.lookahead or comm.size > 1
    return replace(profile, lookahead=wanted and all(comm.allgather(device.can_overlap)))


def require_formats(device: Device, ladder: tuple[Precision, ...]) -> None:
    device.require_libraries()
    for precision in ladder:
        if device.is_gpu and not device.has_format(precision):
            need = precision.capability
            reason = f"needs compute capability {need / 10}" if need else "is only ever emulated"
            raise DeviceUnavailableError(
                f"{device.name} ({device.label}) cannot factor in {precision.name}, which {reason}: "
                "choose precision='auto' or 'fp16', or emulate it with device='cpu'"
            )


class Placement:
    """Keeps A on its device if there is room beside the factors, and otherwise on the host."""

    def __init__(self, source: Matrix, device: Device, keep: Keep, settings: Settings) -> None:
        if len(set(source.comm.allgather(device.is_gpu))) > 1:
            raise ValueError(
                "some ranks hold their share on a GPU and some on the host; pass device= to choose"
            )
        local = source.local if device_of(source.local) in (CPU, device) else to_host(source.local)
        self.matrix = replace(source, local=local, device=device, comm=source.comm.on(device))
        self.matrix = self.matrix.with_formula(device=device)
        self.profile = _agree_on_profile(device, source.comm)
        self.spare = 0  # bytes of factors that are released before the next are made
        self.may_compact = True  # until factors in 16 bits have shown that A needs a tournament
        self._draft: Draft | None = None  # which is used or released before factors are made
        self._settings = settings
        self._borrowed = source.local if keep == "borrow" else None
        self._must_copy = keep == "copy" and local is source.local
        self._scaled: dict[object, Scaled] = {}  # by the function that scales, which methods may share

    @property
    def device(self) -> Device:
        return self.matrix.device

    @property
    def is_streamed(self) -> bool:
        return device_of(self.matrix.local) is not self.device and not self.matrix.formula

    @property
    def nbytes(self) -> int:
        """The size of our own copy of A."""
        return 0 if self._must_copy or self.matrix.local is self._borrowed else self.matrix.local.nbytes

    def choose_method(self, strategy: Strategy) -> Method:
        choices = strategy.precision, self._settings, self.profile
        return choose_blocking(strategy.method, self.matrix, *choices, self._draft_bytes, self.may_compact)

    @property
    def _draft_bytes(self) -> int:
        return self._draft.work.nbytes if self._draft else 0

    def scale(self, method: Method, analysis: Analysis) -> Scaled:
        if method.scale not in self._scaled:
            self._scaled[method.scale] = method.scale(self.matrix, analysis.row_maxima, analysis.diagonal)
        return self._scaled[method.scale]

    def offer_draft(self, scaled: Scaled, method: Method) -> Scaled:
        """Give `scaled` the work matrix of the first pass if `method` can use it, or else release it."""
        draft, self._draft = self._draft, None
        if draft and draft.serves(scaled, method):
            scaled.drafts.append(Matrix.single(draft.work, self.device, method.blocking.block))
        return scaled

    # ---- Memory. Looking for room may release what CuPy's pool holds unused.

    def _count_bytes(self, strategy: Strategy) -> dict[Mode, int]:
        """Return the free bytes that the device must have now, for each place that A can have."""
        method = self.choose_method(strategy)
        workspace = method.workspace(self.matrix) - min(
            self.spare + self._draft_bytes, method.work_bytes(self.matrix)
        )
        size = self.matrix.local.nbytes
        workspace += self.matrix.formula.scratch if self.matrix.formula else 0
        needs: dict[Mode, int] = {"resident": workspace}
        if self.is_streamed or self._must_copy:
            needs["resident"] += size
        if self.device.is_gpu:
            gained = 0 if self.is_streamed else self.nbytes
            needs["streamed"] = workspace + 2 * chunk_bytes(size) - gained
        return needs

    def find_room(self, strategy: Strategy, released: int = 0) -> Mode | None:
        """Return how this process can carry out `strategy`, if at all, once so many bytes are `released`."""
        needs = self._count_bytes(strategy)
        if not self.device.is_gpu and needs["resident"] < UNCHECKED:
            return "resident"
        sharers = self.matrix.comm.ranks_per_device
        free = self.device.reclaim(needs["resident"] * sharers) // sharers
        return next((mode for mode, need in needs.items() if need <= free + released), None)

    def find_room_everywhere(self, strategy: Strategy) -> bool:
        return all(self.matrix.comm.allgather(self.find_room(strategy) is not None))

    def require_room(self, strategy: Strategy, released: int = 0) -> Mode:
        if mode := self.find_room(strategy, released):
            return mode
        need = self._count_bytes(strategy)["streamed" if self.device.is_gpu else "resident"]
        free = self.device.free_bytes() // self.matrix.comm.ranks_per_device + released
        advice = "use device='cpu' or " if self.device.is_gpu else ""
        m, n = self.matrix.shape
        raise MemoryError(
            f"{strategy.precision.name} factors of a {m} x {n} matrix need {need / 2**30:.3g} GiB of memory "
            f"on {self.device.name}, which has {free / 2**30:.3g} GiB free: free some, or {advice}spread "
            "the matrix over more devices with tcsolve.mpi"
        )

    def load(
        self, strategy: Strategy, request: Request, stored_maxima: Array | None, plan: Plan | None
    ) -> Findings:
        """Read A for the first time, uploading or copying it as needed. With a `plan`, round it as well."""
        a = self.matrix
        is_resident = self.require_room(strategy) == "resident"
        order: Literal["C", "F"] = "C" if a.is_by_rows else "F"
        uploads = self.is_streamed and is_resident
        copy = self.device.xp.empty(a.local.shape, a.dtype, order) if uploads else None
        # A copy to the host may need a draft's room, and may change the memory order.
        if plan and (is_resident or self.is_streamed or not self._must_copy):
            found, self._draft = survey(a, plan, into=copy)
        else:
            found = Findings(a.scan(into=copy) if uploads or stored_maxima is None else stored_maxima)
        is_finite = np.isfinite(found.row_maxima).all()
        if not is_finite:
            self._draft = None
            if request.check_finite:
                raise not_finite("a")
        if copy is None and self._must_copy and self.device is CPU:
            CPU.convert(copy := np.empty(a.local.shape, a.dtype, order), a.local)  # on several threads
        elif copy is None and self._must_copy:
            copy = a.local.copy(order) if self.is_streamed or is_resident else to_host(a.local)
        if copy is not None:
            self.matrix = replace(a, local=copy)
        self._must_copy = False
        if self.is_streamed:
            log.debug("A does not fit beside its factors on %s, so it is streamed", self.device.name)
        if a.part == WHOLE or a.formula:
            return found._replace(row_maxima=a.merge_maxima(found.row_maxima))
        # Cholesky is scaled by its diagonal, and needs to know only that the triangle is finite.
        return found if is_finite and request.problem.is_positive else Findings(self.matrix.row_maxima())

    def make_room(self, strategy: Strategy) -> None:
        """Move A back to the host if the factors need its place, and the work too if that is not enough."""
        name, comm = strategy.precision.name, self.matrix.comm
        to_cpu = self.device.is_gpu and not self.matrix.formula and not self.find_room_everywhere(strategy)
        moves = to_cpu or (self.find_room(strategy) == "streamed" and not self.is_streamed)
        if moves:
            local, self._draft = self.matrix.local, None
            if self._borrowed is not None and device_of(self._borrowed) is CPU:
                local = self._borrowed
            elif not self.is_streamed and local.nbytes > CPU.free_bytes():
                raise MemoryError(f"{name} factors need A's place on the GPU, and the host has no room for A")
            self.matrix = replace(self.matrix, local=to_host(local))
        if to_cpu:
            if comm.rank == 0:
                log.warning("%s factors do not fit on %s; finishing on the CPU", name, self.device.name)
            self.matrix = replace(self.matrix, device=CPU, comm=comm.on(CPU))
            self.profile = _agree_on_profile(CPU, self.matrix.comm)
        if any(self.matrix.comm.allgather(moves)):
            self._scaled.clear()  # they refer to A where it was
