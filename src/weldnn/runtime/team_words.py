"""The positions of the words that a team's threads share, for Python and for `executor.py`."""

LINE = 16
"""Words in a pair of cache lines, which processors fetch together."""

# The pool's words. Only the caller writes the first line, and then come the mailboxes.
ANNOUNCEMENT, STEP, RUN_FRAME, CLAIMS, PATIENCE, STOPPING, THREADS, HAS_LEADER = range(8)
MAILBOXES, MAILBOX = LINE, 3 * LINE
# A mailbox's words. Those that change at different moments lie in different lines.
RANGE, REPORTS, ASLEEP = range(0, MAILBOX, LINE)
MUTEX, CONDITION = ASLEEP + 1, ASLEEP + 9

# What each thread of an OpenMP region is given.
POOL, TICKETS, SERVE, THREAD_NUMBER, EXECUTE, CALL, RESULT = range(7)
