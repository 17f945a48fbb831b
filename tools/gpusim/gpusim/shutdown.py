"""ncclCommDestroy and ncclCommAbort from exit handlers and destructors, when Python can no longer answer.

They wait for the peers as at any other time. For that, each live communicator leaves a shell script.
"""

import ctypes
import shlex

from . import communicator
from .machine import machine
from .native import NAMES, build

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static struct { unsigned long handle; char *script; } live[4096];
static int count;
int destroy, abandon;
void leave(unsigned long handle, char *script) {
    if (count < 4096) live[count].handle = handle, live[count++].script = strdup(script);
}
unsigned long dispatch(int number, unsigned long *words) {
    for (int i = 0; i < count && (number == destroy || number == abandon); i++)
        if (live[i].handle == words[0] && system(live[i].script)) {
            fputs("gpusim: deadlock: a communicator is closed at exit, and a peer lives on\n", stderr);
            _exit(70);
        }
    return 0;
}
"""


def script(comm):
    def file(notice, sender, receiver):
        return shlex.quote(comm.file(notice, sender, receiver))

    steps = [f"touch {file('aborted', comm.rank, peer)}" for peer in comm.peers]
    for peer in comm.peers:
        notices = [file(notice, peer, comm.rank) for notice in ("destroyed", "aborted")]
        has_left = f"[ -e {notices[0]} -o -e {notices[1]} -o ! -e /proc/{comm.processes[peer]}/exe ]"
        steps.append(f"until {has_left}; do sleep 0.01; done; rm -f {' '.join(notices)}")
    return f"timeout --foreground {communicator.PATIENCE} sh -c {shlex.quote('; '.join(steps) or ':')}"


def hand_over():
    """Return the address of the C function that answers from now on."""
    library = build(SOURCE)
    for variable, name in ("destroy", "ncclCommDestroy"), ("abandon", "ncclCommAbort"):
        ctypes.c_int.in_dll(library, variable).value = NAMES.index(name)
    for handle, comm in list(machine.objects.items()):
        if isinstance(comm, communicator.Communicator):
            library.leave(ctypes.c_ulong(handle), script(comm).encode())
            for path in comm.inbox():
                if "-destroyed-" not in path.name and "-aborted-" not in path.name:
                    path.unlink(missing_ok=True)
    return ctypes.cast(library.dispatch, ctypes.c_void_p).value
