"""Random point-to-point programs that are legal, and that have one possible outcome.

A program is one list of steps, of which each rank takes its own. A step blocks only for what an
earlier step has started, so it needs no buffering and cannot deadlock. Each receive's source and
tag, wildcards included, fit just one message under MPI's rules of order.
"""

import random
from dataclasses import dataclass, field

from tests.support.messages import INLINE, MIB, RTS_SIZE

SIZES = [0, 1, 8, 255, 257, 4041, 8256, 300_000, MIB + 5]
SIZES += [size + step for size in (RTS_SIZE, INLINE) for step in (-1, 0, 0, 1)]
KINDS = ["host"] * 4 + ["device"] * 4 + ["pool", "vmm", "managed", "pinned"]
COMPLETIONS = [
    f"{verb}{scope}"
    for verb in ("Wait", "Test", "wait", "test")
    for scope in ("", "all", "any", "some")
]


@dataclass(eq=False)
class Letter:
    number: int
    source: int
    dest: int
    tag: int
    size: int
    is_object: bool
    source_kind: str
    target_kind: str
    is_written_late: bool  # by work that is still queued on the stream when the send starts
    spare: int  # bytes of the receive buffer beyond the message
    pattern: tuple = ()  # the source and tag that its receive asks for; None is a wildcard


@dataclass(eq=False)
class Step:
    rank: int | None  # None for every rank
    action: str
    call: str = ""
    sent: Letter | None = None
    received: Letter | None = None
    started: list = field(default_factory=list)  # earlier steps, for this one to complete
    through_mpi4py: bool = False

    def __repr__(self):
        return f"{self.rank}: {self.action} {self.call} {self.sent or ''} {self.received or ''}"


class Generator:
    def __init__(self, seed, ranks):
        self.random, self.ranks = random.Random(seed), ranks
        letters = [self._letter(number) for number in range(self.random.randint(4, 16))]
        self.unsent, self.unmatched = list(letters), list(letters)
        self.unreceived = set(letters)
        self.taken, self.pending, self.steps = [], [], []

    def program(self):
        moves = [self._send, self._send, self._receive, self._receive, self._exchange]
        moves += [self._probe, self._receive_taken, self._complete]
        while self.unsent or self.unreceived or self.pending:
            self.random.choice(moves)()
        return self.steps

    def _letter(self, number):
        choice, chance = self.random.choice, self.random.random
        # Most go between two ranks, so that queues form.
        source, dest = (choice([0, 0, 1, 1, *range(self.ranks)]) for _ in range(2))
        return Letter(
            number, source, dest, choice([0, 0, 1, 32767]), choice(SIZES), chance() < 0.2,
            choice(KINDS), choice(KINDS), chance() < 0.3, choice([0, 0, 1, RTS_SIZE, INLINE]),
        )  # fmt: skip

    def _add(self, *arguments, pends=False, **keywords):
        self.steps.append(Step(*arguments, **keywords))
        if pends:
            self.pending.append(self.steps[-1])

    def _choose_match(self, letter):
        """The letter that a receive gets which fits this one, or None if that is left to chance."""
        source, tag = (self.random.choice([x, x, None]) for x in (letter.source, letter.tag))
        fitting = [
            other
            for other in self.unmatched
            if other.dest == letter.dest
            and source in (None, other.source)
            and tag in (None, other.tag)
        ]
        if any(other.source != letter.source for other in fitting):
            return None
        fitting[0].pattern = source, tag
        return fitting[0]

    def _any_match(self, dest=None):
        letters = [letter for letter in self.unmatched if dest in (None, letter.dest)]
        return self._choose_match(self.random.choice(letters)) if letters else None

    def _note_receive(self, letter):
        self.unmatched.remove(letter)
        self.unreceived.remove(letter)

    def _send(self):
        if not self.unsent:
            return
        letter = self.unsent.pop(0)
        is_awaited = letter not in self.unreceived
        modes = ["", "", "s", "b"] + ["r"] * (is_awaited and not letter.is_object)
        mode = self.random.choice(modes)
        forms = ["i{}send"] + ["{}send"] * (is_awaited or mode == "b")
        form = self.random.choice(forms + ["{}send_init"] * (not letter.is_object))
        if mode == "r":
            self._add(None, "barrier")
        call = form.format(mode) if letter.is_object else form.format(mode).capitalize()
        self._add(letter.source, "send", call, sent=letter, pends=form != "{}send")

    def _receive(self):
        if (letter := self._any_match()) is None:
            return
        calls = ["irecv"] if letter.is_object else ["Irecv", "Recv_init"]
        blocking = "recv" if letter.is_object else "Recv"
        call = self.random.choice(calls + [blocking] * 2 * (letter not in self.unsent))
        self._note_receive(letter)
        self._add(letter.dest, "receive", call, received=letter, pends=call != blocking)

    def _exchange(self):
        sent = self.unsent[0] if self.unsent else None
        received = sent and self._any_match(sent.source)
        if received is None or received.is_object != sent.is_object:
            return
        may_block = sent is received or (
            sent not in self.unreceived and received not in self.unsent
        )
        calls = (
            ["sendrecv"] * may_block if sent.is_object else ["Isendrecv"] + ["Sendrecv"] * may_block
        )
        if not sent.is_object and received.size <= sent.size:
            calls += [f"{call}_replace" for call in calls]
        if calls:
            call = self.random.choice(calls)
            self.unsent.pop(0)
            self._note_receive(received)
            self._add(sent.source, "exchange", call, sent, received, pends=call.startswith("I"))

    def _probe(self):
        letter = self._any_match()
        if letter is None or letter in self.unsent:
            return
        call = self.random.choice(["Probe", "Iprobe", "Mprobe", "Improbe"])
        if call in ("Mprobe", "Improbe"):
            self.unmatched.remove(letter)
            self.taken.append(letter)
        # The step needs its own pattern, since a later receive may choose another.
        step_letter = Letter(**vars(letter))
        self._add(
            letter.dest, "probe", call.lower() if letter.is_object else call, None, step_letter
        )

    def _receive_taken(self):
        if self.taken:
            letter = self.taken.pop(self.random.randrange(len(self.taken)))
            self.unreceived.remove(letter)
            call = self.random.choice(["Recv", "Irecv"])
            named = call.lower() if letter.is_object else call
            self._add(letter.dest, "receive_taken", named, None, letter, pends=call == "Irecv")

    def _complete(self):
        rank = self.random.randrange(self.ranks)
        ready = [
            step
            for step in self.pending
            if step.rank == rank
            and step.sent not in self.unreceived
            and step.received not in self.unsent
        ]
        if ready:
            started = self.random.sample(ready, self.random.randint(1, len(ready)))
            self.pending = [step for step in self.pending if step not in started]
            call = self.random.choice(COMPLETIONS)
            if any(step.received and step.received.is_object for step in started):
                call = call.lower()
            through_mpi4py = self.random.random() < 0.5
            self._add(rank, "complete", call, started=started, through_mpi4py=through_mpi4py)
