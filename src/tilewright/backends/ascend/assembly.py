"""A written program made whole: its tiles placed and its flags inserted. This is what is simulated and printed."""

from dataclasses import dataclass, replace

from tilewright.backends.ascend.flags import insert_flags
from tilewright.backends.ascend.operands import Argument, Declaration
from tilewright.backends.ascend.placement import place
from tilewright.hardware.ascend import Ascend
from tilewright.tile.routine import Routine, Statement
from tilewright.tile.tree import check_scopes


@dataclass(frozen=True)
class Assembled:
    machine: Ascend
    cores: int
    routine: Routine
    arguments: tuple[Argument, ...]
    declarations: tuple[Declaration, ...]

    def completed(self, places: bool, flags: bool) -> "Assembled":
        """With the addresses, the flags, or both, that its author left to us."""
        check_scopes(self.routine.body, self.routine.parameters)
        assignments: list[Statement] = []
        body = list(self.routine.body)
        if places:
            assignments, body = place(self.machine, self.declarations, body)
        if flags:
            body = insert_flags(body, self.declarations)
        return replace(self, routine=replace(self.routine, body=(*assignments, *body)))
