"""Bounds the work that one schema can ask for."""

import time

_STEPS_IN_A_TURN = 256
_CHARACTERS_IN_A_STEP = 16


class OverBudgetError(ValueError):
    def __init__(self) -> None:
        super().__init__("it is too complex")


class Budget:
    """Counts steps, not seconds, so that a schema always gives the same grammar."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        before, self._left = self._left, self._left - steps
        if self._left < 0:
            raise OverBudgetError
        if before // _STEPS_IN_A_TURN != self._left // _STEPS_IN_A_TURN:
            time.sleep(0)  # or the engine's loop and the server's would wait 5 ms each time they need the GIL

    def spend_on(self, value: object) -> None:
        """Charges for copying a part of a schema that holds no other schema."""
        self.spend(1 + len(repr(value)) // _CHARACTERS_IN_A_STEP)
