"""A written program made whole: its tiles placed and its flags inserted. This is what is simulated and printed."""

from dataclasses import dataclass, replace

from tilewright.backends.ascend.fifos import Fifo
from tilewright.backends.ascend.flags import insert_flags
from tilewright.backends.ascend.operands import Argument, Declaration, Scalar
from tilewright.backends.ascend.placement import place
from tilewright.hardware.ascend import Ascend
from tilewright.tile.routine import Routine, Statement
from tilewright.tile.tree import check_scopes


@dataclass(frozen=True, eq=False)
class Assembled:
    machine: Ascend
    cores: int
    routine: Routine
    arguments: tuple[Argument, ...]
    declarations: tuple[Declaration, ...]
    scalars: tuple[Scalar, ...] = ()
    is_vector: bool = False  # whether its cores are vector cores
    partner: "Assembled | None" = None  # what each cube core's vector cores run
    fifos: tuple[Fifo, ...] = ()
    is_split: bool = True

    @property
    def workspace_bytes(self) -> int:
        return self.cores * sum(fifo.workspace_bytes for fifo in self.fifos)

    def completed(self, places: bool, flags: bool) -> "Assembled":
        """With the addresses, the flags, or both, that its author left to us."""
        check_scopes(self.routine.body, self.routine.parameters)
        assignments: list[Statement] = []
        body = list(self.routine.body)
        if places:
            assignments, body = place(
                self.machine, self.declarations, body, [fifo.landing.declaration for fifo in self.fifos]
            )
        if flags:
            body = insert_flags(body, self.declarations)
        return replace(self, routine=replace(self.routine, body=(*assignments, *body)))
