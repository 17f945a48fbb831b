"""What keeps an MPI job from hanging when one rank fails, is interrupted or exits.

Every collective call runs in the context of `call`, on the private `communicators` of the user's own.

1. A `rendezvous` opens the call, so that it begins on all ranks or on none.
2. The ranks hold one of their `votes` before each exchange, and there learn of a failure on any rank.
3. After a failure they share the exception (`failures`), and every rank raises it.

`signals` delays an interrupt until the next vote, and `shutdown` tells the other ranks of an exit.
"""
